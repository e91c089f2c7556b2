import pytest
import torch

from studio.config.chat import SamplingConfig
from studio.engine.generate.answers import GumbelNoise, generate, greedy
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from tests import tiny

PROMPTS = [[5, 6, 7], [9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19], [40]]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer(), 512)


@torch.no_grad()
def likeliest(model, encoder, prompt, count):
    """Greedy decoding with no cache, no batch and no padding."""
    ids = list(prompt)
    for _ in range(count):
        token = int(model.eval()(torch.tensor([ids])).logits[0, -1].argmax())
        if token in encoder.stop_ids:
            break
        ids.append(token)
    return encoder.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)


def scripted(tokens):
    """A model that says `tokens`, whatever it is asked."""
    model, script = tiny.model(), iter(tokens)

    def speak(module, inputs, logits):
        logits[..., next(script)] = 1e4

    model.lm_head.register_forward_hook(speak)
    return model


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_batch_of_uneven_prompts_answers_as_each_does_alone(family, encoder):
    model = tiny.model(family)
    answers = generate(model, encoder, PROMPTS, greedy(10), Monitor())
    assert [answer.text for answer in answers] == [likeliest(model, encoder, one, 10) for one in PROMPTS]


def test_the_models_published_sampling_defaults_are_not_used(encoder):
    model = tiny.model()
    model.generation_config.update(
        do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2
    )
    (answer,) = generate(model, encoder, PROMPTS[:1], greedy(40), Monitor())
    assert answer.text == likeliest(model, encoder, PROMPTS[0], 40)
    assert model.generation_config.repetition_penalty == 5.0


def test_streaming_never_splits_a_character_and_stops_at_the_end_of_turn(encoder):
    text = "naïve 日本 🦜 ."
    ids = encoder.tokenizer.encode(text)
    pieces = []
    model = scripted([*ids, encoder.stop_ids[0], 50, 51])
    (answer,) = generate(model, encoder, [[5]], greedy(99), Monitor(), on_text=pieces.append)
    assert (answer.text, answer.tokens, answer.ending) == (text, len(ids), "stop")
    assert "".join(pieces) == text
    assert len(pieces) > 5


def test_cancelling_returns_the_answer_so_far(encoder):
    monitor = Monitor()
    (answer,) = generate(
        scripted([50] * 99), encoder, [[5]], greedy(99), monitor, on_text=lambda _: monitor.cancel()
    )
    assert (answer.tokens, answer.ending) == (1, "cut")


def test_an_answer_ends_where_the_context_does(encoder):
    model = tiny.model("gpt2", max_position_embeddings=16)
    (answer,) = generate(model, encoder, [[5] * 12], greedy(99), Monitor())
    assert (answer.tokens, answer.ending) == (4, "length")
    with pytest.raises(StudioError, match="has 16 tokens, and this model holds 16"):
        generate(model, encoder, [[5] * 16], greedy(99), Monitor())


def test_sampling_leaves_the_random_state_and_every_modules_mode_alone(encoder):
    model = tiny.model(attention_dropout=0.5).train()
    model.model.norm.eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()

    def draw(seed):
        return generate(model, encoder, PROMPTS, SamplingConfig(seed=seed, max_tokens=8), Monitor())

    assert draw(1) == draw(1) != draw(2)
    assert draw(None) != draw(None)
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == modes


def test_the_noisy_maximum_follows_the_softmax():
    logits = torch.tensor([2.0, 1.0, 0.0, -torch.inf])
    picks = GumbelNoise(0, torch.device("cpu"))(None, logits.repeat(50_000, 1)).argmax(1)
    torch.testing.assert_close(picks.bincount(minlength=4) / 50_000, logits.softmax(0), atol=0.007, rtol=0)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(narrow, encoder):
    model = tiny.model()
    (answer,) = generate(model, encoder, PROMPTS[:1], SamplingConfig(max_tokens=8, **narrow), Monitor())
    assert answer.text == likeliest(model, encoder, PROMPTS[0], 8)


@pytest.mark.parametrize(
    ("family", "shape"), [("mamba", {"state_size": 4}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_recurrent_and_convolutional_models_answer_too(family, shape, encoder):
    model = tiny.model(family, **shape)
    answers = generate(model, encoder, PROMPTS[:2], greedy(4), Monitor())
    assert [answer.text for answer in answers] == [likeliest(model, encoder, one, 4) for one in PROMPTS[:2]]

"""One answer: its sampling, its text as it streams, and how it ends."""

from collections import Counter

import pytest
import torch
import transformers

from studio.config.chat import SamplingConfig
from studio.engine.generate import sampling
from studio.engine.generate.requests import Generation, Request, greedy
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from tests import tiny
from tests.generate.support import assert_greedy, generations, generator_of, greedily, own_logprobs, scripted

PROMPTS = [[5, 6, 7], [9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19], [40]]
# One takes the cache, and the other falls back to transformers.
BOTH = pytest.mark.parametrize("shape", [{}, {"family": "mamba", "state_size": 4}], ids=["llama", "mamba"])


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer(), 512)


@BOTH
def test_the_models_published_sampling_defaults_are_not_used(shape):
    model = tiny.model(**shape)
    model.generation_config.update(
        do_sample=True, repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2
    )
    generator = generator_of(model)
    assert generator._has_cache == (not shape)
    assert_greedy(model, greedily(generator, PROMPTS, 20))
    assert model.generation_config.repetition_penalty == 5.0


@BOTH
def test_streaming_never_splits_a_character_and_stops_at_the_end_of_turn(shape, encoder):
    text = "naïve 日本 🦜 ."
    ids = encoder.tokenizer.encode(text)
    pieces = []
    generator = scripted(generator_of(tiny.model(**shape)), [*ids, encoder.stop_ids[0], 50, 51])
    (found,) = generations(generator, [Request([5], greedy(99), on_text=pieces.append)])
    assert (found.answer.text, found.answer.tokens, found.answer.ending) == (text, len(ids), "stop")
    assert found.ids == [*ids, encoder.stop_ids[0]]
    assert "".join(pieces) == text
    assert len(pieces) > 5


@pytest.mark.parametrize(
    ("stop", "text", "ending"),
    [
        (["END"], "one EN two ", "stop"),
        (["three", "two", ""], "one EN ", "stop"),
        (["one"], "", "stop"),
        (["three!"], "one EN two END three", "length"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed_or_kept(stop, text, ending, encoder):
    ids = encoder.tokenizer.encode("one EN two END three")
    pieces = []
    answer = scripted(generator_of(tiny.model()), ids).answer(
        Request([5], greedy(len(ids)), stop=stop, on_text=pieces.append)
    )
    assert (answer.text, "".join(pieces), answer.ending) == (text, text, ending)


@BOTH
def test_cancelling_returns_the_answer_so_far(shape):
    monitor = Monitor()
    generator = scripted(generator_of(tiny.model(**shape), monitor=monitor), [50] * 99)
    answer = generator.answer(Request([5], greedy(99), on_text=lambda _: monitor.cancel()))
    assert answer.tokens <= 2 and answer.ending == "cut"


def test_an_answer_ends_where_the_context_does():
    generator = generator_of(tiny.model("gpt2", max_position_embeddings=16))
    long, short = greedily(generator, [[5] * 12, [6]], 99)
    assert (long.answer.tokens, short.answer.tokens, long.answer.ending) == (4, 15, "length")
    with pytest.raises(StudioError, match="has 16 tokens, and this model holds 16"):
        generator.submit(Request([5] * 16, greedy(99)))


def test_a_padded_batch_takes_requests_that_may_each_fill_the_context():
    model = tiny.model("gpt_neo", attention_types=[[["global"], 2]], max_position_embeddings=16)
    generator = generator_of(model)
    long, short = (generator.submit(Request(ids, greedy(99), logprobs=0)) for ids in ([5] * 12, [6]))
    assert generator.step() == [long] and len(short.ids) == 4
    assert generator.step() == [short] and len(short.ids) == 15
    assert_greedy(model, [long, short])


def test_a_seed_gives_one_answer_in_any_company_and_disturbs_no_training():
    model = tiny.model(attention_dropout=0.5).train()
    generator = generator_of(model)
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()

    def draw(seed, prompts=PROMPTS):
        requests = [Request(prompt, SamplingConfig(seed=seed, max_tokens=8)) for prompt in prompts]
        return [generation.ids for generation in generations(generator, requests)]

    assert draw(1) == draw(1) != draw(2)
    assert draw(1, PROMPTS[1:2]) == draw(1)[1:2]
    assert draw(None) != draw(None)
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == modes


def test_rows_with_different_settings_each_follow_transformers_distribution(encoder):
    logits = torch.tensor([0.0, 2.0, -torch.inf, 1.0, -1.0, 1.5, 0.5, -0.5])
    prompt = [1, 4]
    settings = [
        (1.0, 0, 1.0, 1.0),
        (0.7, 0, 0.8, 1.0),
        (2.0, 4, 0.7, 1.0),
        (1.0, 99, 1.0, 3.0),
        (0, 0, 1.0, 2.0),
    ]
    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    rows = [
        Generation(
            Request(prompt, SamplingConfig(**dict(zip(names, one, strict=True)), seed=seed)), encoder, 10**6
        )
        for seed in range(100)
        for one in settings
    ]
    counts = [Counter() for _ in settings]
    for _ in range(60):
        sampling.extend(rows, logits.repeat(len(rows), 1))
        for number, row in enumerate(rows):
            counts[number % len(settings)][row.ids.pop()] += 1
    for count, (temperature, top_k, top_p, penalty) in zip(counts, settings, strict=True):
        steps = transformers.LogitsProcessorList(
            [
                transformers.RepetitionPenaltyLogitsProcessor(penalty),
                transformers.TemperatureLogitsWarper(temperature or 1e-3),
                transformers.TopKLogitsWarper(top_k or 99),
                transformers.TopPLogitsWarper(top_p),
            ]
        )
        expected = steps(torch.tensor([prompt]), logits[None].clone())[0].softmax(0)
        found = torch.tensor([count[token] / count.total() for token in range(len(logits))])
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
        assert torch.equal(found > 0, expected > 0)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-50}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(narrow):
    model = tiny.model()
    request = Request(PROMPTS[0], SamplingConfig(max_tokens=8, **narrow), logprobs=0)
    assert_greedy(model, generations(generator_of(model), [request]))


def test_logits_that_are_not_numbers_do_not_hang_the_draw(encoder):
    generation = Generation(Request([5], SamplingConfig()), encoder, 9)
    sampling.extend([generation], torch.full((1, 320), torch.nan))
    assert len(generation.ids) == 1


@BOTH
def test_log_probabilities_are_the_models_own_whatever_the_sampling(shape):
    model = tiny.model(**shape)
    hot = SamplingConfig(temperature=2, top_k=9, repetition_penalty=2, max_tokens=6, seed=0)
    requests = [
        Request(prompt, hot, logprobs=count) for prompt, count in zip(PROMPTS, (3, None, 1), strict=True)
    ]
    first, silent, last = generations(generator_of(model), requests)
    assert not silent.logprobs
    for found, count in ((first, 3), (last, 1)):
        expected = own_logprobs(model, found.prompt, found.ids)
        assert found.logprobs == pytest.approx(expected[range(len(found.ids)), found.ids].tolist(), abs=1e-4)
        assert [[token for token, _ in step] for step in found.alternatives] == expected.topk(
            count
        ).indices.tolist()

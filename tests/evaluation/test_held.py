"""Answers held to labels or to a schema."""

import json
import math

import jsonschema
import pytest
import torch

from studio.data.examples import Conversation
from studio.engine.generate import labels as label_search
from studio.engine.generate.predictions import Predictor, Prompt
from studio.engine.generate.requests import Request, greedy
from studio.engine.text.encoder import Encoder
from studio.errors import Cancelled
from studio.events import Monitor
from studio.results.task import JsonStyle, Task
from tests import templates, tiny
from tests.generate.support import generator_of, scripted

LABELS = Task("labels", ("red", "red box", "reddish", "blue", "b", "bl", "é"))
SCHEMA = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"type": "array", "items": {"type": "string"}}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
VALUE = {"z": True, "a": ["é", "b"]}
ASK = [{"role": "user", "content": "Which?"}]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer(), 512)


def asked(text):
    return [{"role": "user", "content": text}]


def trained_tokens(encoder, messages, answer, **more):
    ((tokens,),) = encoder.encode(Conversation([*messages, {"role": "assistant", "content": answer, **more}]))
    return tokens.ids[~tokens.trained].tolist(), tokens.ids[tokens.trained].tolist()


@torch.no_grad()
def probability(model, prompt, answer):
    logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return math.exp(logprobs[range(len(answer)), answer].double().sum())


def inclined_to(tokens, encoder):
    """A model whose likeliest tokens are `tokens`, and after them the stop token."""
    model = tiny.model(vocab_size=len(encoder.tokenizer) + 7, max_position_embeddings=2048)
    return scripted(generator_of(model, encoder), [*tokens, *encoder.stop_ids[:1] * 999])


def predict(model, encoder, task, prompts, **options):
    generator = generator_of(model, encoder) if isinstance(model, torch.nn.Module) else model
    found = Predictor(generator, task, Monitor(), **options).predict(prompts)
    return sorted(found, key=lambda prediction: prediction.index)


@pytest.mark.parametrize("tolerance", [label_search.TOLERANCE, 1e-9])
def test_confidence_is_the_labels_share_of_all_labels_probability(encoder, monkeypatch, tolerance):
    monkeypatch.setattr(label_search, "TOLERANCE", tolerance)
    model = tiny.model().eval()
    liked = {token for label in LABELS.labels for token in trained_tokens(encoder, ASK, label)[1]}
    bias = torch.zeros(320).index_fill(0, torch.tensor(sorted(liked)), 8)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bias)
    chats = [asked(row["prompt"]) for row in tiny.questions(8)]
    predictions = predict(model, encoder, LABELS, [Prompt(encoder.prompt_ids(chat)) for chat in chats])
    for chat, prediction in zip(chats, predictions, strict=True):
        each = {label: probability(model, *trained_tokens(encoder, chat, label)) for label in LABELS.labels}
        exact = each[prediction.answer.text] / sum(each.values())
        assert exact * (1 - tolerance - 1e-4) <= prediction.confidence <= exact * (1 + 1e-4)
    assert any(0.05 < prediction.confidence < 0.9 for prediction in predictions)


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "gemma4", "glm5", "gptoss", "mistral", "qwen3", "qwen3_instruct_2507_v2", "smollm2"]
)  # fmt: skip
def test_what_training_taught_is_never_overruled(name):
    encoder = Encoder(templates.tokenizer(name), 2048)
    for task, answer in ((LABELS, "red box"), (Task("json", schema=SCHEMA), json.dumps(VALUE))):
        for thought in ("", "Let me see."):
            prompt, taught = trained_tokens(encoder, ASK, answer, reasoning_content=thought)
            prompts = [Prompt(prompt, thought_tokens=64 * bool(thought))]
            (found,) = predict(inclined_to(taught, encoder), encoder, task, prompts, confidence=False)
            assert (found.answer.shown, found.answer.thought) == (answer, thought)
            assert found.answer.tokens == len(taught) - 1 or task.schema


def test_a_thought_that_never_ends_is_closed_and_a_label_follows():
    encoder = Encoder(templates.tokenizer("qwen3"), 512)
    rambling = encoder.continuation("\n", "<think>\n" + "so " * 99)
    prompt = Prompt(encoder.prompt_ids(ASK, thinks=True), thought_tokens=12)
    (found,) = predict(inclined_to(rambling, encoder), encoder, LABELS, [prompt], confidence=False)
    assert found.answer.text in LABELS.labels and found.answer.thought.startswith("so so")


@pytest.mark.parametrize(
    ("style", "written"),
    [
        (JsonStyle(",", ":"), json.dumps(VALUE, separators=(",", ":"), ensure_ascii=False)),
        (JsonStyle(",", ": ", True, "```json\n", "\n```"), f"```json\n{json.dumps(VALUE, indent=2)}\n```"),
    ],
)
def test_json_may_be_written_in_the_trained_style(encoder, style, written):
    prompt, taught = trained_tokens(encoder, ASK, written)
    task = Task("json", schema=SCHEMA, style=style)
    (found,) = predict(inclined_to(taught, encoder), encoder, task, [Prompt(prompt)], unheld=True)
    assert (found.answer.text, found.unheld) == (written, None)


def test_a_model_that_knows_no_json_is_held_to_the_schema_and_its_own_answer_is_told(encoder):
    schema = SCHEMA | {"properties": {"z": {"type": "boolean"}, "a": {"type": ["boolean", "null"]}}}
    model = tiny.model()
    prompts = [Prompt(encoder.prompt_ids(asked(row["prompt"])), max_tokens=30) for row in tiny.questions(4)]
    predictions = predict(model, encoder, Task("json", schema=schema), prompts, unheld=True)
    for found in predictions:
        value = json.loads(found.answer.text)
        jsonschema.validate(value, schema)
        assert found.answer.text == json.dumps({"z": value["z"], "a": value["a"]})
    free = [generator_of(model, encoder).answer(Request(prompt.ids, greedy(30))) for prompt in prompts]
    assert [found.unheld for found in predictions] == free


def test_prompts_start_in_order_until_cancelled(encoder):
    monitor = Monitor()
    generator = generator_of(tiny.model(), encoder, requests=8)
    found = []
    with pytest.raises(Cancelled):
        for prediction in Predictor(generator, Task(), monitor).predict(
            Prompt([5] * (70 - n), max_tokens=2) for n in range(70)
        ):
            found.append(prediction.index)
            monitor.cancel()
    assert found == list(range(8))
    generator.step()
    assert not generator.busy


@pytest.mark.gpu
@pytest.mark.parametrize("task", [LABELS, Task("json", schema=SCHEMA)], ids=["labels", "json"])
def test_a_gpu_holds_answers_as_the_cpu_does(encoder, task):
    prompts = [Prompt(encoder.prompt_ids(asked(row["prompt"])), max_tokens=20) for row in tiny.questions(8)]
    model = tiny.model().eval()
    on_cpu = predict(model, encoder, task, prompts, unheld=True)
    on_gpu = predict(model.cuda(), encoder, task, prompts, unheld=True)
    assert [found.answer.text for found in on_gpu] == [found.answer.text for found in on_cpu]
    assert [found.confidence or 0 for found in on_gpu] == pytest.approx(
        [found.confidence or 0 for found in on_cpu], abs=1e-3
    )

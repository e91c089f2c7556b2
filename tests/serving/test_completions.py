"""The official client against the server, and the server against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from studio import jobs
from studio.config import ExportConfig
from studio.engine.generate.generator import Generator
from tests import templates, tiny
from tests.router import QUEUES, SYSTEM
from tests.serving.support import ENDLESS, HELLO, serving
from tests.templates import ARGUMENTS, TOOLS, user

THINKERS = templates.tokenizer("qwen3_5_think")


class Box(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    is_open: bool


def prompt_of(folder, messages=HELLO, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer, tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)[
        "input_ids"
    ]


def streamed(server, messages=HELLO, **settings):
    """As the client puts a stream together again."""
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.ask(messages, stream=True, stream_options={"include_usage": True}, **settings):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A random model whose template has thoughts and tools, and opens a thought in the prompt."""
    folder = tmp_path_factory.mktemp("models") / "thinker"
    tiny.model(vocab_size=len(THINKERS), max_position_embeddings=4096).save_pretrained(folder)
    THINKERS.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model, adapters, router, thinker):
    """Of tiny-llama, adapter-0, adapter-1, router, thinker, and a caller, which always thinks and calls twice."""
    said = templates.calling(templates.ARGUMENTS, {"city": "Oslo"}, thought="Hm.", text="I will look.")
    caller = templates.parrot(tmp_path_factory.mktemp("models") / "caller", "qwen3", said)
    with serving(tiny_model, *adapters, router, thinker, caller) as server:
        yield server


@pytest.fixture
def asked(monkeypatch):
    """Each request that reaches a generator."""
    requests = []
    submit = Generator.submit
    monkeypatch.setattr(Generator, "submit", lambda self, one: requests.append(one) or submit(self, one))
    return requests


def test_the_models_are_listed_by_name(server):
    names = ["tiny-llama", "adapter-0", "adapter-1", "router", "thinker", "caller"]
    assert [model.id for model in server.client.models.list()] == names
    assert server.client.models.retrieve("thinker").max_model_len == 4096
    for wrong in (lambda: server.client.models.retrieve("a/b"), lambda: server.ask(model="a/b")):
        with pytest.raises(openai.NotFoundError, match="tiny-llama, adapter-0"):
            wrong()


def test_greedy_answers_are_those_of_transformers_and_peft(server, tiny_model, adapters):
    tokenizer, ids = prompt_of(tiny_model)
    texts = set()
    for name, adapter in zip(server.models, [None, *adapters], strict=False):
        model = AutoModelForCausalLM.from_pretrained(tiny_model)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        new = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
        completion = server.ask(model=name, max_tokens=None, max_completion_tokens=12)
        assert completion.choices[0].message.content == tokenizer.decode(new, skip_special_tokens=True)
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(ids), len(new))
        assert completion.choices[0].finish_reason == "length"
        texts.add(completion.choices[0].message.content)
    assert len(texts) == 3


def test_adapters_on_one_base_share_it_beside_another_model(server, monkeypatch):
    weights = []
    submit = Generator.submit

    def noting(self, request):
        weights.append(self.network.model.get_input_embeddings().weight.data_ptr())
        return submit(self, request)

    monkeypatch.setattr(Generator, "submit", noting)
    for name in server.models[:4]:
        server.ask(model=name)
    assert weights[0] == weights[1] == weights[2] != weights[3]


def test_log_probabilities_are_those_of_transformers(server, router):
    messages = [{"role": "system", "content": SYSTEM}, user("Ticket: box 5 is blue")]
    settings = {"model": "router", "logprobs": True, "top_logprobs": 3}
    choice = server.ask(messages, **settings).choices[0]
    tokenizer, ids = prompt_of(router / "final", messages)
    answer = tokenizer.encode(choice.message.content)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(router / "final")(torch.tensor([ids + answer])).logits
    expected = logits[0, len(ids) - 1 : -1].log_softmax(-1).topk(3)
    for entry, values, tokens in zip(choice.logprobs.content, *expected, strict=True):
        assert entry.logprob == pytest.approx(values[0].item(), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=1e-3)
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode(token) for token in tokens]
    again = streamed(server, messages, **settings).choices[0].logprobs.content
    assert [entry.token for entry in again] == [entry.token for entry in choice.logprobs.content]


def test_a_stream_adds_up_to_the_whole_and_so_do_the_bytes_of_its_tokens(server):
    settings = {"temperature": 1, "seed": 2**40, "n": 3, "max_tokens": 30, "logprobs": True}
    whole = server.ask(**settings)
    pieces = streamed(server, **settings)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for one, other in zip(whole.choices, pieces.choices, strict=True):
        assert (one.message.content, one.finish_reason) == (other.message.content, other.finish_reason)
        for choice in (one, other):
            spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
            assert spelt.decode(errors="replace") == one.message.content
    assert pieces.usage.total_tokens == whole.usage.total_tokens
    assert server.text(temperature=1, seed=1) != server.text(temperature=1, seed=2)
    assert server.text(temperature=1, top_p=1e-50) == server.text()


def test_the_text_ends_before_a_stop_string(server):
    ticket = [user("Ticket: box 5 is blue")]
    assert server.text(ticket, model="router") == 'it\'s "x"'
    for completion in (
        server.ask(ticket, model="router", stop='s "'),
        streamed(server, ticket, model="router", stop=["none", 's "']),
    ):
        assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("it'", "stop")


def test_bias_and_penalties_follow_the_apis_formula(server, tiny_model):
    tokenizer, ids = prompt_of(tiny_model)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    bias = {"70": 6, "71": 5, "72": 4.5}
    counts = torch.zeros(320)
    new = []
    for _ in range(12):
        logits = model(torch.tensor([ids + new])).logits[0, -1] - 0.4 * counts - 1.5 * (counts > 0)
        logits[[70, 71, 72]] += torch.tensor([*bias.values()])
        new.append(int(logits.argmax()))
        counts[new[-1]] += 1
    text = server.text(logit_bias=bias, frequency_penalty=0.4, presence_penalty=1.5)
    assert text == tokenizer.decode(new) != server.text(logit_bias=bias)


def test_a_second_turn_reuses_the_first(server):
    first = [user("Say which colour the box of the second turn is.")]
    opening = server.ask(first).usage
    later = server.ask([*first, {"role": "assistant", "content": "Red."}, user("Sure?")]).usage
    assert opening.prompt_tokens_details.cached_tokens < 8
    assert opening.prompt_tokens <= later.prompt_tokens_details.cached_tokens < later.prompt_tokens


def test_a_run_is_asked_as_it_was_trained_unless_the_request_says_otherwise(server, router, asked):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    given = [{"role": "developer", "content": parts}, {"role": "system", "content": "Three"}]
    for instructions, system in (
        ([], SYSTEM),
        (given, "One\nTwo\n\nThree"),
        ([{"role": "system", "content": ""}], ""),
    ):
        server.ask(instructions + HELLO, model="router", temperature=None)
        expected = [{"role": "system", "content": system}] * bool(system) + HELLO
        assert asked[-1].ids == prompt_of(router / "final", expected)[1]
        assert asked[-1].sampling.temperature == 0
    server.ask(model="router", temperature=0.5)
    server.ask(temperature=None)
    assert [(one.sampling.temperature, one.sampling.top_p) for one in asked[-2:]] == [(0.5, 1), (0.7, 0.95)]


def test_exports_are_served_with_the_runs_own_defaults(router, tmp_path):
    for kind in ("safetensors", "gguf"):
        settings = {"format": kind, "out": str(tmp_path / kind), "quants": ["Q8_0"], "check": False}
        jobs.export(ExportConfig.parse({"source": str(router), "device": "cpu"} | settings))
    with serving(tmp_path / "safetensors", *(tmp_path / "gguf").glob("*.gguf")) as server:
        for name in server.models:
            for colour, queue in QUEUES.items():
                assert (
                    server.text([user(f"Ticket: box 7 is {colour}")], model=name, temperature=None) == queue
                )


def test_json_is_held_to_its_schema(server):
    completion = server.client.chat.completions.parse(
        model="tiny-llama", messages=HELLO, response_format=Box, n=4, seed=0, temperature=1
    )
    assert all(isinstance(choice.message.parsed, Box) for choice in completion.choices)
    closing = {str(tiny.tokenizer().encode(mark)[0]): 4 for mark in '"}'}
    free = {"max_tokens": 200, "logit_bias": closing}
    assert isinstance(json.loads(server.text(response_format={"type": "json_object"}, **free)), dict)
    assert not server.text(**free).startswith("{")


def test_a_thought_comes_apart_and_leaves_room_for_a_held_answer(server):
    schema = {"type": "json_schema", "json_schema": {"name": "box", "schema": {"const": {"a": 1}}}}
    settings = {"model": "thinker", "response_format": schema, "max_tokens": 60, "logprobs": True}
    for completion in (server.ask(**settings), streamed(server, **settings)):
        [choice] = completion.choices
        assert json.loads(choice.message.content) == {"a": 1}
        assert choice.message.reasoning_content
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
        usage = completion.usage
        answer_tokens = usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens
        assert 0 < answer_tokens - len(choice.logprobs.content) <= 3  # the space before, and the stop token
    for off in (
        {"reasoning_effort": "none"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    ):
        message = server.ask(**settings, **off).choices[0].message
        assert json.loads(message.content) and not hasattr(message, "reasoning_content")


def test_calls_go_out_and_their_results_come_back(server, asked):
    settings = {"model": "caller", "tools": TOOLS}
    for completion in (streamed(server, **settings), server.ask(**settings)):
        [choice] = completion.choices
        calls = choice.message.tool_calls
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "I will look.")
        assert [json.loads(call.function.arguments) for call in calls] == [ARGUMENTS, {"city": "Oslo"}]
        assert choice.finish_reason == "tool_calls" and calls[0].id != calls[1].id
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, "ab", strict=True)
    ]
    server.ask([*HELLO, choice.message, *reversed(results)], **settings)
    conversation = [*HELLO, choice.message.model_dump(), *results]
    assert asked[-1].ids == prompt_of(server.sources[-1], conversation, tools=TOOLS)[1]
    assert len(server.ask(parallel_tool_calls=False, **settings).choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("settings", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_without_tools_a_call_stays_text(server, settings):
    [choice] = server.ask(model="caller", **settings).choices
    assert not choice.message.tool_calls and '"city": "Oslo"' in choice.message.content


@pytest.mark.parametrize(
    ("model", "bias"), [("tiny-llama", {}), ("thinker", {"</think>": 4, "<|im_end|>": 4})]
)
def test_a_required_call_is_made_even_by_a_random_model(server, model, bias):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in "ab"]
    settings = {"model": model, "tools": tools, "max_tokens": 300, "temperature": 1, "seed": 0}
    settings["logit_bias"] = {str(THINKERS.convert_tokens_to_ids(token)): by for token, by in bias.items()}
    assert not server.ask(**settings | {"max_tokens": 20}).choices[0].message.tool_calls
    names = set()
    for choice in server.ask(tool_choice="required", parallel_tool_calls=False, n=6, **settings).choices:
        [call] = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schema)
        names.add(call.function.name)
    assert names == {"a", "b"}
    for choice in server.ask(
        tool_choice={"type": "function", "function": {"name": "b"}}, n=6, **settings
    ).choices:
        assert [call.function.name for call in choice.message.tool_calls] == ["b"]


def test_with_tools_and_a_schema_an_answer_is_one_or_the_other(server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": {"a": 1}}}}
    tools = [{"type": "function", "function": {"name": "f"}}]
    settings = {"tools": tools, "response_format": schema, "parallel_tool_calls": False}
    choices = server.ask(n=12, temperature=2, seed=0, max_tokens=99, **settings).choices
    said = {(choice.message.content, len(choice.message.tool_calls or ())) for choice in choices}
    assert said == {('{"a": 1}', 0), (None, 1)}


def test_64_clients_get_the_answers_that_each_gets_alone(server):
    def ask(number):
        messages = [user(tiny.questions(64)[number]["prompt"])]
        settings = {"model": server.models[number % 3], "max_tokens": 2 + number % 5, **ENDLESS}
        settings |= {"temperature": 1, "seed": number} if number % 2 else {}
        completion = (
            streamed(server, messages, **settings) if number % 4 < 2 else server.ask(messages, **settings)
        )
        return completion.choices[0].message.content

    with ThreadPoolExecutor(64) as clients:
        together = list(clients.map(ask, range(64)))
    assert together == list(map(ask, range(64)))
    assert len(set(together)) > 40

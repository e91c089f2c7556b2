import io
import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from studio import jobs
from studio.cli.answers import printable
from studio.cli.main import main
from studio.config.chat import ChatConfig, SamplingConfig
from studio.data import read_examples
from studio.engine.generate.generator import Generator
from studio.errors import StudioError
from studio.events import Monitor, Text
from studio.jobs import feedback
from studio.models.lineage import base_of
from tests import tiny
from tests.router import SYSTEM

GREEDY = SamplingConfig(temperature=0, max_tokens=12)
FLAGS = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def stock_answer(base, adapter, messages):
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    """Some CPUs would pick bf16, whose rounding can change a random model's likeliest token."""
    monkeypatch.setattr("studio.engine.hardware.pick_dtype", lambda *_: torch.float32)


@pytest.mark.parametrize("sides", [(0, None), (None, 1), (0, 1), (0, 0)])
def test_two_sources_share_their_base_and_answer_as_each_does_alone(sides, tiny_model, adapters):
    chosen = [None if side is None else adapters[side] for side in sides]
    messages, events = [user("Hi"), assistant("Hello"), user("What colour?")], []
    expected = [stock_answer(tiny_model, adapter, messages) for adapter in chosen]
    assert len(set(expected)) == len(set(sides))
    with jobs.Chat(ChatConfig(sources=[str(one or tiny_model) for one in chosen], device="cpu")) as chat:
        assert chat._generators._pool.loaded[0] is chat._generators._pool.loaded[1]
        chat.reply(messages[:1], GREEDY)  # Switching back and forth must leave nothing behind.
        assert [answer.text for answer in chat.reply(messages, GREEDY, Monitor(events.append))] == expected
    for side in (0, 1):
        assert "".join(e.text for e in events if isinstance(e, Text) and e.side == side) == expected[side]
    with pytest.raises(StudioError, match="closed"):
        chat.reply(messages)


def test_unrelated_models_answer_side_by_side(tiny_model, tmp_path):
    folders = [tiny_model, tiny.save(tmp_path / "other", "gpt2")]
    with jobs.Chat(ChatConfig(sources=list(map(str, folders)), device="cpu")) as chat:
        answers = chat.reply([user("Hi")], GREEDY)
        with pytest.raises(StudioError, match="over 4,000,000 characters"):
            chat.reply([user("x" * 4_000_001)])
    assert [answer.text for answer in answers] == [stock_answer(one, None, [user("Hi")]) for one in folders]


@pytest.mark.parametrize("flags", [["adapter"], ["safetensors"], ["gguf", "--quant", "F16"]])
def test_an_export_answers_as_its_source_does(flags, tiny_model, adapters, tmp_path):
    out = tmp_path / "export"
    assert main(["export", str(adapters[0]), "--out", str(out), "--format", *flags]) == 0
    assert base_of(str(out)) == str(tiny_model)
    with jobs.Chat(ChatConfig(sources=[str(out)], device="cpu")) as chat:
        (answer,) = chat.reply([user("Hi")], GREEDY)
    assert answer.text == stock_answer(tiny_model, adapters[0], [user("Hi")])


def test_a_prompt_prints_the_answer_and_nothing_else(tiny_model, adapters, capsys):
    assert main(["chat", str(adapters[0]), "--prompt", "Hi", "--system", "Be brief", *FLAGS]) == 0
    messages = [{"role": "system", "content": "Be brief"}, user("Hi")]
    assert capsys.readouterr().out == printable(stock_answer(tiny_model, adapters[0], messages)) + "\n"


def test_typed_commands_make_files_that_training_reads(tiny_model, adapters, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("Old\n/new\nOne\n/pick 1\n/PICK 2\n\nTwo\n/fix It is red.\n/quit\nUnread\n")
    )
    assert main(["chat", str(adapters[0]), "--against", str(tiny_model), *FLAGS]) == 0
    tuned, base = (stock_answer(tiny_model, one, [user("One")]).strip() for one in (adapters[0], None))

    assert json.loads(feedback.Collection.of("preference", str(adapters[0])).path.read_bytes()) == {
        "prompt": [user("One")],
        "chosen": [assistant(base)],
        "rejected": [assistant(tuned)],
    }
    (pair,) = read_examples(
        feedback.Collection.of("preference", str(adapters[0])).run_config("any").data, Monitor()
    )
    (fixed,) = read_examples(
        feedback.Collection.of("correction", str(adapters[0])).run_config("any").data, Monitor()
    )
    assert pair.chosen == [assistant(base)]
    assert fixed.messages == [
        user("One"),
        {**assistant(base), "weight": 0},
        user("Two"),
        assistant("It is red."),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", " "], "The prompt is empty"),
        (["--prompt", "Hi", "--temperature", "hot"], "temperature cannot be 'hot'"),
        (["--prompt", "Hi", "--top-p", "0"], "top_p cannot be"),
        (["--prompt", "caf\udce9"], "not valid text"),
        (["--prompt", "x" * 600], "this model holds 512"),
        (["--prompt", "Hi", "--against", "./missing"], "There is no model at ./missing"),
    ],
)
def test_bad_input_is_explained(arguments, message, tiny_model, capsys):
    assert main(["chat", str(tiny_model), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_running_out_of_memory_is_explained(tiny_model, monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("studio.engine.generate.sampling.extend", fail)
    assert main(["chat", str(tiny_model), "--prompt", "Hi"]) == 2
    assert "not enough memory to answer" in capsys.readouterr().err


def test_an_answer_cannot_command_the_terminal():
    assert printable("\x1b]0;title\x07a\x1b[2J\r\n\tb\x9b") == "]0;titlea[2J\n\tb"


@pytest.mark.gpu
def test_a_gpu_answers_repeatably(tiny_model, adapters):
    with jobs.Chat(ChatConfig(sources=[str(adapters[0]), str(tiny_model)], device="cuda:0")) as chat:
        first, second = (chat.reply([user("Hi")], SamplingConfig(seed=1, max_tokens=8)) for _ in range(2))
    assert first == second
    assert first[0] != first[1]


@pytest.mark.real
def test_a_real_model_answers_and_stops():
    with jobs.Chat(ChatConfig(sources=["HuggingFaceTB/SmolLM2-135M-Instruct"], device="cpu")) as chat:
        (answer,) = chat.reply([user("What is the capital of Germany?")], GREEDY)
    assert (answer.text, answer.ending) == ("The capital of Germany is Berlin.", "stop")


def test_a_router_is_asked_as_it_was_trained_unless_the_user_says_otherwise(router, monkeypatch, capsys):
    asked = []

    submit = Generator.submit

    def spy(generator, request):
        asked.append((generator.encoder.tokenizer.decode(request.ids), request.sampling.temperature))
        return submit(generator, request)

    monkeypatch.setattr(Generator, "submit", spy)
    command = ["chat", str(router), "--prompt", "Ticket: box 1 is green", "--max-tokens", "9"]
    assert main(command) == 0 and capsys.readouterr().out == "007\n"
    assert main([*command, "--system", "", "--temperature", "0.7"]) == 0
    with jobs.Chat(ChatConfig(sources=[str(router)])) as chat:
        chat.reply([user("Ticket: box 1 is green")])
    assert SYSTEM in asked[0][0] and asked[0][1] == 0 and asked[2] == asked[0]
    assert "system" not in asked[1][0] and asked[1][1] == 0.7


def test_each_model_has_its_own_corrections_and_one_can_be_deleted(router, tiny_model, monkeypatch, capsys):
    for source, typed in (
        (tiny_model, "A\n/fix a\n"),
        (router, "B\n/fix b\n/new\nC\n/fix c\n/delete 1\n/saved\n"),
    ):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", str(source), *FLAGS]) == 0
    assert capsys.readouterr().err.endswith("  1  Correction: C -> c\n")
    assert [row.answer for row in feedback.saved(str(tiny_model))] == ["a"]
    (row,) = feedback.saved(str(router / "final"))
    assert json.loads(row.line)["messages"] == [
        {"role": "system", "content": SYSTEM},
        user("C"),
        assistant("c"),
    ]

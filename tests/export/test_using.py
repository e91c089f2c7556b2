"""From a sheet to a labelled second sheet and to real Ollama, and the snippets that call an export."""

import ast
import json
import re
import shutil

import pytest

from studio import jobs
from studio.config import ChatConfig, PredictConfig, SamplingConfig
from studio.data.unanswered import snippets
from studio.jobs import past_exports
from studio.models.trained import Provenance
from studio.results.task import Task
from tests.commands import whetstone
from tests.export.support import export
from tests.router import QUEUES, tickets, write_csv

NEW = tickets(range(1, 24, 2))
HOSTILE = "'''\"\"\"\\\n```\n); raise SystemExit #\u2028"


def defined(program):
    """Runs it, and returns its function."""
    scope = {}
    exec(program, scope)
    return scope["answer"]


def on_card(folder):
    (program,) = re.findall(r"^```python\n(.*?)^```$", (folder / "README.md").read_text("utf-8"), re.S | re.M)
    return program


def labelled(source, tmp_path):
    sheet = write_csv(tmp_path / "second.csv", NEW, ["id", "text"])
    out = tmp_path / "labelled.jsonl"
    jobs.predict(PredictConfig(source=str(source), data=str(sheet), out=str(out), overwrite=True))
    return [json.loads(line)["prediction"] for line in out.read_bytes().splitlines()]


def test_a_second_sheet_gets_the_same_labels_in_ollama(router, ollama, tmp_path, capsys):
    wanted = [row["queue"] for row in NEW]
    assert labelled(router, tmp_path) == wanted
    out = tmp_path / "gguf"
    code, said = whetstone(capsys, "export", router, "--format", "gguf", "--ollama", "router", "--out", out)
    assert "127.0.0.1:11434" in on_card(out)  # A card may be published, so it names no server of the user's.
    program = on_card(out).replace("127.0.0.1:11434", ollama.host)
    assert code == 0 and program in said
    answer = defined(program.replace('"stream"', '"options": {"num_thread": 1}, "stream"'))
    assert [answer(row["text"]) for row in NEW] == wanted
    assert re.search(r"temperature +0\b", ollama.call("show", model="router")["parameters"])
    ollama.call("generate", model="router", keep_alive=0)
    assert labelled(next(out.glob("*.gguf")), tmp_path) == wanted


def test_the_snippet_of_a_merged_model_answers_from_any_folder(router, tmp_path, monkeypatch):
    result = export(router, tmp_path / "it's {a} `b`", "safetensors", check=False)
    monkeypatch.chdir(result.folder)
    for program in (past_exports.snippet(result), on_card(result.folder)):
        answer = defined(program)
        assert [answer(f"box 7 is {colour}") for colour in QUEUES] == list(QUEUES.values())


def test_an_adapters_snippet_runs_and_its_run_remembers_it_wherever_it_is(
    run_config, tiny_model, tmp_path, capsys
):
    run = jobs.train(run_config({"training.max_steps": 1})).run_dir
    first = export(run, run / "exports" / "a", "adapter", check=False)
    second = export(run / "final", tmp_path / "elsewhere", "adapter", check=False)
    export(tiny_model, tmp_path / "other", "safetensors", check=False)
    assert {past.result for past in past_exports.exports_of(str(run))} == {first, second}
    program = past_exports.snippet(second).replace("=512", "=4")
    with jobs.Chat(ChatConfig(sources=[str(run)])) as chat:
        (own,) = chat.reply([{"role": "user", "content": "Hi"}], SamplingConfig(temperature=0, max_tokens=4))
    assert defined(program)("Hi") == own.text.strip()
    shutil.rmtree(second.folder)
    assert [past.result for past in past_exports.exports_of(str(run))] == [first]


@pytest.mark.parametrize("kind", ["ollama", "transformers"])
def test_hostile_names_and_templates_stay_literals(kind):
    columns = {"prompt": f"{HOSTILE}{{it's}} and {{b}}", "input": "c"}
    model = Provenance(system_prompt=HOSTILE, task=Task("json", columns=columns))
    if kind == "ollama":
        program = snippets.for_ollama(model, HOSTILE)
    else:
        program = snippets.for_transformers(model, HOSTILE, adapter=True, multimodal=False)
    nodes = list(ast.walk(ast.parse(program)))
    assert not any(isinstance(node, ast.Raise) for node in nodes) and "\n```" not in program
    (turns,) = (n.value for n in nodes if isinstance(n, ast.Assign) and n.targets[0].id == "messages")
    messages = eval(ast.unparse(turns), {"row": {"it's": "A", "b": "B", "c": "C"}})
    assert messages[-1]["content"] == f"{HOSTILE}A and B\n\nC"
    assert kind == "ollama" or messages[0]["content"] == HOSTILE

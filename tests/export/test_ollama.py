"""Finding Ollama, and adding a model to a real one on loopback."""

import os
import shutil
from dataclasses import replace

import pytest

from studio import jobs
from studio.cli.main import main
from studio.engine.text.encoder import Encoder
from studio.errors import Cancelled, StudioError
from studio.events import Monitor
from studio.jobs import ollama as client
from studio.jobs import past_exports
from studio.results.export import Check
from tests import tiny
from tests.export.support import export, hide_ollama, program

EDITS = '''
# A remark, with "quotes".
system """Say "hi".
PARAMETER top_k 1
"""
PARAMETER top_p .5
PARAMETER use_mmap False
PARAMETER stop 12
PARAMETER stop "the end"
MESSAGE user Is it "pink"?
MESSAGE assistant """Yes.

It is."""
LICENSE "MIT"
'''


@pytest.fixture(scope="module")
def exported(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return export(shutil.copytree(tiny_model, folder / "отзывы"), folder / "out", quants="F16", check=False)


def test_ollama_gives_the_trained_answer_and_stops(ollama, run_config, tmp_path, capsys):
    rows = [{"prompt": row["prompt"], "completion": "It is pink."} for row in tiny.questions()]
    changes = {"tuning.kind": "full", "training.max_steps": 25}
    run = jobs.train(
        run_config(changes | {"data.path": str(tiny.write_jsonl(tmp_path / "pink.jsonl", rows))})
    )
    command = ["export", str(run.run_dir), "--format", "gguf", "--ollama", "pink", "--out"]
    assert main([*command, str(tmp_path / "out")]) == 0
    question = [{"role": "user", "content": "What colour is box 3?"}]
    answer = ollama.chat("pink", question)
    assert (answer["message"]["content"], answer["done_reason"]) == ("It is pink.", "stop")
    assert answer["prompt_eval_count"] == len(Encoder(tiny.tokenizer(), 99).prompt_ids(question))
    assert main([*command, str(tmp_path / "again")]) == 2
    assert "already has a model named pink" in capsys.readouterr().err and not (tmp_path / "again").exists()


def edited(exported, folder, text):
    shutil.copytree(exported.folder, folder)
    with (folder / "Modelfile").open("a", encoding="utf-8", newline="") as file:
        file.write(text)
    return replace(exported, folder=folder)


def test_without_the_command_a_model_is_added_as_the_command_would(
    ollama, _silent_port, exported, monkeypatch, tmp_path
):
    result = edited(exported, tmp_path / "out", EDITS)
    with monkeypatch.context() as patch:
        hide_ollama(patch, tmp_path)
        patch.setenv("http_proxy", f"http://127.0.0.1:{_silent_port}")
        patch.setenv("no_proxy", "")
        assert client.is_present(Monitor())
        client.add(result, 0, "by-the-api", False, Monitor())
    assert ollama.stored("by-the-api")["system"] == 'Say "hi".\nPARAMETER top_k 1\n'
    ollama.assert_as_by_its_command("by-the-api", result.folder)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("ADAPTER ./more.gguf", "cannot follow this line .*: ADAPTER"),
        ('SYSTEM """unclosed', "cannot follow this line .*: SYSTEM"),
        ("PARAMETER top_k many", "cannot follow this line .*: PARAMETER"),
        ("TEMPLATE {{ if }", "Ollama refused the model: .*template"),
    ],
)
def test_a_modelfile_that_cannot_be_followed_adds_nothing(line, said, ollama, exported, tmp_path):
    with pytest.raises(StudioError, match=said):
        client.add(edited(exported, tmp_path / "out", line), 0, "unfollowed", False, Monitor())
    assert "unfollowed" not in ollama.names()


def test_the_file_is_sent_with_progress_and_cancel_adds_nothing(ollama, tiny_model, tmp_path):
    result = export(tiny_model, tmp_path / "out", quants="BF16", check=False)
    heard = []

    def listen(event):
        if event.label == "Sending to Ollama":
            heard.append(event.total)
            monitor.cancel()

    monitor = Monitor(listen)
    with pytest.raises(Cancelled):
        client.add(result, 0, "cancelled", False, monitor)
    assert heard == [result.models[0].path.stat().st_size]
    assert "cancelled" not in ollama.names()


@pytest.mark.parametrize("place", ["Applications/Ollama.app/Contents/Resources", "Local/Programs/Ollama"])
def test_it_is_found_off_the_path(place, monkeypatch, tmp_path):
    hide_ollama(monkeypatch, tmp_path)
    assert not client.is_present(Monitor())
    command = tmp_path / place / ("ollama.exe" if os.name == "nt" else "ollama")
    command.parent.mkdir(parents=True)
    command.touch(0o755)
    assert command.samefile(client.program())
    assert client.is_present(Monitor())


def test_an_app_that_is_closed_is_opened(ollama, _silent_port, monkeypatch):
    """As the command does on macOS and Windows."""
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{_silent_port}")
    popen = client.subprocess.Popen

    def opening(command, **options):
        monkeypatch.setenv("OLLAMA_HOST", ollama.host)
        return popen(command, **options)

    monkeypatch.setattr(client.subprocess, "Popen", opening)
    client.reach(Monitor())
    assert client.server() == f"http://{ollama.host}"


def test_what_stops_it_is_explained(exported, monkeypatch, tmp_path):
    failed = replace(exported, models=(replace(exported.models[0], check=Check("failed", "")),))
    with pytest.raises(StudioError, match="failed its check"):
        client.add(failed, 0, "tiny", False, Monitor())
    with pytest.raises(StudioError, match="cannot name"):
        client.add(exported, 0, "--help me", False, Monitor())
    with (
        monkeypatch.context() as patch,
        pytest.raises(StudioError, match=r"not installed.*ollama.com/download"),
    ):
        hide_ollama(patch, tmp_path)
        client.add(exported, 0, "model", False, Monitor())
    program("ollama")
    with pytest.raises(StudioError, match=r"answer at http://127.0.0.1:\d+\. Open its app"):
        client.add(exported, 0, "model", False, Monitor())


@pytest.mark.parametrize(
    ("host", "server"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("'127.0.0.1:8000' ", "http://127.0.0.1:8000"),
        ("::1", "http://[::1]:11434"),
        ("localhost:x", "http://localhost:11434"),
        ("https://localhost/ollama/", "https://localhost:443/ollama"),
    ],
)
def test_the_snippet_calls_the_server_that_ollama_would(host, server, exported, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert f"address = '{server}/api/chat'" in past_exports.snippet(exported)

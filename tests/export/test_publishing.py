"""Real Ollama on loopback, and a stand-in for the Hub."""

from dataclasses import replace

import pytest

from studio import jobs
from studio.cli.main import main
from studio.engine.text.encoder import Encoder
from studio.errors import Cancelled, StudioError
from studio.events import Monitor, Progress
from studio.jobs import past_exports, publishing
from studio.results.export import Check
from tests import tiny
from tests.export.support import export, program


@pytest.fixture(scope="module")
def exported(tiny_model, tmp_path_factory):
    return export(tiny_model, tmp_path_factory.mktemp("export") / "out", quants="F16", check=False)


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


def test_ollama_that_is_absent_or_not_running_is_explained(exported, monkeypatch, tmp_path):
    with pytest.raises(StudioError, match="cannot name"):
        publishing.add_to_ollama(exported, 0, "--help me", False, Monitor())
    program("ollama")
    with pytest.raises(StudioError, match=r"answer at http://127.0.0.1:\d+\. Start it, and try again"):
        publishing.add_to_ollama(exported, 0, "model", False, Monitor())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StudioError, match="not installed"):
        publishing.add_to_ollama(exported, 0, "model", False, Monitor())


@pytest.mark.parametrize(
    ("host", "server"),
    [
        ("", "http://localhost:11434"),
        ("0.0.0.0", "http://localhost:11434"),
        (":8000", "http://localhost:8000"),
        ("'127.0.0.1:8000' ", "http://127.0.0.1:8000"),
        ("::1", "http://[::1]:11434"),
        ("localhost:x", "http://localhost:11434"),
        ("https://localhost/ollama/", "https://localhost:443/ollama"),
    ],
)
def test_the_snippet_calls_the_server_that_ollama_would(host, server, exported, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert f"address = '{server}/api/chat'" in past_exports.snippet(exported)


def test_an_upload_is_private_whole_and_leaves_no_token_behind(hub, tiny_model, tmp_path, home, capsys):
    out = tmp_path / "out"
    assert main(["export", str(tiny_model), "--format", "gguf", "--out", str(out), "--upload", "tiny"]) == 0
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    assert hub.repos == {"me/tiny": {"private": True, "files": files}}
    written = [
        path.read_bytes() for folder in (tmp_path, home) for path in folder.rglob("*") if path.is_file()
    ]
    assert not any(
        hub.token.encode() in content for content in [*written, "".join(capsys.readouterr()).encode()]
    )


def test_the_digests_of_the_training_rows_are_not_uploaded(hub, run_config, tmp_path):
    run = jobs.train(run_config({"training.max_steps": 1, "evaluation.samples": 0})).run_dir
    out = tmp_path / "out"
    assert (
        main(["export", str(run), "--format", "adapter", "--no-check", "--out", str(out), "--upload", "a"])
        == 0
    )
    assert {path.name for path in out.iterdir()} - hub.repos["me/a"]["files"].keys() == {"seen_rows.digests"}


def test_an_upload_replaces_nothing_unasked_and_is_public_only_when_asked(hub, exported):
    assert publishing.upload(exported, "me/tiny", Monitor(), public=True) == f"{hub.url}/me/tiny"
    assert not hub.repos["me/tiny"]["private"]
    with pytest.raises(StudioError, match="already on the Hub"):
        publishing.upload(exported, "me/tiny", Monitor(), public=True)
    with pytest.raises(StudioError, match="is public"):
        publishing.upload(exported, "me/tiny", Monitor(), overwrite=True)


def test_uploads_that_cannot_go_ahead_say_why(hub, exported, monkeypatch):
    failed = replace(exported, models=(replace(exported.models[0], check=Check("failed", "")),))
    with pytest.raises(StudioError, match="failed its check"):
        publishing.upload(failed, "me/tiny", Monitor())
    with pytest.raises(StudioError, match="failed its check"):
        publishing.add_to_ollama(failed, 0, "tiny", False, Monitor())
    with pytest.raises(StudioError, match="cannot take that name"):
        publishing.upload(exported, "my model", Monitor())
    monitor = Monitor(
        lambda event: isinstance(event, Progress) and event.unit == "bytes" and monitor.cancel()
    )
    with pytest.raises(Cancelled):
        publishing.upload(exported, "me/cancelled", monitor)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(StudioError, match="refused your sign-in"):
        publishing.upload(exported, "tiny", Monitor())
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(StudioError, match="not signed in"):
        publishing.upload(exported, "me/tiny", Monitor())
    assert not any(repo["files"] for repo in hub.repos.values())

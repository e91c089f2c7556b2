"""Real llama.cpp and Ollama as teachers. The model is random, so only the server can hold it to the labels."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest

from studio import jobs
from studio.errors import StudioError
from studio.results.documents import TeacherRecord
from tests import tiny
from tests.export import support
from tests.teachers import rows_of

KEY = "made-up-for-this-test"
LABELS = ["red", "green"]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHETSTONE_HOME", str(folder / "home"))
        model = tiny.save(folder / "model")
        return support.export(model, folder / "gguf", quants=["F16"], check=False).models[0].path


@pytest.fixture
def llama_server(gguf):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", gguf, "--host", "127.0.0.1", "--port", port, "--api-key", KEY, "-t", 1, "-c", 2048]
    command = [support.program("llama-server"), *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    direct.open(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def labelled(config, tmp_path, teacher, **more):
    sheet = tiny.write_jsonl(tmp_path / "boxes.jsonl", [{"text": f"box {n}"} for n in range(5)])
    # The random model may put any amount of space between JSON's tokens.
    given = {
        "paths": [str(sheet)],
        "teacher": teacher,
        "labels": LABELS,
        "per_label": 0,
        "thought_tokens": 150,
    }
    result = jobs.synthesize(config(**given | more))
    rows = rows_of(result.folder / "train.jsonl") + rows_of(result.folder / "exam.jsonl")
    assert len(rows) == 5 and {row["response"] for row in rows} <= set(LABELS), json.dumps(result.dropped)
    return TeacherRecord.load(result.folder)


def test_llama_cpp(config, llama_server, tmp_path, monkeypatch):
    with pytest.raises(StudioError, match="wants a key"):
        labelled(config, tmp_path, llama_server)
    monkeypatch.setenv("LLAMA_KEY", KEY)
    record = labelled(config, tmp_path, llama_server, key_variable="LLAMA_KEY")
    assert record.parameters and record.size_bytes and record.answers == 5


def test_ollama(config, gguf, tmp_path, monkeypatch):
    with support.ollama_server(tmp_path) as ollama:
        monkeypatch.setenv("OLLAMA_HOST", ollama.host)
        create = [support.program("ollama"), "create", "random", "-f", "Modelfile"]
        subprocess.run(create, cwd=gguf.parent, check=True, capture_output=True)
        assert labelled(config, tmp_path, f"http://{ollama.host}").name == "random:latest"

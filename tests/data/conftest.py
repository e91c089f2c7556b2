import json

import pytest

from studio import jobs
from studio.config import DataConfig
from studio.data import read_examples


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or rows as JSON Lines."""

    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read():
    return lambda path, **settings: list(read_examples(DataConfig(path=path, **settings)))


@pytest.fixture
def exchanges(read):
    """The texts of each conversation."""
    return lambda path, **settings: [
        tuple(message["content"] for message in example.messages) for example in read(path, **settings)
    ]


@pytest.fixture
def report():
    return lambda path, model=None, **settings: jobs.inspect_data(
        DataConfig(path=path, **settings), model=model and str(model)
    )


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    """These tests build hundreds of caches, and none has to outlive a power cut."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)

import gc

import pytest
from huggingface_hub import constants

from tests.release import stored as stored_files


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """The stored Hub model exists only in the stored cache, and an upgrade must not need the network."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def _quick_collections():
    """Jobs collect garbage, and walking through what earlier jobs imported takes longer than they do."""
    gc.freeze()


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks the stored files and makes their home WHETSTONE_HOME. Takes the options of `stored.unpack`."""

    def make(**options):
        stored = stored_files.unpack(tmp_path / "v1", **options)
        monkeypatch.setenv("WHETSTONE_HOME", str(stored.home))
        return stored

    return make


@pytest.fixture
def stored(unpack):
    return unpack()

import gc

import pytest


@pytest.fixture(autouse=True)
def _quick_collections():
    """Jobs collect garbage, and walking through what earlier tests imported takes a quarter of their time."""
    gc.freeze()

import pytest

from tests.stored_runs import store_run


@pytest.fixture
def stored(run_config):
    return lambda name, **details: store_run(run_config(), name, **details)

import pytest

from studio.config.serve import KEY_VARIABLE
from tests.evaluation.conftest import adapters  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def plain_surroundings(tmp_path_factory):
    """For the servers that a module's tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHETSTONE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv(KEY_VARIABLE, raising=False)
        patch.setattr("studio.engine.compat.cpu_has_bf16", lambda: False)
        yield

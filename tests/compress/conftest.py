import pytest

from studio import jobs
from studio.config.compress import PruneConfig
from studio.events import Monitor
from tests.loading import loaded


@pytest.fixture
def load():
    """Loads a source as chat and export do."""
    return loaded


@pytest.fixture
def train(run_config):
    """Runs with dotted changes, without sample answers, and returns the folder and the events."""

    def run(changes, stop_at=None):
        events = []

        def listen(event):
            events.append(event)
            if stop_at and getattr(event, "step", None) == stop_at:
                monitor.cancel()

        monitor = Monitor(listen)
        return jobs.train(run_config({"evaluation.samples": 0, **changes}), monitor).run_dir, events

    return run


@pytest.fixture
def pruned(tiny_model, tmp_path):
    return jobs.prune(
        PruneConfig(source=str(tiny_model), out=str(tmp_path / "pruned"), method="magnitude", pattern="2:4")
    ).path

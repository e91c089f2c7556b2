"""Which task a model's answers are scored by."""

from studio.config import DataConfig
from studio.data.answers import Answers
from studio.data.dataset import Dataset
from studio.engine.text import kept
from studio.engine.text.corpus import Corpus, Examples
from studio.engine.text.kept import Kept
from studio.events import Monitor
from studio.models.trained import TrainedModel
from studio.results.task import Task
from studio.scoring.fit import fits


def task_of_run(model: TrainedModel, examples: Kept, monitor: Monitor) -> Task:
    """Version 1 recorded none, so its runs' own `examples` tell."""
    assert model.run
    if model.task:
        return _scorable(model.task)
    if isinstance(examples.train, Corpus):  # The run had kept none.
        dataset = examples.train.dataset
    else:
        files = [model.run.examples / name for name in (kept.TRAINED_ON, kept.HELD_OUT)]
        dataset = Dataset.open(DataConfig(path=[str(file) for file in files if file.exists()]), monitor)
    return _scorable(Answers(dataset).task_of(dataset.usable))


def task_on(examples: Examples, detected: Task, trained: Task | None) -> Task:
    """The model's own, unless most of the examples are of another. A few rows seldom show all its labels."""
    return _scorable(trained if trained and fits(trained, examples.example, len(examples)) else detected)


def _scorable(task: Task) -> Task:
    """Answers that are too varied to list are no labels, whatever the setting says."""
    return Task() if task.kind == "labels" and not task.labels else task

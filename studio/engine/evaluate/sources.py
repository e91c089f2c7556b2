"""The rows that a model is measured on, from a file or from a run, with their task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from studio.config import DataConfig
from studio.data.dataset import Dataset
from studio.data.examples import Example
from studio.engine.evaluate.tasks import task_of_run, task_on
from studio.engine.model import loader
from studio.engine.text.corpus import Examples, prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.kept import Kept, LoadedExamples
from studio.engine.text.run_examples import ALL_TOKENS, run_examples
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from studio.models.trained import TrainedModel
from studio.results.scores import Origin, TaskReport
from studio.results.task import Task
from studio.runs.folder import RunFolder
from studio.scoring.background import Background
from studio.scoring.cases import key_of


@dataclass(frozen=True)
class TestData:
    examples: Examples | None  # None if a run held out nothing
    task: Task
    origin: Origin
    run: RunFolder | None = None
    training: Examples | None = None  # the run's
    data: DataConfig | None = None  # of a file
    is_own: bool = False  # whether the model's own run held the examples out
    old_keys: dict[str, str] = field(default_factory=dict)  # of corrected examples, by their new ones
    background: Background = field(default_factory=Background)

    @property
    def has_pairs(self) -> bool:
        return bool(self.examples and self.examples.kind == "pairs")

    def corrected(self, by_key: Mapping[str, Example]) -> "TestData":
        """With these in place of the examples that have their keys."""
        if not by_key or not self.examples:
            return self
        old = self.examples
        rows = []
        old_keys = {}
        for index, example in enumerate(map(old.example, range(len(old)))):
            key = key_of(example)
            if key not in by_key:
                rows.append((example, old[index]))
            elif key_of(by_key[key]) not in old_keys:  # A long conversation is several examples.
                old_keys[key_of(by_key[key])] = key
                rows += [(by_key[key], encoded) for encoded in old.encoder.encode(by_key[key])]
        return replace(self, examples=LoadedExamples(old.encoder, rows), old_keys=old_keys)

    def about(self, documents: Sequence[str], monitor: Monitor) -> "TestData":
        return replace(self, background=self.background.about(documents, monitor))

    def known_as(self, data: DataConfig, by_key: Mapping[str, Example]) -> "TestData":
        """For examples that were read from `data` with these in place. They keep the keys that they have there."""
        return replace(self, data=data, old_keys={key_of(example): key for key, example in by_key.items()})

    def named_in(self, report: TaskReport) -> TaskReport:
        """So that each row leads back to its data."""
        run = str(self.run.path) if self.run else None
        data = self.data.model_dump(mode="json", exclude_unset=True) if self.data else None
        rows = tuple(replace(row, key=self.old_keys.get(row.key, row.key)) for row in report.rows)
        corrected = tuple(self.old_keys[row.key] for row in report.rows if row.key in self.old_keys)
        return replace(report, rows=rows, origin=self.origin, run=run, data=data, corrected=corrected)


def from_file(data: DataConfig, model: TrainedModel, run: RunFolder | None, monitor: Monitor) -> TestData:
    thinking = model.thinking if data.thinking == "auto" and model.thinking else data.thinking
    encoder = loader.load_encoder(model, data.max_length, data.train_on, thinking)
    kind = Dataset.open(data, monitor).kind
    trained = model.task
    training = None
    if run and kind != "text":
        try:
            kept, trained = _kept(run, model, monitor, encoder)
            training = kept.train
        except StudioError as error:
            monitor.warn(
                f"The run's training rows cannot be read, so there is no classifier to compare with. {error.cause}"
            )
    if trained and data.task not in ("auto", trained.kind):
        trained = None
    # A model's own task needs no finding in the rows, which may be too few for that.
    reading = data.changed({"task": "auto"}) if trained and trained.has_one_right_answer else data
    split = prepare(reading, encoder, monitor, pairs=kind == "pairs", seed=0)
    task = task_on(split.train, split.task, trained)
    background = Background.of_rows(split.train.dataset, split.train.rows.tolist())
    if run and kind == "conversations":
        of_run = Background.of_run(run, monitor)
        is_asked = task.kind == "text" or background.is_about_documents
        background = replace(
            background, index=of_run.index if is_asked else None, teacher=background.teacher or of_run.teacher
        )
    return TestData(split.train, task, "file", run, training, data, background=background)


def from_run(run: RunFolder, model: TrainedModel, monitor: Monitor) -> TestData:
    kept, task = _kept(run, model, monitor)
    data = run.config().data
    held_out = kept.held_out
    if held_out and not _is_of(run, model):
        encoder = loader.load_encoder(model, data.max_length, data.train_on, model.thinking or data.thinking)
        held_out = _encoded_again(held_out, encoder)
    own = model.run or RunFolder.holding(model.name)
    is_own = bool(own and own.path.resolve() == run.path.resolve())
    origin: Origin = "validation file" if data.validation_path else "split"
    return TestData(
        held_out, task, origin, run, kept.train, is_own=is_own, background=Background.of_run(run, monitor)
    )


def _is_of(run: RunFolder, model: TrainedModel) -> bool:
    return bool(model.run and model.run.path.resolve() == run.path.resolve())


def _kept(
    run: RunFolder, model: TrainedModel, monitor: Monitor, encoder: Encoder | None = None
) -> tuple[Kept, Task]:
    """`encoder` is the model's, if one is at hand and the examples need not be encoded as the run did."""
    own = model if _is_of(run, model) else resolve(str(run.path), monitor, weights=False, trust=model.trust)
    data = run.config().data
    if not encoder or own is not model:
        thinking = data.thinking if own.thinking else None
        encoder = loader.load_encoder(own, data.max_length, data.train_on, thinking)
    # The classifier must learn from the same rows, and a run keeps only a sample.
    may_be_labels = not own.task or own.task.kind == "labels"
    kept = run_examples(own, encoder, monitor, training_tokens=ALL_TOKENS if may_be_labels else 0)
    return kept, task_of_run(own, kept, monitor)


def _encoded_again(examples: Examples, encoder: Encoder) -> LoadedExamples:
    """A run keeps its own model's tokens."""
    distinct = {key_of(example): example for example in map(examples.example, range(len(examples)))}
    rows = [(example, encoded) for example in distinct.values() for encoded in encoder.encode(example)]
    return LoadedExamples(encoder, rows)

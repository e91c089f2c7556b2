"""How a file to test on is read."""

from contextlib import suppress

import numpy as np

from studio.config import DataConfig
from studio.data.columns import pieces
from studio.data.dataset import Dataset
from studio.data.mapping.refusal import ColumnsNeeded
from studio.data.rows import listed, quoted
from studio.data.sources.locate import for_measuring
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lineage import known_of
from studio.results.task import Task
from studio.runs.folder import RunFolder
from studio.scoring.fit import fits

_PREDICT = (
    "To have the model answer rows that have no answers yet, use `whetstone predict`, or Predict under Tools."
)


def read_as_run(
    data: DataConfig, run: RunFolder | None, monitor: Monitor, limit: int | None = None, *, source: str = ""
) -> DataConfig:
    """With no columns set, a file that has the run's is read as the run's own was, templates and all.

    Without a run, the record of the model `source` has them. It is tried on the first `limit` rows, or on all.
    """
    data = for_measuring(data, monitor).changed({"validation_split": 0, "validation_path": None})
    trained = run.config().data if run else None
    if trained and not data.relabel:
        data = data.changed({"relabel": trained.relabel})
    task = known_of(source).task if source else None
    recorded = task.columns if task else {}
    columns = trained.columns if trained else recorded
    if columns and not data.columns:
        with suppress(StudioError):  # It has other columns.
            _opened(data.changed({"columns": columns}), monitor, limit)
            return data.changed({"columns": columns})
    try:
        dataset = _opened(data, monitor, limit)
    except ColumnsNeeded as error:
        if data.columns:
            raise
        answers = recorded.get("response", "")
        if not answers or all(name in error.names for name in pieces(answers, ())[1::2]):
            raise StudioError(error.cause, f"{_PREDICT} {error.remedy}", field=error.field) from None
        # The usual hint would name the likeliest column for the answers, and there may be none.
        raise StudioError(
            f"The file has no {quoted(answers)}, which held the right answers in training.",
            f"{_PREDICT} If another column has them, use --map prompt=COLUMN --map response=COLUMN.",
            field=error.field,
        ) from None
    if task and "response" not in data.columns and data.task == "auto":
        _require_answers(dataset, task)
    if dataset.kind == "text" and dataset.about["columns"] and "response" in recorded and not data.columns:
        monitor.warn(
            f"These rows have no answers to mark, so only their loss as plain text is measured. {_PREDICT}"
        )
    return data


def _require_answers(dataset: Dataset, task: Task) -> None:
    """A sheet that has no answers often has some other column that looks like them."""
    column = dataset.about["mapping"].get("response")
    is_guessed = column and any(finding.code == "guessed_columns" for finding in dataset.findings)
    if not is_guessed or not (task.labels or task.schema):
        return
    rows = np.flatnonzero(dataset.usable)
    if fits(task, lambda number: dataset.example(int(rows[number])), len(rows)):
        return
    wanted = f"the model's labels ({listed(map(quoted, task.labels))})" if task.labels else "the model's JSON"
    raise StudioError(
        f"The file seems to have no answers to mark: its likeliest column, {quoted(column)}, does not hold {wanted}.",
        f"{_PREDICT} If a column has them, use --map prompt=COLUMN --map response=COLUMN.",
        field="data.path",
    )


def _opened(data: DataConfig, monitor: Monitor, limit: int | None) -> Dataset:
    dataset = Dataset.open(data, monitor, limit=limit)
    dataset.require_examples("data.path")
    return dataset

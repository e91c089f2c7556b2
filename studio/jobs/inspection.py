"""What is in a user's data, and what a model would make of it. Without a model, torch is never imported."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from studio.config import DataConfig, RunConfig
from studio.config.run import NEW_MODEL
from studio.data.dataset import Dataset, with_edits
from studio.data.edits import Edits
from studio.data.inspection import Inspection
from studio.data.selection import Selection
from studio.events import Monitor
from studio.jobs.job import import_engine
from studio.models.lookup import resolve
from studio.models.trust import Trust
from studio.results.data import DataReport

if TYPE_CHECKING:
    from studio.engine.text.token_view import TokenView


def inspect_data(
    config: DataConfig | RunConfig,
    monitor: Monitor | None = None,
    *,
    model: str | None = None,
    first: int | None = None,
    save: str | os.PathLike[str] | None = None,
) -> DataReport:
    """Accounts for every row, or for the `first` so many. `save` also writes the usable ones as JSON Lines.

    A `model`, or a whole run's settings, adds token lengths and what the length limit does.
    """
    monitor = monitor or Monitor()
    inspection, _ = open_inspection(config, monitor, model, first)
    if save is not None:
        inspection.dataset.require_examples()
        inspection.save(Path(save), monitor)
    return full_report(inspection)


def full_report(inspection: Inspection) -> DataReport:
    return replace(inspection.report, problems=tuple(inspection.problems()))


def open_inspection(
    config: DataConfig | RunConfig,
    monitor: Monitor,
    model: str | None,
    first: int | None,
    *,
    trusted: bool = False,
) -> tuple[Inspection, "TokenView | None"]:
    data = config
    objective = None
    tokenizer = None
    if isinstance(config, RunConfig):
        data = config.data
        objective = config.objective.kind
        tokenizer = config.tokenizer
        trusted = config.trust_remote_code
        model = model or (config.objective.teacher if config.model.startswith(NEW_MODEL) else config.model)
    assert isinstance(data, DataConfig)
    if model:
        Dataset.open(data, monitor, limit=first)  # A mistake in the data is told before any download.
    view = load_view(model, monitor, tokenizer, trusted) if model else None
    return inspect(data, monitor, view, objective, first), view


def load_view(
    model: str, monitor: Monitor, tokenizer: str | None = None, trust_remote_code: bool = False
) -> "TokenView":
    monitor.progress("Loading the tokenizer")
    found = resolve(model, monitor, weights=False, trust=Trust.for_a_look(trust_remote_code))
    import_engine()
    from studio.engine.model.loader import load_tokenizer
    from studio.engine.text.token_view import TokenView

    return TokenView(load_tokenizer(found, tokenizer), found.source.config())


def inspect(
    data: DataConfig, monitor: Monitor, view: "TokenView | None", objective: str | None, first: int | None
) -> Inspection:
    dataset = Dataset.open(data, monitor, limit=first)
    held = Dataset.open(data, monitor, validation=True, limit=first) if data.validation_path else None
    return _inspect(data, dataset, held, view, objective, monitor)


def inspect_edited(
    earlier: Inspection, edits: Edits, data: DataConfig, view: "TokenView | None", monitor: Monitor
) -> Inspection:
    """The same rows with other edits. The files are not looked for or read again."""
    dataset = with_edits(earlier.dataset, edits, monitor)
    return _inspect(data, dataset, earlier.selection.validation, view, earlier.objective, monitor)


def _inspect(
    data: DataConfig,
    dataset: Dataset,
    held: Dataset | None,
    view: "TokenView | None",
    objective: str | None,
    monitor: Monitor,
) -> Inspection:
    tokens = view.tokenize(dataset, data.thinking, monitor) if view else None
    context = view.context if view else None
    pairs = dataset.kind == "pairs" and objective not in ("sft", "distill")
    selection = Selection(
        data, dataset, tokens, held, pairs, min(data.max_length, context or data.max_length)
    )
    inspection = Inspection(data, selection, objective, context)
    if held is not None and not held.about["complete"]:
        inspection.report = replace(inspection.report, complete=False)
    return inspection

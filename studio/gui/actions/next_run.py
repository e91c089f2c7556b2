"""The run that follows from a verdict's advice, or from corrected rows. No Qt."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from studio.config import RunConfig
from studio.events import Monitor
from studio.models import catalog
from studio.results.scores import NextStep

CLEARLY_LARGER = 1.5  # times the weights
_CORRECTED = "This is the run's data with your edits, which are marked. Your own file is unchanged."
_ADD_ROWS = "Add rows to your file, which is then read again, or here with the + button."
_WITHOUT_TRAINING = "Or give Test a file of them, which needs no new run."


@dataclass(frozen=True)
class NextRun:
    config: RunConfig  # the last run's settings, with the edits made since
    step: str  # of the wizard
    note: str
    changes: dict[str, Any] = field(default_factory=dict)
    model: str | None = None


def with_corrections(path: Path, monitor: Monitor) -> NextRun:
    return NextRun(_settings(path), "data", _CORRECTED)


def by_advice(path: Path, advice: NextStep, monitor: Monitor) -> NextRun:
    config = _settings(path)
    if advice.kind == "more_rows":
        return NextRun(config, "data", f"{advice.reason} {_ADD_ROWS}")
    if advice.kind == "more_held_out":
        where = "with Exam" if config.evaluation.documents else "to your validation file"
        return NextRun(config, "data", f"{advice.reason} Add them {where}. {_WITHOUT_TRAINING}")
    if advice.kind == "larger_model":
        model = _larger(path, config.model, monitor)
        note = (
            f"{model} is the next size up, and is chosen." if model else "Search the Hub for a larger model."
        )
        return NextRun(config, "model", note, model=model)
    return NextRun(config, "review", advice.reason, advice.changes)


def _larger(path: Path, base: str, monitor: Monitor) -> str | None:
    """The smallest of the suggestions that is clearly larger than the run's model, and needs no licence."""
    suggested = {listing.model.name: listing.model for listing in catalog.suggested("example")}
    own = suggested.get(base) or catalog.on_disk(base if Path(base).exists() else str(path), monitor).model
    least = CLEARLY_LARGER * (own.weight_bytes or math.inf)
    return next(
        (name for name, one in suggested.items() if not one.gated and (one.weight_bytes or 0) >= least), None
    )


def _settings(path: Path) -> RunConfig:
    from studio.jobs import corrections  # It brings all the readers of data, which the window opens without.

    # A clone looks in the folder for what was chosen rather than typed.
    return corrections.next_run(path).changed({"output_dir": str(path)})

"""Finds the rows that any model has seen, and hands them on to what is made from it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from studio.engine.model import loader
from studio.engine.text.corpus import Examples
from studio.engine.text.run_examples import ALL_TOKENS, run_examples
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lineage import folder_of
from studio.models.lookup import resolve
from studio.models.seen import SeenRows
from studio.models.trained import TrainedModel
from studio.models.trust import Trust
from studio.runs.checkpoint import SEEN_ROWS
from studio.runs.folder import RunFolder


def seen_in(train: Examples, held_out: Examples | None) -> SeenRows:
    return SeenRows.of(train.digests, held_out.digests if held_out else np.empty(0, np.uint64))


def seen_by(name: str, trust: Trust, monitor: Monitor) -> SeenRows | None:
    """None if nothing on this computer tells. Version 1 stored none, so its runs are asked, back to the first."""
    found = []
    asked: set[Path] = set()
    while not (stored := SeenRows.read(folder_of(name) / SEEN_ROWS)):
        run = RunFolder.holding(name)
        if not run or run.path in asked:
            break
        asked.add(run.path)
        try:
            found.append(_of_run(run, trust, monitor))
        except StudioError as error:
            monitor.warn(f"It is not known which rows {run.path.name} was trained on. {error.cause}")
            return SeenRows.together(found)
        name = run.config().model
    return SeenRows.together([*found, stored])


def hand_on(models: Iterable[TrainedModel], folder: Path, monitor: Monitor) -> None:
    """`folder` holds a model that was made from `models`."""
    seen = SeenRows.together(seen_by(str(model.folder), model.trust, monitor) for model in models)
    if seen:
        seen.write(folder / SEEN_ROWS)


def _of_run(run: RunFolder, trust: Trust, monitor: Monitor) -> SeenRows:
    model = resolve(str(run.path), monitor, weights=False, trust=trust)
    encoder = loader.load_encoder(model, run.config().data.max_length)
    examples = run_examples(model, encoder, monitor, training_tokens=ALL_TOKENS)
    return seen_in(examples.train, examples.held_out)

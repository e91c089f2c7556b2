"""Edits that are asked for in words: rows by their line or key, and cells by their column."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from studio.config import DataConfig, RunConfig
from studio.data import mending
from studio.data.answers import Answers
from studio.data.dataset import Dataset
from studio.data.edits import added
from studio.data.readers.json_rows import parse
from studio.data.rows import BadRow, Fault, quoted
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.drafts import Draft, RunFileDraft, rows_with_key
from studio.runs.folder import RunFolder
from studio.scoring.reading import read_as_run

_KEY = re.compile(r"[0-9a-f]{16}")
_PLACE = re.compile(r"(?:(?P<file>.+):)?(?P<line>[0-9]{1,15})")
_ROW_FORMS = "Give its line, as `whetstone data` does, or its key from `whetstone eval --out`."
_BY_CHOICE = (Fault.NONE, Fault.LEFT_OUT, Fault.FILTERED)


def of_run(name: str, monitor: Monitor) -> Draft:
    """A run folder stays as it was trained, so its draft is for the next run."""
    folder = RunFolder.around(name)
    return Draft(folder.config().data, monitor) if folder else RunFileDraft(Path(name), monitor)


def of_tested(data: DataConfig, run: str, monitor: Monitor) -> Draft:
    """Read as a test of the run reads it."""
    folder = RunFolder.around(run)
    if not folder and not data.columns:
        with suppress(StudioError):  # It has other columns.
            as_trained = data.changed({"columns": RunConfig.load(run).data.columns})
            return Draft(read_as_run(as_trained, None, monitor), monitor)
    return Draft(read_as_run(data, folder, monitor, source=run if folder else ""), monitor)


def find_rows(draft: Draft, names: Sequence[str]) -> list[int]:
    """Numbered as in `draft.edited()`, and so as before for all but added rows."""
    dataset = draft.edited()
    rows: list[int] = []
    for name in names:
        found = _with_key(draft, dataset, name) if _KEY.fullmatch(name) else _on_line(dataset, name)
        if not found:
            raise StudioError(f"{dataset.paths[0].name} has no row {quoted(name)}.", _ROW_FORMS)
        rows += found
    return list(dict.fromkeys(rows))


def change(draft: Draft, rows: Sequence[int], typed: Mapping[str, str]) -> None:
    dataset = draft.edited()
    for row in rows:
        draft.edits = mending.with_cells(draft.edits, dataset, row, _cells(dataset, row, typed))
    _require_usable(draft.edited(), rows)


def answer(draft: Draft, rows: Sequence[int], typed: str, monitor: Monitor) -> None:
    dataset = draft.edited()
    answers = Answers(dataset, draft.data.task)
    draft.correct(dataset, rows, typed, answers.task)
    if answers.task == "labels" and typed.strip() not in answers.counts(dataset.usable):
        monitor.warn(f"No other row of {dataset.paths[0].name} has the label {quoted(typed.strip())}.")


def leave_out(draft: Draft, rows: Sequence[int]) -> None:
    draft.edits = mending.left_out(draft.edits, draft.edited(), np.array(rows))


def restore(draft: Draft, rows: Sequence[int]) -> None:
    dataset = draft.edited()
    numbers = np.array(rows)
    faults = dataset.faults[numbers]
    by_user = faults == Fault.LEFT_OUT
    filtered = faults == Fault.FILTERED
    if len(others := numbers[~by_user & ~filtered]):
        remedy = "Only a row that you or a `where` condition left out can be restored."
        raise StudioError(f"Line {dataset.place(int(others[0]))[1]:,} was not left out.", remedy)
    draft.edits = mending.restored(draft.edits, dataset, numbers[by_user], numbers[filtered])


def add_new(draft: Draft, typed: Mapping[str, str]) -> None:
    dataset = draft.edited()
    draft.edits = added(draft.edits, _cells(dataset, int(dataset.usable.argmax()), typed))
    _require_usable(draft.edited(), [len(dataset)])


def add_from(draft: Draft, tested: Draft, rows: Sequence[int], *, only_again: bool = False) -> None:
    """With `only_again`, just those that were added before, so that they follow a correction."""
    source = tested.edited()
    for row in rows:
        is_known = not source.is_added(row) and tested.dataset.usable[row]
        key = f"{(tested.dataset if is_known else source).index['digest'][row]:016x}"
        if not only_again or draft.has_added(key):
            draft.add(key, source, source.cells(row))


def _with_key(draft: Draft, edited: Dataset, key: str) -> list[int]:
    """A test may have given the key before the row was edited."""
    earlier = [row for row in rows_with_key(draft.dataset, key).tolist() if not edited.is_added(row)]
    return [*rows_with_key(edited, key).tolist(), *earlier]


def _on_line(dataset: Dataset, name: str) -> list[int]:
    place = _PLACE.fullmatch(name)
    if not place:
        return []
    on_line = np.flatnonzero(dataset.index["line"] == np.uint64(place["line"])).tolist()
    rows = [row for row in on_line if place["file"] in (None, dataset.place(row)[0])]
    names = list(dict.fromkeys(dataset.place(row)[0] for row in rows))
    if len(names) > 1:
        remedy = f"Name the file too, as in --row '{names[0]}:{name}'."
        raise StudioError(f"{len(names):,} files have a row on line {name}.", remedy)
    if len(rows) > 1:
        remedy = "Give the key of one, from `whetstone eval --out`, or edit it in the window."
        raise StudioError(f"{len(rows):,} rows start on line {place['line']}.", remedy)
    return rows


def _cells(dataset: Dataset, like: int, typed: Mapping[str, str]) -> dict[str, Any]:
    """A column that holds numbers, lists or objects in the row `like` takes JSON."""
    columns = dataset.about["columns"] or ["text"]
    own = dataset.cells(like)
    cells = {}
    for name, text in typed.items():
        if name not in columns:
            remedy = f"Use one of {', '.join(map(quoted, columns[:12]))}."
            raise StudioError(f"The data has no column {quoted(name)}.", remedy)
        value = text if isinstance(own.get(name), str | None) else parse(text)
        cells[name] = text if isinstance(value, BadRow) else value
    return cells


def _require_usable(dataset: Dataset, rows: Sequence[int]) -> None:
    for row in rows:
        if dataset.faults[row] not in _BY_CHOICE:
            cause = f"The row could not be trained on. {dataset.record(row)['reason']}"
            raise StudioError(cause, "Give each cell that it needs with --cell. Nothing was changed.")

"""From a tested row back to the data: corrects its answer, or adds it to the next run's data.

Both are edits, in a draft in the user's folder. No run and no data file is ever written to.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from studio import paths
from studio.config import DataConfig, RunConfig
from studio.data.edits import ADDED, read_edits
from studio.data.examples import Example
from studio.data.rows import quoted
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs.drafts import Draft, added_as, corrected, rows_with_key
from studio.jobs.rewriting import BY_ITS_CELLS, case_of
from studio.results.scores import Correction, MarkedRow, TaskReport
from studio.runs.folder import RunFolder


def correct_row(report: TaskReport, row: MarkedRow, answer: str, monitor: Monitor) -> Path:
    """Gives the row, and any copies of it, another answer. Returns the file of edits."""
    if not report.can_correct:
        raise StudioError("A validation file has no edits.", "Correct the file itself.")
    draft = _tested(report, monitor)
    draft.correct(draft.dataset, _rows_of(draft, row), answer, report.task.kind)
    file = draft.save()
    if row.key in _added_keys(report):
        add_row(report, row, monitor)
    return file


def add_row(report: TaskReport, row: MarkedRow, monitor: Monitor) -> Path:
    """Adds it once, as it was corrected. Returns the file of edits."""
    if not report.can_add:
        raise StudioError("The row is in the run's data already." if report.run else "This model has no run.")
    tested = _tested(report, monitor)
    source = tested.edited()
    draft = Draft(_run_data(report), monitor)
    draft.add(row.key, source, source.cells(_rows_of(tested, row)[0]))
    return draft.save()


def undo_row(report: TaskReport, row: MarkedRow, monitor: Monitor) -> None:
    """Takes back the row's correction, and its being added."""
    if report.can_correct:
        draft = _tested(report, monitor)
        draft.take_back(draft.dataset.blank_edits(np.array(_rows_of(draft, row))))
        draft.save()
    if report.can_add:
        draft = Draft(_run_data(report), monitor)
        draft.take_back([added_as(row.key)])
        draft.save()


def made(report: TaskReport, monitor: Monitor) -> dict[str, Correction]:
    """What has been done so far, by the rows' keys."""
    examples = corrected_examples(_tested_data(report), monitor) if report.can_correct else {}
    cases = {row.key: case_of(examples.get(row.key), report.task.kind) for row in report.rows}
    found = {key: Correction(case.expected) for key, case in cases.items() if case}
    for key in _added_keys(report):
        found[key] = replace(found.get(key, Correction()), added=True)
    return found


def corrected_examples(data: DataConfig, monitor: Monitor) -> dict[str, Example]:
    """Each as it is now, by the key that it had. The data is read only if it has a draft."""
    if corrected(data) == data:
        return {}
    try:
        draft = Draft(data, monitor)
    except StudioError as error:  # A run's held-out rows can be tested whatever has become of its data.
        monitor.warn(f"Your corrections are not counted. {error.cause}")
        return {}
    before = draft.dataset
    after = draft.edited()
    rows = {edit.target: row for row, edit in after.applied.items()}
    earlier = {edit.target: row for row, edit in before.applied.items()}
    digests = before.index["digest"]
    found = {}
    for target in rows.keys() | earlier.keys():
        if target.row == ADDED and not (target in rows and target in earlier):
            continue
        # An added row's number changes when one before it is reverted.
        old = earlier[target] if target in earlier else rows[target]
        new = rows.get(target, old)
        if before.usable[old] and after.usable[new] and after.example(new) != before.example(old):
            found[f"{digests[old]:016x}"] = after.example(new)
    return found


def count_left_out(data: DataConfig) -> int:
    """The rows that its drafts leave out, and its own edits do not."""
    before, after = (
        {target for target, edit in read_edits(paths.expand(file)).items() if edit.keep is False}
        if file
        else set()
        for file in (data.edits, corrected(data).edits)
    )
    return len(after - before)


def next_run(run_dir: str | Path) -> RunConfig:
    """The run's settings, for a new run on its corrected data."""
    config = RunFolder(run_dir).config()
    return config.changed({"output_dir": None, "data.edits": corrected(config.data).edits})


def _added_keys(report: TaskReport) -> set[str]:
    if not report.can_add:
        return set()
    data = _run_data(report)
    file = corrected(data).edits
    edits = read_edits(paths.expand(file)) if file and file != data.edits else {}
    return {row.key for row in report.rows if added_as(row.key).target in edits}


def _rows_of(draft: Draft, row: MarkedRow) -> list[int]:
    found: list[int] = rows_with_key(draft.dataset, row.key).tolist()
    if not found:
        name = quoted(draft.dataset.paths[0].name)
        raise StudioError(f"The row has been changed or removed in {name} since.", BY_ITS_CELLS)
    return found


def _run_data(report: TaskReport) -> DataConfig:
    assert report.run
    return RunFolder(report.run).config().data


def _tested_data(report: TaskReport) -> DataConfig:
    return DataConfig.parse(report.data) if report.data else _run_data(report)


def _tested(report: TaskReport, monitor: Monitor) -> Draft:
    return Draft(_tested_data(report), monitor, validation=report.origin == "validation file")

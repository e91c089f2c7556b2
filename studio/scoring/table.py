"""Marked rows as a table, to save."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from studio.data.writers import free_name, write_rows
from studio.results.scores import Correction, MarkedRow, TaskReport
from studio.scoring.origins import SourceRow, source_rows

_ALWAYS = ("prompt", "expected", "answer")
_PLACE = ("file", "line")
_MARKS = (*_ALWAYS, "right", "confidence", "valid", "unheld", "overlap", "note")
_BASELINES = {
    "model": "base_answer",
    "classifier": "classifier",
    "retrieval": "retrieval_answer",
    "teacher": "teacher",
}
_EXTRAS = ("wrong_fields", "corrected_to", *_BASELINES.values(), "passage", "key")


def save(
    report: TaskReport,
    path: Path,
    rows: Sequence[MarkedRow] | None = None,
    corrections: Mapping[str, Correction] | None = None,
) -> None:
    """All rows in the order of their file, or `rows` as they are. A column that is empty throughout is left out."""
    chosen = report.rows if rows is None else rows
    sources = source_rows(report, chosen)
    records = list(_records(report, chosen, corrections or {}))
    own = _own_columns(sources, records)
    for record, source in zip(records, sources, strict=True):
        if source:
            record |= {"line": source.line, **({"file": source.file} if source.file else {})}
            record |= {own[name]: cell for name, cell in source.cells.items() if name in own}
    if rows is None:
        records.sort(key=lambda record: ("line" not in record, record.get("file", ""), record.get("line", 0)))
    names = [*_PLACE, *own.values(), *_MARKS, *_EXTRAS]
    used = [name for name in names if name in _ALWAYS or any(name in record for record in records)]
    write_rows(path, used, records)


def _own_columns(sources: Sequence[SourceRow | None], records: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """What each of the user's columns is saved as. One that is saved anyway, under its name, is not repeated."""
    found = [(source.cells, record) for source, record in zip(sources, records, strict=True) if source]
    names = dict.fromkeys(name for cells, _ in found for name in cells)
    added = [*_PLACE, *_MARKS, *_EXTRAS]
    return {
        name: free_name(name, [*added, *names]) if name in added else name
        for name in names
        if name not in _ALWAYS or any(cells.get(name) != record[name] for cells, record in found)
    }


def _records(
    report: TaskReport, rows: Sequence[MarkedRow], corrections: Mapping[str, Correction]
) -> Iterator[dict[str, Any]]:
    places = {row.key: place for place, row in enumerate(report.rows)}
    is_always_valid = report.task.kind == "labels" and all(row.valid for row in report.rows)
    for row in rows:
        record = {name: getattr(row, name) for name in ("line", *_MARKS)}
        if is_always_valid:
            del record["valid"]
        record["wrong_fields"] = ", ".join(name for name, is_right in row.fields.items() if not is_right)
        record["corrected_to"] = corrections.get(row.key, Correction()).answer
        if row.passage and not row.written_by_model:  # A written row has it in a column of its own.
            record["passage"] = row.passage
        record["key"] = row.key  # which names the row to `whetstone edits`
        for baseline in report.baselines:
            if places[row.key] < len(baseline.answers):
                record[_BASELINES[baseline.kind]] = baseline.answers[places[row.key]]
        yield {name: value for name, value in record.items() if name in _ALWAYS or value not in (None, "")}

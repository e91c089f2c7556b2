"""Marked rows as a table, to save."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from studio.data.writers import write_rows
from studio.results.scores import Correction, MarkedRow, TaskReport

_ALWAYS = ("prompt", "expected", "answer")
_COLUMNS = ("line", *_ALWAYS, "right", "confidence", "valid", "unheld", "overlap", "note")


def save(
    report: TaskReport,
    path: Path,
    rows: Sequence[MarkedRow] | None = None,
    corrections: Mapping[str, Correction] | None = None,
) -> None:
    """All rows in the order of their file, or `rows` as they are. A column that is empty throughout is left out."""
    chosen = sorted(report.rows, key=lambda row: row.line or 0) if rows is None else rows
    records = list(_records(report, chosen, corrections or {}))
    names = dict.fromkeys([*_COLUMNS, *(name for record in records for name in record)])
    used = [name for name in names if name in _ALWAYS or any(name in record for record in records)]
    write_rows(path, used, records)


def _records(
    report: TaskReport, rows: Sequence[MarkedRow], corrections: Mapping[str, Correction]
) -> Iterator[dict[str, Any]]:
    places = {row.key: place for place, row in enumerate(report.rows)}
    for row in rows:
        record = {name: getattr(row, name) for name in _COLUMNS}
        record["wrong_fields"] = ", ".join(name for name, is_right in row.fields.items() if not is_right)
        record["corrected_to"] = corrections.get(row.key, Correction()).answer
        record["key"] = row.key  # which names the row to `whetstone edits`
        for baseline in report.baselines:
            if places[row.key] < len(baseline.answers):
                column = "classifier" if baseline.kind == "classifier" else "base_answer"
                record[column] = baseline.answers[places[row.key]]
        yield {name: value for name, value in record.items() if name in _ALWAYS or value not in (None, "")}

"""Several runs side by side: the settings that differ, and their metrics in one table."""

import csv
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from studio import files
from studio.config import RunConfig
from studio.runs.history import RunHistory


def flatten(config: RunConfig) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.model_dump().items():
        flat |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def differences(records: Sequence[RunHistory]) -> dict[str, list[Any]]:
    """For each setting on which the runs differ, every run's value."""
    tables = [flatten(record.config) for record in records if record.config]
    columns = {key: [table[key] for table in tables] for key in tables[0] if key != "output_dir"}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}


def labels(records: Sequence[RunHistory]) -> list[str]:
    """The runs' names, numbered where they are the same."""
    totals = Counter(record.name for record in records)
    seen = Counter[str]()
    names = []
    for record in records:
        seen[record.name] += 1
        names.append(f"{record.name} #{seen[record.name]}" if totals[record.name] > 1 else record.name)
    return names


def write_csv(path: Path, records: Sequence[RunHistory]) -> None:
    """One row for each step of each run."""
    keys = list(dict.fromkeys(key for record in records for key in record.curves))
    # Excel needs the byte-order mark to read UTF-8.
    with files.new_file(path) as staged, staged.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["run", "step", *keys])
        writer.writeheader()
        for label, record in zip(labels(records), records, strict=True):
            rows: dict[int, dict[str, float]] = {}
            for key, (steps, values) in record.curves.items():
                for step, value in zip(steps, values, strict=True):
                    if math.isfinite(value):
                        rows.setdefault(int(step), {})[key] = int(value) if value.is_integer() else value
            # A spreadsheet would run such a name as a formula.
            name = f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label
            writer.writerows({"run": name, "step": step, **rows[step]} for step in sorted(rows))

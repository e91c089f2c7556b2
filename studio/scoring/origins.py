"""Where marked rows are in the user's files, and what else those say of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from studio.config import DataConfig
from studio.config.address import Address
from studio.data.dataset import Dataset
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.scores import MarkedRow, TaskReport
from studio.runs.folder import RunFolder


@dataclass(frozen=True)
class SourceRow:
    file: str  # empty where the data is one file or worksheet
    line: int
    cells: dict[str, Any]


def source_rows(report: TaskReport, rows: Sequence[MarkedRow]) -> list[SourceRow | None]:
    """Each is found by its example. None for one that was added, or has since been changed or removed."""
    try:
        dataset = _opened(report)
        if dataset is None:
            return [None] * len(rows)
        numbers = _numbers(dataset, rows)
        values = dataset.source.read_again({number for number in numbers if number is not None})
    except (StudioError, OSError):  # The marks can be saved whatever has become of the data.
        return [None] * len(rows)
    has_several = len(Dataset(dataset.folder, dataset.source).about["files"]) > 1

    def source_row(number: int) -> SourceRow:
        file, line = dataset.place(number)
        cells = values.get(number)
        return SourceRow(file * has_several, line, cells if isinstance(cells, dict) else {})

    return [None if number is None else source_row(number) for number in numbers]


def _opened(report: TaskReport) -> Dataset | None:
    """Nothing is downloaded for this."""
    if report.data:
        data = DataConfig.parse(report.data)
    elif report.run:
        data = RunFolder(report.run).config().data
    else:
        return None
    is_validation = report.origin == "validation file"
    names = [data.validation_path or ""] if is_validation else data.paths
    if not all(name and not Address.parse(name).on_hub for name in names):
        return None
    return Dataset.open(data, Monitor(), validation=is_validation)


def _numbers(dataset: Dataset, rows: Sequence[MarkedRow]) -> list[int | None]:
    """Copies of an example are told apart by their lines, or else taken in turn."""
    digests = dataset.index["digest"]
    wanted = np.array([int(row.key, 16) for row in rows], np.uint64)
    copies: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for number in np.flatnonzero(dataset.usable & np.isin(digests, wanted)).tolist():
        if not dataset.is_added(number):
            key = f"{digests[number]:016x}"
            copies[key, None].append(number)
            copies[key, dataset.place(number)[1]].append(number)
    taken: Counter[tuple[str, int | None]] = Counter()
    numbers: list[int | None] = []
    for row in rows:
        name = row.key, row.line if (row.key, row.line) in copies else None
        found = copies.get(name)
        numbers.append(found[taken[name] % len(found)] if found else None)
        taken[name] += 1
    return numbers

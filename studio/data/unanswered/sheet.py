"""Every row of a file, in order. Unlike data to train on, none is left out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from studio.config import DataConfig
from studio.data.examples import Document
from studio.data.mapping.cell_path import Cells
from studio.data.mapping.unfold import unfolded
from studio.data.readers.reader import Reader
from studio.data.rows import BadRow, Row
from studio.data.sources.locate import locate
from studio.data.sources.splits import PROSE_SUFFIXES
from studio.errors import StudioError
from studio.events import Monitor

MAX_ROWS = 1_000_000  # They are held in memory.
_LONGEST_GAP = 100
_DELIMITED = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass(frozen=True)
class Sheet:
    paths: list[Path]
    columns: list[str]
    rows: list[Cells | BadRow]
    origins: list[str]  # each row's file or worksheet, where there are several
    is_lines: bool  # plain text, with a row for each line
    warnings: list[str]


def read_sheet(config: DataConfig, monitor: Monitor, limit: int | None = None) -> Sheet:
    """`config.columns` only helps to find the header."""
    paths = locate(config, monitor, limit=limit).paths
    readers = [Reader(path, _as_its_name_says(config, path)) for path in paths]
    found = _rows(readers)
    if config.unfold:
        found = unfolded(found, config.unfold, required=True)
    rows: list[Cells | BadRow] = []
    origins = []
    is_lines = True
    for origin, row in islice(found, limit):
        if len(rows) % 500 == 0:
            monitor.progress("Reading the rows")
        if len(rows) == MAX_ROWS:
            raise StudioError(f"There are over {MAX_ROWS:,} rows.", "Split the file.", field="data")
        is_lines = is_lines and isinstance(row.value, str)
        value = row.with_columns().value
        rows.append(value if isinstance(value, BadRow | dict) else {"text": value})
        origins.append(origin)
    columns = list(dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row))
    if not columns:
        reason = next((f" {row.reason}" for row in rows if isinstance(row, BadRow)), "")
        raise StudioError(f"{paths[0].name} holds no rows.{reason}", "Choose another file.", field="data")
    warnings = [f"{reader.path.name}: {note.text}" for reader in readers for note in reader.notes]
    return Sheet(paths, columns, rows, origins if len(set(origins)) > 1 else [], is_lines, warnings)


def _as_its_name_says(config: DataConfig, path: Path) -> DataConfig:
    """Naming columns makes a table of any text. Excel's "Unicode text" is the one .txt that is."""
    if path.suffix.lower() in PROSE_SUFFIXES:
        with path.open("rb") as file:
            if not {*b"\t|"} & {*file.readline(2**16)}:
                return config.changed({"columns": {"text": "text"}})
    return config


def _rows(readers: list[Reader]) -> Iterator[tuple[str, Row]]:
    for reader in readers:
        name = reader.path.name
        suffix = reader.path.suffix.lower()
        is_grid = suffix in _DELIMITED + _WORKBOOKS
        for row in _with_blank_rows(reader, suffix in _DELIMITED) if is_grid else reader:
            origin = row.origin(name)
            if isinstance(row.value, Document):
                lines = row.value.text.removesuffix("\n").split("\n")
                yield from ((origin, row._replace(value=line)) for line in lines)
            else:
                yield origin, row


def _with_blank_rows(rows: Iterable[Row], is_text: bool) -> Iterator[Row]:
    """Readers skip them. Put back, they keep the answers in line with the original in a spreadsheet."""
    expected = None
    for row in rows:
        if expected and row.sheet == expected.sheet and row.line - expected.line <= _LONGEST_GAP:
            yield from [expected] * (row.line - expected.line)
        yield row
        expected = None
        if isinstance(row.value, dict):
            breaks = sum(str(cell).count("\n") for cell in row.value.values()) if is_text else 0
            expected = Row(row.line + breaks + 1, dict.fromkeys(row.value, ""), row.sheet)

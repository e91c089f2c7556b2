"""Spreadsheets, read as their owner sees them. Each format's reader gives `Sheet`s, and this file gives rows."""

import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO

from studio.config import DataConfig
from studio.data.columns import recognised
from studio.data.readers.grid import Cells, Covered, place
from studio.data.readers.header import with_names
from studio.data.readers.notes import Notes
from studio.data.readers.workbooks import ods, xls, xlsx
from studio.data.readers.workbooks.sheet import Merge, Sheet, Uncalculated
from studio.data.rows import Row, quoted
from studio.data.sources.splits import is_held_out
from studio.errors import StudioError
from studio.results.data import Finding, Remedy

_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_MAX_UNPACKED_BYTES = 2**30
_HIDDEN = Finding(
    "hidden_rows",
    "warning",
    "{rows} left out: hidden or filtered out in the sheet, from {first}.",
    remedies=(Remedy("Read hidden rows too", {"hidden_rows": True}),),
)
_UNCALCULATED = Finding(
    "uncalculated_formulas",
    "warning",
    "There are formulas without values in {rows}, from {first}. An example that needs one is left out. "
    "Open the file in Excel or LibreOffice and save it, which stores the values.",
)


def is_workbook(start: bytes) -> bool:
    return start.startswith((_ZIP, _OLD_OFFICE))


def read_workbook(stream: IO[bytes], name: str, config: DataConfig, notes: Notes) -> Iterator[Row]:
    """The rows of each visible sheet that has the best-known columns."""
    sheets = [(sheet, _known_columns(sheet, config)) for sheet in _sheets(stream, name)]
    best = max((known for sheet, known in sheets if not sheet.hidden), default=0)
    chosen = [sheet for sheet, known in sheets if known == best and not sheet.hidden]
    held_out = [sheet for sheet in chosen if is_held_out(sheet.name)]
    chosen = [sheet for sheet in chosen if sheet not in held_out] or chosen
    for sheet, known in sheets:
        if sheet not in chosen and known >= 0:
            why = "it is hidden" if sheet.hidden else "it lacks the columns of the examples"
            if sheet in held_out:
                why = "its name says that it is for testing. To use it, save it as a file of its own"
            notes.add(f"The sheet {quoted(sheet.name)} was not read: {why}.")
    for sheet in chosen:
        yield from _rows(sheet, sheet.name if len(chosen) > 1 else "", config, notes)


def _sheets(stream: IO[bytes], name: str) -> list[Sheet]:
    stream.seek(0)
    if stream.read(4) == _OLD_OFFICE:
        return xls.sheets(stream, name)
    archive = zipfile.ZipFile(stream)
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
        raise StudioError(f"{name} unpacks to over the limit of 1 GB.", "Save it as CSV.")
    if ods.is_ods(archive):
        return ods.sheets(archive, name)
    if "xl/workbook.bin" in archive.namelist():
        raise StudioError(f"{name} is a binary Excel workbook (.xlsb).", "Save it as .xlsx or CSV.")
    if not any(entry.startswith("xl/") for entry in archive.namelist()):
        raise StudioError(
            f"{name} is an archive or a document, not a workbook.",
            "Unpack it, or save it as .xlsx, CSV or plain text.",
        )
    return xlsx.sheets(archive)


def _known_columns(sheet: Sheet, config: DataConfig) -> int:
    """Up to 2, which is enough for an example. An empty sheet has -1."""
    found = (recognised(list(row.cells.values()), config.columns) for row in islice(sheet.rows(), 20))
    return min(max(found, default=-1), 2)


def _rows(sheet: Sheet, title: str, config: DataConfig, notes: Notes) -> Iterator[Row]:
    hidden: set[int] = set()  # They are dropped last, since the header may be one of them.
    for row in with_names(
        _unmerged(sheet, hidden), config, notes, title, hidden_columns=sheet.hidden_columns
    ):
        if row.line in hidden and not config.hidden_rows:
            hidden.remove(row.line)
            notes.count(_HIDDEN, place(row.line, title))
            continue
        if isinstance(row.value, dict) and Uncalculated in map(type, row.value.values()):
            notes.count(_UNCALCULATED, place(row.line, title))
        yield row


def _unmerged(sheet: Sheet, hidden: set[int]) -> Iterator[Cells]:
    """A merged cell gives its text to each of its rows, in its first column only.

    Copied sideways too, a heading across the table would be both a prompt and its answer.
    """
    merged: list[tuple[Merge, str]] = []
    for number, cells, is_hidden, merges in sheet.rows():
        merged = [(merge, text) for merge, text in merged if merge.bottom >= number]
        merged += [(merge, cells[merge.left]) for merge in merges if merge.left in cells]
        own = dict(cells)
        for merge, text in merged:
            cells |= dict.fromkeys(range(merge.left + 1, merge.right + 1), Covered())
            cells[merge.left] = text
        if any(cells[column] is text for column, text in own.items()):
            row = [""] * (max(cells) + 1)
            for column, text in cells.items():
                row[column] = text
            if is_hidden:
                hidden.add(number)
            yield number, row

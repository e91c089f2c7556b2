"""OpenDocument's .ods, a row at a time. It stores the text that each cell shows."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from studio.data.readers.grid import ERRORS, error_cell
from studio.data.readers.workbooks.sheet import MAX_COLUMNS, MAX_ROWS, Merge, Sheet, SheetRow, uncalculated
from studio.data.typed import Typed, boolean_cell, date_cell
from studio.errors import StudioError

_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{part}:1.0}}" for part in ("office", "style", "table", "text")
)
_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_MAX_SPACES = 2**10


def is_ods(archive: ZipFile) -> bool:
    return "mimetype" in archive.namelist() and b"opendocument.spreadsheet" in archive.read("mimetype")


def sheets(archive: ZipFile, name: str) -> list[Sheet]:
    """All sheets are in one stream, so it takes a pass to list them."""
    if b"encryption-data" in archive.read("META-INF/manifest.xml"):
        raise StudioError(f"{name} is protected by a password.", "Save it without one.")
    hidden_styles = set()
    found: list[Sheet] = []
    hidden_columns: list[range] = []
    columns = range(0)
    for element in _elements(archive):
        if element.tag == _STYLE + "style":
            if any(part.get(_TABLE + "display") == "false" for part in element):
                hidden_styles.add(element.get(_STYLE + "name"))
        elif element.tag == _TABLE + "table-column":
            columns = range(columns.stop, columns.stop + _count(element, "number-columns-repeated"))
            if _is_hidden(element):
                hidden_columns.append(columns)
        elif element.tag == _TABLE + "table":
            hidden = element.get(_TABLE + "style-name") in hidden_styles
            rows = partial(_rows, archive, len(found))
            found.append(Sheet(element.get(_TABLE + "name", ""), hidden, rows, hidden_columns))
            hidden_columns = []
            columns = range(0)
    return found


def _elements(archive: ZipFile) -> Iterator[Element]:
    """Each style, column, row and sheet, as it ends."""
    tags = {_STYLE + "style", _TABLE + "table-column", _TABLE + "table-row", _TABLE + "table"}
    with archive.open("content.xml") as part:
        for _, element in ElementTree.iterparse(part):
            if element.tag in tags:
                yield element
                element.clear()


def _rows(archive: ZipFile, sheet: int) -> Iterator[SheetRow]:
    elements = _elements(archive)
    earlier = (element for element in elements if element.tag == _TABLE + "table")
    for _ in islice(earlier, sheet):
        pass
    number = 1
    for row in elements:
        if row.tag == _TABLE + "table":
            return
        if row.tag != _TABLE + "table-row":
            continue
        repeats = _count(row, "number-rows-repeated")
        cells, merges = _cells(row, number)
        hidden = _is_hidden(row)
        if cells:
            for copy in range(number, min(number + repeats, max(number, MAX_ROWS) + 1)):
                yield SheetRow(copy, dict(cells), hidden, merges)
        number += repeats


def _cells(row: Element, number: int) -> tuple[dict[int, str], list[Merge]]:
    cells: dict[int, str] = {}
    merges = []
    column = 0
    for cell in row:
        repeats = _count(cell, "number-columns-repeated")
        if cell.tag == _TABLE + "table-cell" and (text := _cell(cell)).strip():
            cells |= dict.fromkeys(range(column, min(column + repeats, MAX_COLUMNS)), text)
            right = min(column + _count(cell, "number-columns-spanned"), MAX_COLUMNS) - 1
            bottom = number + _count(cell, "number-rows-spanned") - 1
            if right > column or bottom > number:
                merges.append(Merge(column, right, bottom))
        column += repeats
    return cells, merges


def _is_hidden(element: Element) -> bool:
    return element.get(_TABLE + "visibility", "visible") != "visible"


def _count(element: Element, attribute: str) -> int:
    return int(element.get(_TABLE + attribute, 1))


def _cell(cell: Element) -> str:
    paragraphs = cell.findall(_TEXT + "p")
    text = "\n".join(map(_text, paragraphs))
    kind = cell.get(_OFFICE + "value-type")
    formula = cell.get(_TABLE + "formula")
    if cell.get(_CALC_TYPE) == "error" or (formula and text in ERRORS):
        return error_cell(text)
    if formula and not paragraphs and not kind:
        return uncalculated(formula.partition("=")[2])
    if kind == "date" and (not text or len(re.findall(r"\d+|[A-Za-z]{3,}", text)) >= 3):
        day, _, time = cell.get(_OFFICE + "date-value", "").partition("T")
        text = f"{day} {time[:8]}".removesuffix(" 00:00:00").rstrip() if ":" in text else day
    if kind == "date":
        return date_cell(text, cell.get(_OFFICE + "date-value", ""))
    if kind == "boolean":
        return boolean_cell(cell.get(_OFFICE + "boolean-value") == "true")
    if kind in (None, "string"):
        return text or cell.get(_OFFICE + "string-value", "")
    if value := cell.get(_OFFICE + "value"):
        return Typed(text.strip() or value, float(value), "0.00%" if kind == "percentage" else "General")
    return text.strip()


def _text(element: Element) -> str:
    """A paragraph, in which runs of spaces, tabs and line breaks are elements."""
    if element.tag == _TEXT + "s":
        return " " * min(int(element.get(_TEXT + "c", 1)), _MAX_SPACES)
    own = {_TEXT + "tab": "\t", _TEXT + "line-break": "\n"}.get(element.tag, element.text or "")
    return own + "".join(_text(child) + (child.tail or "") for child in element)

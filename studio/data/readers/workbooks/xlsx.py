"""Excel's .xlsx, a row at a time. openpyxl tells of merged cells and hidden rows only by loading every cell."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import takewhile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import ZipFile

from studio.data.readers.grid import error_cell
from studio.data.readers.workbooks.formats import built_in, number_cell
from studio.data.readers.workbooks.sheet import MAX_COLUMNS, Merge, Sheet, SheetRow, uncalculated
from studio.data.typed import boolean_cell, date_cell

_MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d+):([A-Z]{1,3})(\d+)["']""")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_", re.IGNORECASE)  # for characters that XML forbids
_TRUE = ("1", "true")


def sheets(archive: ZipFile) -> list[Sheet]:
    return _Workbook(archive).sheets()


class _Workbook:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        package = _relations(archive, "")
        path = next(
            (target for kind, target in package.values() if kind == "officeDocument"), "xl/workbook.xml"
        )
        self._root = ElementTree.fromstring(archive.read(path))
        self._namespace = self._root.tag.removesuffix("workbook")  # "Strict" files have their own.
        self._parts = _relations(archive, path)
        by_kind = dict(self._parts.values())
        self._strings = []
        if "sharedStrings" in by_kind:
            self._strings = [self._text(item) for item in self._elements(by_kind["sharedStrings"], "si")]
        self._formats = _formats(archive.read(by_kind["styles"])) if "styles" in by_kind else {}
        self._from_1904 = self._is_set("workbookPr", "date1904")
        self._never_calculated = self._is_set("calcPr", "fullCalcOnLoad")
        self._merges = cache(self._find_merges)

    def sheets(self) -> list[Sheet]:
        found = []
        for sheet in self._root.iterfind("{*}sheets/{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), "")
            kind, path = self._parts.get(link, ("", ""))
            if kind == "worksheet":
                hidden = sheet.get("state", "visible") != "visible"
                rows = partial(self._rows, path)
                found.append(Sheet(sheet.get("name", ""), hidden, rows, self._hidden_columns(path)))
        return found

    def _hidden_columns(self, path: str) -> list[range]:
        """They are listed before the first row."""
        with self._archive.open(path) as part:
            elements = (element for _, element in ElementTree.iterparse(part, ["start"]))
            return [
                range(int(one.get("min", 1)) - 1, int(one.get("max", 0)))
                for one in takewhile(lambda one: one.tag != self._namespace + "sheetData", elements)
                if one.tag == self._namespace + "col" and one.get("hidden") in _TRUE
            ]

    def _is_set(self, tag: str, option: str) -> bool:
        return any(element.get(option) in _TRUE for element in self._root.iter(self._namespace + tag))

    def _elements(self, path: str, tag: str) -> Iterator[Element]:
        tag = self._namespace + tag
        with self._archive.open(path) as part:
            for _, element in ElementTree.iterparse(part):
                if element.tag == tag:
                    yield element
                    element.clear()

    def _find_merges(self, path: str) -> dict[int, set[Merge]]:
        """By top row. They are listed after the last row, and searching for them is far quicker than parsing."""
        merges = defaultdict(set)
        with self._archive.open(path) as part:
            tail = b""
            while chunk := part.read(2**20):
                for left, top, right, bottom in _MERGE.findall(tail + chunk):
                    merges[int(top)].add(Merge(_column(left.decode()), _column(right.decode()), int(bottom)))
                tail = chunk[-100:]
        return merges

    def _rows(self, path: str) -> Iterator[SheetRow]:
        merges = self._merges(path)
        number = 0
        for row in self._elements(path, "row"):
            number = int(row.get("r", number + 1))
            cells = {}
            column = -1
            for cell in row:
                name = cell.get("r")
                column = _column(name.rstrip("0123456789")) if name else column + 1
                if len(cell) and (text := self._cell(cell)).strip():
                    cells[column] = text
            if cells:
                yield SheetRow(number, cells, row.get("hidden") in _TRUE, tuple(merges.get(number, ())))

    def _cell(self, cell: Element) -> str:
        kind = cell.get("t", "n")
        value = cell.findtext(self._namespace + "v")
        formula = cell.findtext(self._namespace + "f")
        if kind == "inlineStr":
            return "".join(map(self._text, cell.findall(self._namespace + "is")))
        if formula is not None and self._lacks_value(kind, value):
            return uncalculated(formula)
        if not value:
            return ""
        match kind:
            case "s":
                return self._strings[int(value)]
            case "n":
                return number_cell(
                    float(value), self._formats.get(cell.get("s", "0"), "General"), self._from_1904
                )
            case "b":
                return boolean_cell(value in _TRUE)
            case "e":
                return error_cell(value)
            case "d":
                return date_cell(value.replace("T", " ").removesuffix("Z").removesuffix(" 00:00:00"), value)
        return _unescaped(value)

    def _lacks_value(self, kind: str, value: str | None) -> bool:
        """A formula may well give empty text. XlsxWriter stores 0 for each, and asks Excel to calculate."""
        if kind == "str":
            return value is None
        return not value or (kind == "n" and value == "0" and self._never_calculated)

    def _text(self, item: Element) -> str:
        """Plain text, or runs in several fonts. The guides to pronunciation beside them are left out."""
        tag = self._namespace + "t"
        runs = [item, *item.findall(self._namespace + "r")]
        return _unescaped("".join(run.findtext(tag, "") for run in runs))


def _relations(archive: ZipFile, path: str) -> dict[str, tuple[str, str]]:
    """The kind and the path of each part that this one refers to, by id."""
    folder, name = posixpath.split(path)
    found = {}
    for link in ElementTree.fromstring(archive.read(posixpath.join(folder, "_rels", f"{name}.rels"))):
        target = posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/")
        if target in archive.NameToInfo or link.attrib["Type"].endswith("/worksheet"):
            found[link.attrib["Id"]] = posixpath.basename(link.attrib["Type"]), target
    return found


def _formats(styles: bytes) -> dict[str, str]:
    """The number format of each style, by the style's number."""
    root = ElementTree.fromstring(styles)
    own = {one.get("numFmtId"): one.get("formatCode") for one in root.iterfind("{*}numFmts/{*}numFmt")}
    ids = [style.get("numFmtId", "0") for style in root.iterfind("{*}cellXfs/{*}xf")]
    return {str(number): own.get(key) or built_in(int(key)) for number, key in enumerate(ids)}


@cache
def _column(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    if not 0 < number <= MAX_COLUMNS:
        raise ValueError(f"a sheet has no column {letters}")
    return number - 1


def _unescaped(text: str) -> str:
    if "_x" in text:
        text = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text)
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text

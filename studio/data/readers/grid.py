"""The cells of a table, whichever kind of file they came from."""

import csv
from typing import Self

from studio.data.rows import MAX_ROW_CHARS, BadRow, quoted

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))

# A row's number in its file, and its cells.
Cells = tuple[int, list[str] | BadRow]


class BadCell(str):
    """A cell such as #N/A. It costs its row only if the example is made from it."""

    reason: str

    def __new__(cls, text: str, reason: str = "") -> Self:
        cell = super().__new__(cls, text)
        cell.reason = reason
        return cell


class Covered(str):
    """The empty place under a merged cell that starts further left."""


class Hidden(str):
    """The name of a column that the sheet hides."""


# As Excel, LibreOffice and Google Sheets show them, and write them into a CSV file.
_ERRORS_BY_LANGUAGE = (
    "#N/A #REF! #VALUE! #DIV/0! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR!",
    "#NV #BEZUG! #WERT! #ZAHL!",
    "#VALEUR! #NOM? #NOMBRE!",
    "#N/D #¡REF! #¡VALOR! #¡DIV/0! #¿NOMBRE? #¡NUM!",
    "#VALOR! #NOME? #NÚM! #RIF! #VALORE!",
    "#N/B #VERW! #WAARDE! #DEEL/0! #NAAM? #GETAL!",
    "#Н/Д #ССЫЛКА! #ЗНАЧ! #ДЕЛ/0! #ИМЯ? #ЧИСЛО!",
)
ERRORS = frozenset(" ".join(_ERRORS_BY_LANGUAGE).split())


def error_cell(text: str) -> BadCell:
    return BadCell(text, f"A cell holds the error {text:.20}.")


def place(line: int, sheet: str) -> str:
    return f"line {line:,} of {quoted(sheet)}" if sheet else f"line {line:,}"

"""What the reader of each spreadsheet format gives."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from studio.data.readers.grid import BadCell

MAX_COLUMNS = 2**14  # Excel's and LibreOffice's own limits
MAX_ROWS = 2**20


class Merge(NamedTuple):
    """A merged cell, listed with its top row. Columns count from 0, and rows from 1."""

    left: int
    right: int
    bottom: int


class SheetRow(NamedTuple):
    """`cells` has the text of those that aren't blank, by column. Blank rows are not given."""

    number: int
    cells: dict[int, str]
    hidden: bool
    merges: Sequence[Merge]


class Sheet(NamedTuple):
    name: str
    hidden: bool
    rows: Callable[[], Iterator[SheetRow]]
    hidden_columns: Sequence[range]


class Uncalculated(BadCell):
    """A formula that a script wrote, and that no spreadsheet program has worked out since."""


def uncalculated(formula: str) -> Uncalculated:
    return Uncalculated(
        f"={formula}", "A cell holds a formula without a value. Open the file in a spreadsheet, and save it."
    )

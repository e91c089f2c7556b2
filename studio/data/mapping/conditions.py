"""The conditions of `where`, which a row must meet to be kept."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from studio.config.data import CONDITION
from studio.data.mapping.cell_path import CellPath, Cells
from studio.data.messages import as_text
from studio.data.messages.marks import THUMBS_DOWN
from studio.data.rows import BadRow, Fault, quoted

OR_EMPTY = " or empty"
_YES = (
    "true yes y 1 1.0 +1 up upvote thumbs_up thumbsup good like liked desirable positive 👍 ✓ ✔ ✅ "
    "wahr ja vrai oui verdadero sí sì sim да 是 はい 예"
)
_NO = "false no n 0 0.0 -1 down undesirable negative ✗ ✘ ❌ falsch nein nee faux non falso não нет 否 いいえ 아니오"
_VERDICTS = dict.fromkeys(_YES.split(), "true") | dict.fromkeys([*_NO.split(), *THUMBS_DOWN], "false")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NOTHING = ("", "-", "n/a", "na", "nan", "none", "null")
_UNIT = re.compile(r" ?(%|(/|of|out of) ?\d{1,3}|stars?|points?)$")


def verdict(value: Any) -> str | None:
    """The word "true" or "false", for the many ways to write a thumb up or down."""
    return _VERDICTS.get("_".join(_folded(value)[:20].replace("\ufe0f", "").split()))


def score(value: Any) -> float | None:
    """The number in a cell such as 4, "4/5", "80%" or "★★★★☆"."""
    text = _folded(value)[:40]
    return float(stars) if (stars := text.count("★") + text.count("⭐")) else _number(_UNIT.sub("", text))


def is_empty(value: Any) -> bool:
    return _folded(value) in _NOTHING


def _folded(value: Any) -> str:
    return as_text(value).strip().casefold()


def _number(text: str) -> float | None:
    # A comma before three digits separates thousands. Any other is a decimal comma.
    thousands = len(text.rpartition(",")[2].partition(".")[0]) == 3 and not text.startswith("0,")
    try:
        number = float(text.replace(",", "" if thousands else "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class Condition:
    written: str
    subject: str
    sign: str
    values: tuple[str, ...]
    allows_empty: bool

    @classmethod
    def parse(cls, written: str) -> "Condition":
        match = CONDITION.fullmatch(written.strip())
        assert match, "DataConfig has checked it."
        subject, sign, value = (piece.strip() for piece in match.groups())
        allows_empty = value.endswith(OR_EMPTY)
        value = value.removesuffix(OR_EMPTY)
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        values = [value[1:-1]] if is_quoted else value.split("|")
        return cls(written, subject, sign, tuple(map(_folded, values)), allows_empty)

    def path(self, names: Sequence[str]) -> CellPath:
        """In a row that lacks the column, this path reads as empty."""
        return CellPath.find(self.subject, names) or CellPath(self.subject)

    def is_met(self, value: Any) -> bool:
        if self.allows_empty and is_empty(value):
            return True
        cells = value if isinstance(value, list) and value else [value]
        matches = any(self._matches(_folded(cell), wanted) for cell in cells for wanted in self.values)
        return matches != (self.sign == "!=")

    def require(self, path: CellPath, row: Cells) -> None:
        value = path.read(row)
        if not self.is_met(value):
            shown = quoted(as_text(value), 30) if _folded(value) else "empty"
            raise BadRow(f"Only rows where {self.written} are kept, and here it is {shown}.", Fault.FILTERED)

    def _matches(self, cell: str, wanted: str) -> bool:
        order = _ORDERS.get(self.sign)
        if not order and wanted in ("true", "false"):
            return verdict(cell) == wanted
        compare = order or operator.eq
        if (bound := _number(wanted)) is None:
            return bool(cell or not order) and compare(cell, wanted)
        number = score(cell) if order else _number(cell)
        return number is not None and compare(number, bound)

"""Which of a test's rows are listed, and in what order. No Qt."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from studio.results.scores import MarkedRow, percent
from studio.scoring.structured import TOOL

_LONG_OPENING = 24  # characters


@dataclass(frozen=True)
class Focus:
    """The rows behind a figure, such as a cell of the confusion matrix."""

    title: str
    includes: Callable[[MarkedRow], bool]


def of_cell(expected: str, answer: str) -> Focus:
    title = f"{expected}, answered {'rightly' if answer == expected else answer}"
    return Focus(title, lambda row: row.expected == expected and row.answer == answer)


def of_label(label: str) -> Focus:
    return Focus(f"{label}, expected or answered", lambda row: label in (row.expected, row.answer))


def of_field(name: str) -> Focus:
    return Focus(f"Wrong in {field_title(name)}", lambda row: row.fields.get(name) is False)


def field_title(name: str) -> str:
    return "choice of tool" if name == TOOL else name


def fault_of(row: MarkedRow) -> str:
    """With the wrong tool every argument is wrong too, which says nothing more."""
    if row.valid and row.fields.get(TOOL) is False:
        return "Wrong choice of tool"
    wrong = [name for name, is_right in row.fields.items() if not is_right]
    return row.note or (f"Wrong in {', '.join(wrong)}" if wrong else "")


def less_sure_than(confidence: float) -> Focus:
    return Focus("Left to a person", lambda row: (row.confidence or 0) < confidence)


INVALID = Focus("Not valid", lambda row: row.valid is False)


def shared_opening(rows: Sequence[MarkedRow]) -> int:
    """The length of the words that all prompts start with, such as a template's, if they would crowd a list."""
    opening = os.path.commonprefix([row.prompt for row in rows])  # noqa: RUF071 (they are no paths)
    length = max(opening.rfind(" "), opening.rfind("\n")) + 1
    return length if length > _LONG_OPENING and len(rows) > 1 else 0


def strength(row: MarkedRow) -> float | None:
    """The one figure that a row is listed with."""
    return row.confidence if row.confidence is not None else row.overlap


def strength_text(row: MarkedRow) -> str:
    value = strength(row)
    return "" if value is None else f"{percent(value)} {'overlap' if row.confidence is None else 'sure'}"


# A mistake that the model is sure of is the likeliest to be a wrong label, so it comes first.
ORDERS: dict[str, Callable[[MarkedRow], Any]] = {
    "mistakes": lambda row: (row.right is not False, -(row.confidence or 0), row.overlap or 0),
    "weakest": lambda row: strength(row) or 0,
    "file": lambda row: row.line or 0,
}


@dataclass(frozen=True)
class RowFilter:
    right: bool | None = None  # None takes both
    focus: Focus | None = None
    search: str = ""
    order: str = "mistakes"

    def places(self, rows: Sequence[MarkedRow]) -> list[int]:
        words = self.search.casefold().split()

        def passes(row: MarkedRow) -> bool:
            if self.right is not None and row.right is not self.right:
                return False
            if self.focus and not self.focus.includes(row):
                return False
            text = f"{row.prompt} {row.expected} {row.answer}".casefold() if words else ""
            return all(word in text for word in words)

        order = ORDERS[self.order]
        return sorted((n for n, row in enumerate(rows) if passes(row)), key=lambda n: order(rows[n]))

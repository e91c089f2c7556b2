"""What every reader yields, why a row can be unusable, and the limits on input."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

MAX_ROW_CHARS = 8 * 2**20
MAX_DEPTH = 64
MAX_MESSAGES = 1000
MAX_DOCUMENT_BYTES = 256 * 2**20  # of formats that cannot be read a row at a time
EXCERPT_CHARS = 2000


class Fault(IntEnum):
    """Why a row is left out. The numbers are stored in the cache."""

    NONE = 0
    UNREADABLE = 1
    ENCODING = 2
    MALFORMED = 3
    EMPTY_ANSWER = 4
    IDENTICAL_PAIR = 5
    UNKNOWN_ROLE = 6
    TEMPLATE = 7
    UNFINISHED_THOUGHT = 8
    FILTERED = 9  # by a `where` condition
    LEFT_OUT = 10  # by the user
    MEDIA = 11  # a message holds a picture, a sound or a file
    NO_WINNER = 12  # among answers that are ranked


class BadRow(Exception):
    """A row that cannot be used. `subject` is the text at fault, where there is one."""

    def __init__(self, reason: str, fault: Fault = Fault.MALFORMED, subject: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.fault = fault
        self.subject = subject[:EXCERPT_CHARS]


class Row(NamedTuple):
    """`value` is a dict of columns, a `Document` or a `BadRow`. `sheet` is set in workbooks with several."""

    line: int
    value: Any
    sheet: str = ""

    def with_columns(self) -> "Row":
        """A bare list is one of messages, and a bare string a text."""
        if isinstance(self.value, list):
            return self._replace(value={"messages": self.value})
        return self._replace(value={"text": self.value}) if isinstance(self.value, str) else self

    def origin(self, file: str) -> str:
        return f"{file}, sheet {self.sheet}" if self.sheet else file


def too_long(start: str) -> BadRow:
    return BadRow(f"The row is over the limit of {MAX_ROW_CHARS // 2**20} MB.", Fault.UNREADABLE, start)


def quoted(text: object, most: int = 60) -> str:
    """A user's word, short enough for a message."""
    text = str(text)
    return f"'{text}'" if len(text) <= most else f"'{text[:most]}…'"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shown(count: int, most: int) -> int:
    """How many of a list to name. A single one takes no more room than saying that it is left out."""
    return count if count <= most + 1 else most


def listed(phrases: Iterable[str], most: int = 3) -> str:
    every = list(phrases)
    named = shown(len(every), most)
    return ", ".join(every[:named]) + (f" and {len(every) - named:,} more" if every[named:] else "")

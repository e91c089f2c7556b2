"""Joins lines again. The document's own words tell a hyphen that breaks a word from one that belongs to it."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_BROKEN = re.compile(r"([^\W\d_]{1,40})[-‐]$")
_REST = re.compile(r"[^\W\d_]+")
_OFTEN = 0.02  # of the lines
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


class Joiner:
    def __init__(self, lines: Sequence[str]) -> None:
        """`lines` are all of the document's, in order."""
        self._words: set[str] = set()
        breaks = []
        for before, line in pairwise(["", *lines]):
            words = _WORD.findall(line.casefold())
            if halves := _halves(before, line):
                breaks.append("".join(halves))
            self._words.update(words[bool(halves) : -1 if _BROKEN.search(line) else None])
        # Unless it is asked to, Word breaks a line only at a hyphen that is there anyway.
        self._hyphenates = not self._words.isdisjoint(breaks) or len(breaks) > max(3, _OFTEN * len(lines))

    def join(self, lines: Iterable[str]) -> str:
        pieces = [self._ended(line, following) for line, following in pairwise([*lines, ""])]
        return "".join(pieces).replace("\xad", "").strip()

    def _ended(self, line: str, following: str) -> str:
        if (halves := _halves(line, following)) and following[0].islower() and self._is_one_word(*halves):
            return line[:-1]
        is_attached = line.endswith(("-", "‐", "\xad", "–", "—")) and not line[-2:-1].isspace()
        return line if is_attached or _UNSPACED.match(line[-1:]) else f"{line} "

    def _is_one_word(self, start: str, rest: str) -> bool:
        if start + rest in self._words:
            return True
        is_compound = f"{start}-{rest}" in self._words or (
            min(len(start), len(rest)) > 3 and self._words >= {start, rest}
        )
        return self._hyphenates and not is_compound


def _halves(line: str, following: str) -> tuple[str, str] | None:
    start = _BROKEN.search(line)
    rest = _REST.match(following)
    return (start[1].casefold(), rest[0].casefold()) if start and rest else None

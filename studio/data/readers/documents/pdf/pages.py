"""What pdfplumber finds on a page: lines of words in the order that they were written, and ruled tables."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from pdfplumber.page import Page as PlumbedPage
from pdfplumber.utils import extract_words

from studio.data.readers.documents.blocks import BULLET, NUMBERING, SUPERSCRIPTS

# Lengths are in ems, unless they say otherwise.
_WORD_GAP = 0.15
_CELL_GAP = 0.95
_WIDEST_SPACE = 3
_DOT_POINTS = (2, 7)
_RULE_POINTS = 3  # A rectangle that is no thicker is a line.
_MOST_RULES = 3000  # More are a drawing, in which the search for tables takes minutes.
_BOLD = re.compile(r"bold|black|heavy|demi|-medi\b|cmbx|sfbx", re.IGNORECASE)
_MARKER = re.compile(rf"{BULLET.pattern}|{NUMBERING.pattern}|o|\d+(\.\d+)+\.?")
UNMAPPED = re.compile(r"\(cid:\d+\)")  # how pdfminer writes a glyph whose font names no character


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @staticmethod
    def around(boxes: Sequence["Box"]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return Box(min(lefts), min(tops), max(rights), max(bottoms))

    def holds(self, other: "Box") -> bool:
        """The middle of it."""
        across = self.left <= (other.left + other.right) / 2 < self.right
        return across and self.top <= (other.top + other.bottom) / 2 < self.bottom

    def is_level_with(self, other: "Box") -> bool:
        shared = min(self.bottom, other.bottom) - max(self.top, other.top)
        return shared > min(self.bottom - self.top, other.bottom - other.top) / 2

    def shares_width(self, other: "Box") -> bool:
        return self.left < other.right and other.left < self.right


class Style(NamedTuple):
    size: float
    is_bold: bool


@dataclass(frozen=True)
class Word:
    text: str
    box: Box
    style: Style


@dataclass(frozen=True, eq=False)
class Line:
    """Words side by side, with no wide gap between them."""

    words: Sequence[Word]

    @cached_property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @cached_property
    def box(self) -> Box:
        return Box.around([word.box for word in self.words])

    @cached_property
    def style(self) -> Style:
        """It is bold only if all of it is."""
        sizes = (word.style.size for word in self.words for _ in word.text)
        size = Counter(sizes).most_common(1)[0][0]
        return Style(size, all(word.style.is_bold for word in self.words))


@dataclass(frozen=True)
class Page:
    number: int
    height: float
    lines: list[Line]
    grids: list[list[Box]]  # the cells of each ruled table
    has_pictures: bool
    is_sideways: bool  # Most of its letters are not level, and so are left out.


def read_page(page: PlumbedPage) -> Page:
    dots = [
        Box(one["x0"], one["top"], one["x1"], one["bottom"])
        for one in filter(_is_dot, page.curves[:_MOST_RULES])
    ]
    lines = [line for words in _rows(_words(page)) for line in _split(_bulleted(words, dots))]
    ruled = page.filter(_is_rule)
    tables = ruled.find_tables() if lines and len(ruled.edges) <= _MOST_RULES else []
    grids = [[Box(*cell) for cell in table.cells] for table in tables]
    is_sideways = 2 * sum(map(_is_level, page.chars)) < len(page.chars)
    return Page(page.page_number, page.height, lines, grids, bool(page.images), is_sideways)


def _is_level(char: dict[str, Any]) -> bool:
    """Slanted text is a watermark or a stamp."""
    return abs(char["matrix"][1]) < 0.1 * char["matrix"][0]


def _is_dot(curve: dict[str, Any]) -> bool:
    least, most = _DOT_POINTS
    return least <= curve["width"] <= most and abs(curve["width"] - curve["height"]) < 0.5


def _is_rule(thing: dict[str, Any]) -> bool:
    """The shading behind a cell or a line of text is none."""
    if thing["object_type"] not in ("line", "rect", "curve"):
        return False
    return thing["stroke"] or min(thing["width"], thing["height"]) <= _RULE_POINTS


def _words(page: PlumbedPage) -> Iterator[Word]:
    # Some programs make bold by printing a letter twice.
    level = filter(_is_level, page.chars)
    chars = {(char["text"], round(char["x0"]), round(char["top"])): char for char in level}
    found = extract_words(
        list(chars.values()),
        use_text_flow=True,
        x_tolerance_ratio=_WORD_GAP,
        y_tolerance=4,
        return_chars=True,
    )
    for word in found:
        styles = Counter((char["size"], char["fontname"]) for char in word["chars"])
        size, font = styles.most_common(1)[0][0]
        text = word["text"] if len(styles) == 1 else _with_superscripts(word)
        box = Box(word["x0"], word["top"], word["x1"], word["bottom"])
        yield Word(text, box, Style(round(2 * size) / 2, bool(_BOLD.search(str(font)))))


def _with_superscripts(word: dict[str, Any]) -> str:
    """Otherwise 500 with a footnote would be 5001."""
    largest = max(word["chars"], key=lambda char: char["size"])
    line = largest["bottom"] - 0.25 * largest["size"]
    chars = [(char["text"], char["bottom"] < line) for char in word["chars"]]
    if not any(is_raised for _, is_raised in chars):
        return word["text"]
    return "".join(text.translate(SUPERSCRIPTS) if is_raised else text for text, is_raised in chars)


def _rows(words: Iterator[Word]) -> list[list[Word]]:
    """Programs write one column after the other, so only words that follow each other can share a line."""
    rows: list[list[Word]] = []
    for word in words:
        last = rows[-1][-1] if rows else None
        if last and word.box.is_level_with(last.box) and word.box.left > last.box.left:
            rows[-1].append(word)
        else:
            rows.append([word])
    return rows


def _bulleted(words: list[Word], dots: Sequence[Box]) -> list[Word]:
    """A browser draws its bullets, and TeX's may be glyphs without a name."""
    first = words[0]
    if len(words) > 1 and UNMAPPED.fullmatch(first.text):
        return [replace(first, text="•"), *words[1:]]
    before = first.box._replace(left=first.box.left - 2 * first.style.size, right=first.box.left)
    dot = next(filter(before.holds, dots), None)
    return [Word("•", before._replace(left=dot.left, right=dot.right), first.style), *words] if dot else words


def _split(words: list[Word]) -> Iterator[Line]:
    """At the gaps between cells. A justified line has wide gaps too: all alike, or wider after a sentence."""
    gaps = [(after.box.left - word.box.right) / (word.style.size or 1) for word, after in pairwise(words)]
    is_even = len(gaps) > 1 and max(gaps) < 1.05 * min(gaps) and any(one.text.islower() for one in words)
    is_hyphenated = words[-1].text[-2:-1].isalpha() and words[-1].text.endswith("-")
    start = 0
    for end, (word, gap) in enumerate(zip(words, gaps, strict=False), 1):
        is_marker = end == 1 and (
            _MARKER.fullmatch(word.text) or (word.style.is_bold and word.text.isdigit())
        )
        may_be_wide = is_marker or is_hyphenated or (len(word.text) > 2 and word.text.endswith((".", ",")))
        if gap > (_WIDEST_SPACE if may_be_wide else _CELL_GAP) and not is_even:
            yield Line(words[start:end])
            start = end
    yield Line(words[start:])

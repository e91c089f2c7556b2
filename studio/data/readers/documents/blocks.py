"""What every document is read into, and the limits on one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from studio.errors import StudioError
from studio.files import format_bytes

MAX_FILE_BYTES = 256 * 2**20
MAX_MARKUP_BYTES = 32 * 2**20  # of a page, a text, or the XML that a Word file unpacks to
MAX_NESTING = 200
MAX_PAGES = 2000
MAX_CELLS = 200_000  # of one table, with its merged cells counted in full

BULLET = re.compile(r"[-*•·◦▪▫■□●○‣⁃–—➢►✓\ue000-\uf8ff]")  # Word's are in a private range of its symbol font.
NUMBERING = re.compile(r"\(?(\d{1,3}|[a-z])[.)]")
SENTENCE_END = re.compile(r"""[.!?:;。！？：]["'”’)\]⁰¹²³⁴-⁹]*$""")
SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
HEADING_CHARS = 120
_PAGE_REFERENCE = re.compile(r"[\s.·…_]{1,400}\d{1,4}$")
_PAGE_COLUMN = re.compile(r"page|\d$|^$", re.IGNORECASE)  # The first entry may pass for a header.
_LEADER = re.compile(r"(\. ?){4} ?\d{1,4}$")
_SECTION_NUMBER = re.compile(r"^[\d.\s]+")


@dataclass(frozen=True)
class Block:
    kind: Literal["heading", "paragraph", "code", "table"]
    text: str = ""
    level: int = 0  # of a heading; lower is further out
    page: int | None = None
    header: tuple[str, ...] = ()  # of a table, if it has one
    rows: tuple[tuple[str, ...], ...] = ()


def table(rows: Iterable[Sequence[str]], *, is_headed: bool) -> Block:
    """`is_headed` says that the first row is set apart. Many tables leave that to be told from their cells."""
    filled = [row for row in rows if any(row)]
    width = max(map(len, filled), default=0)
    used = sorted({column for row in filled for column, cell in enumerate(row) if cell})
    padded = ([*row, *[""] * (width - len(row))] for row in filled)
    grid = tuple(tuple(row[column] for column in used) for row in padded)
    if len(grid) > 1 and (is_headed or _looks_headed(grid)):
        return Block("table", header=grid[0], rows=grid[1:])
    return Block("table", rows=grid)


def _looks_headed(grid: Sequence[Sequence[str]]) -> bool:
    """Two columns are as often names with their values."""
    has_digits = [any(map(str.isdigit, "".join(row))) for row in grid]
    return not has_digits[0] and (len(grid[0]) > 2 or all(has_digits[1:]))


def could_be_heading(text: str) -> bool:
    """For a line that is only set in bold or capitals, as a warning or "Phone: 555 0100" may be too."""
    is_statement = text.endswith((".", "!", ",", ";")) or ": " in text
    return len(text) <= HEADING_CHARS and not is_statement and any(map(str.isalpha, text))


def without_contents(blocks: Sequence[Block]) -> list[Block]:
    """A table of contents is known by its entries: each is a heading, and a page number."""
    headings = {_title(block.text) for block in blocks if block.kind == "heading"}

    def is_entry(text: str) -> bool:
        reference = _PAGE_REFERENCE.search(text[-400:])
        return bool(reference) and _title(text.removesuffix(reference[0] if reference else "")) in headings

    def entries_in(block: Block) -> int:
        # "Holiday | 25" under "Days" is a fact, though Holiday is a heading too.
        if block.kind == "heading" or (block.header and not _PAGE_COLUMN.search(block.header[-1])):
            return 0
        lines = [" ".join(row).strip() for row in block.rows] if block.kind == "table" else [block.text]
        count = sum(map(is_entry, lines))
        return count if 2 * count > len(lines) else 0

    entries = list(map(entries_in, blocks))
    if sum(entries) < 2:
        return list(blocks)
    marks = list(map(bool, entries))
    # Beside such entries, dots that lead to a number make one too. Elsewhere they may lead to a price.
    pages = {block.page for block, is_marked in zip(blocks, marks, strict=True) if is_marked and block.page}
    for number, block in enumerate(blocks):
        lines = [block.text, *map(" ".join, block.rows)]
        marks[number] |= block.page in pages and any(map(_LEADER.search, lines))
    kept = []
    for block, is_marked, is_next_marked in zip(blocks, marks, [*marks[1:], False], strict=False):
        is_their_title = block.kind == "heading" and is_next_marked
        if not (is_marked or is_their_title):
            kept.append(block)
    return kept


def _title(text: str) -> str:
    return _SECTION_NUMBER.sub("", text).casefold()


def as_markdown(blocks: Sequence[Block]) -> Iterator[str]:
    """Each block, with the blank line after it."""
    levels = sorted({block.level for block in blocks if block.kind == "heading"})
    for block in blocks:
        if block.kind == "heading":
            yield f"{'#' * min(levels.index(block.level) + 1, 6)} {block.text}\n\n"
        elif block.kind == "table":
            header = [block.header, ["---"] * len(block.header)] if block.header else []
            cells = ([cell.replace("|", r"\|") for cell in row] for row in (*header, *block.rows))
            yield "".join(f"| {' | '.join(row)} |\n" for row in cells) + "\n"
        else:
            yield f"```\n{block.text}\n```\n\n" if block.kind == "code" else f"{block.text}\n\n"


def require_size(name: str, size: int, limit: int, verb: str = "is") -> None:
    if size > limit:
        raise StudioError(
            f"{name} {verb} {format_bytes(size)}, over the limit of {format_bytes(limit)}.",
            "Split it into smaller files.",
        )


def too_deep(name: str) -> StudioError:
    return StudioError(f"{name} is nested over the limit of {MAX_NESTING} levels.", "Save it as plain text.")

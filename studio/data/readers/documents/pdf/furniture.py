"""Running heads and page numbers: what is at the edge of several pages, and the same but for the page's number."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from studio.data.readers.documents.pdf.pages import Line, Page

_MARGIN = 0.2  # of the page's height
_MOST_ROWS = 3  # at each edge
_SAME_PLACE = 3  # points
_NUMBER = re.compile(r"\d{1,4}")
_PAGE_NUMBER = re.compile(r"(page )?[-–— ]*(\d{1,4}|[ivx]{1,5})[-–— ]*((of|/) ?\d{1,4})?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Row:
    page: int
    lines: list[Line]
    distance: float  # from its edge of the page; negative at the foot

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)

    def wordings(self) -> list[object]:
        """Its text, as it is and with each number as if that were the page's."""
        return [self.text, *_numberings(self.text, self.page)]

    def numberings(self) -> list[object]:
        """The same for each of its parts, since a chapter's name may change beside the page's number."""
        return [key for line in self.lines for key in _numberings(line.text, self.page)]


def _numberings(text: str, page: int) -> Iterator[tuple[str, int, str]]:
    for number in _NUMBER.finditer(text):
        yield text[: number.start()], int(number[0]) - page, text[number.end() :]


def without_furniture(pages: Sequence[Page], body_size: float) -> list[Page]:
    edges = [edge for page in pages for edge in _edges(page)]
    alike: dict[object, list[_Row]] = defaultdict(list)
    for row in (row for edge in edges for row in edge):
        for key in {*row.wordings(), *row.numberings()}:
            alike[key].append(row)

    def pages_with(key: object, row: _Row) -> set[int]:
        return {other.page for other in alike[key] if abs(other.distance - row.distance) <= _SAME_PLACE}

    def is_repeated(row: _Row) -> bool:
        """Distant pages may start alike by chance, and so may a table's figure rise by one from page to page."""
        near = {row.page + step for step in (-2, -1, 1, 2)}  # Left and right pages may differ.
        return any(near & pages_with(key, row) for key in row.wordings()) or any(
            len(pages_with(key, row)) > max(2, len(pages) / 2) for key in row.numberings()
        )

    furniture: set[Line] = set()
    for edge in edges:
        for row in edge:
            # "Chapter 2" at the top of page 2 is a heading.
            is_large = max(line.style.size for line in row.lines) > 1.25 * body_size
            is_number = row is edge[0] and _PAGE_NUMBER.fullmatch(row.text) and len(row.lines) == 1
            if is_large or not (is_number or is_repeated(row)):
                break
            furniture.update(row.lines)
    return [replace(page, lines=[line for line in page.lines if line not in furniture]) for page in pages]


def _edges(page: Page) -> tuple[list[_Row], list[_Row]]:
    """The rows at the head of the page and those at its foot, outermost first."""
    rows: list[list[Line]] = []
    for line in sorted(page.lines, key=lambda line: line.box.top):
        if rows and line.box.is_level_with(rows[-1][0].box):
            rows[-1].append(line)
        else:
            rows.append([line])
    margin = _MARGIN * page.height
    head = [_Row(page.number, row, row[0].box.top) for row in rows[:_MOST_ROWS]]
    foot = [_Row(page.number, row, row[0].box.top - page.height) for row in rows[::-1][:_MOST_ROWS]]
    return [row for row in head if row.distance < margin], [row for row in foot if -row.distance < margin]

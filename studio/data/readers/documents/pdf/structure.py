"""Pages to one document: what a page or a column cut in two is joined, and headings are told by their type."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from studio.data.readers.documents import blocks
from studio.data.readers.documents.blocks import BULLET, HEADING_CHARS, SENTENCE_END, Block
from studio.data.readers.documents.pdf.furniture import without_furniture
from studio.data.readers.documents.pdf.hyphens import Joiner
from studio.data.readers.documents.pdf.layout import ITEM, Cell, Paragraph, Table, box_of, lay_out
from studio.data.readers.documents.pdf.pages import UNMAPPED, Line, Page, Style

_LARGER = 1.1  # than the body's type, for a heading that is not bold
_PITCHES = (1.25, 2.5)  # in ems, from single spacing to double

Part = Paragraph | Table


def blocks_of(pages: Sequence[Page]) -> list[Block]:
    styles: Counter[Style] = Counter()
    for line in (line for page in pages for line in page.lines):
        styles[line.style] += len(line.text)
    body = styles.most_common(1)[0][0]
    pages = without_furniture(pages, body.size)
    lines = [line for page in pages for line in page.lines]
    pitch = _pitch(lines)
    joiner = Joiner([line.text for line in lines])
    parts = _rejoined(_without_lone_rows(_continued(part for page in pages for part in lay_out(page, pitch))))
    ranks = sorted(styles, reverse=True)

    def text_of(cell: Cell) -> str:
        return " ".join(UNMAPPED.sub("", joiner.join(line.text for line in cell)).split())

    def block(part: Paragraph) -> Block:
        text = text_of(part.lines)
        style = part.lines[0].style
        if _is_heading(text, part.lines, body):
            return Block("heading", text, ranks.index(style) if style in styles else 0, part.page)
        is_bulleted = ITEM.match(text) and (BULLET.match(text) or text.startswith("o "))
        return Block("paragraph", f"- {text[2:]}" if is_bulleted else text, page=part.page)

    found = (_by_page(part, text_of) if isinstance(part, Table) else [block(part)] for part in parts)
    return [one for some in found for one in some if one.text or one.rows]


def _by_page(table: Table, text_of: Callable[[Cell], str]) -> list[Block]:
    """Each page's rows are cited apart, under the one header."""
    is_headed = _is_bold(table.rows[0]) and not _is_bold(table.rows[-1])
    whole = blocks.table([list(map(text_of, row)) for row in table.rows], is_headed=is_headed)
    starts = [0, *(row - bool(whole.header) for row in table.turns), len(whole.rows)]
    pages = [table.page, *table.turns.values()]
    return [
        replace(whole, page=page, rows=whole.rows[start:end])
        for page, (start, end) in zip(pages, pairwise(starts), strict=True)
    ]


def _pitch(lines: Sequence[Line]) -> float:
    """The commonest step to the next line of the same sentence."""
    steps = Counter(
        round((line.box.bottom - above.box.bottom) / (line.style.size or 1), 1)
        for above, line in pairwise(lines)
        if line.text[0].islower() and line.box.shares_width(above.box)
    )
    least, most = _PITCHES
    return max(least, next((step for step, _ in steps.most_common() if 0 < step <= most), least))


def _is_heading(text: str, lines: Sequence[Line], body: Style) -> bool:
    style = lines[0].style
    if any(line.style != style for line in lines) or BULLET.match(text):
        return False
    if style.size >= _LARGER * body.size:
        return len(text) <= HEADING_CHARS and not text.endswith(".") and any(map(str.isalpha, text))
    return style.is_bold and not body.is_bold and style.size >= body.size and blocks.could_be_heading(text)


def _is_bold(row: list[Cell]) -> bool:
    return all(line.style.is_bold for cell in row for line in cell)


def _continued(parts: Iterable[Part]) -> list[Part]:
    """A table goes on at the top of the next page or column, often under its header again."""
    kept: list[Part] = []
    for part in parts:
        last = kept[-1] if kept else None
        if isinstance(part, Table) and isinstance(last, Table) and _goes_on(last, part):
            is_repeated = _texts(part.rows[0]) == _texts(last.rows[0])
            if part.page > _last_page(last):
                last.turns[len(last.rows)] = part.page
            last.rows += part.rows[is_repeated:]
        else:
            kept.append(part)
    return kept


def _last_page(table: Table) -> int:
    return max([table.page, *table.turns.values()])


def _goes_on(table: Table, following: Table) -> bool:
    end, start = (
        box_of([line for cell in row for line in cell]) for row in (table.rows[-1], following.rows[0])
    )
    is_elsewhere = start.top < end.top or not start.shares_width(end) or following.page > _last_page(table)
    has_own_header = _is_bold(following.rows[0]) and _texts(following.rows[0]) != _texts(table.rows[0])
    return is_elsewhere and len(table.rows[0]) == len(following.rows[0]) and not has_own_header


def _texts(row: list[Cell]) -> list[str]:
    return [" ".join(line.text for line in cell) for cell in row]


def _without_lone_rows(parts: Iterable[Part]) -> Iterator[Part]:
    """One row is a line with a wide gap in it, as after the number of a heading."""
    for part in parts:
        if isinstance(part, Table) and len(part.rows) == 1:
            yield Paragraph(part.page, [line for cell in part.rows[0] for line in cell])
        else:
            yield part


def _rejoined(parts: Iterable[Part]) -> list[Part]:
    """A sentence that is broken off goes on in the next paragraph of its type, past any footnotes."""
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Paragraph) and (start := _start_of(part, kept)):
            start.lines += part.lines
            start.is_open = part.is_open
        else:
            kept.append(part)
    return kept


def _start_of(paragraph: Paragraph, earlier: Sequence[Part]) -> Paragraph | None:
    first = paragraph.lines[0]
    for part in reversed(earlier[-8:]):
        if isinstance(part, Table):
            return None
        last = part.lines[-1]
        if last.style.size < first.style.size:
            continue
        is_cut = part.is_open and (first.box.top < last.box.top or paragraph.page > part.page)
        goes_on = (is_cut or first.text[0].islower()) and not ITEM.match(first.text)
        return part if goes_on and last.style == first.style and not SENTENCE_END.search(last.text) else None
    return None

"""A page's lines as paragraphs and tables, by where they lie."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from studio.data.readers.documents.blocks import BULLET, NUMBERING, SENTENCE_END
from studio.data.readers.documents.pdf.pages import Box, Line, Page, Word

_CELL_LINES = 8  # Longer texts side by side are the columns of the page.
_RULED_CELL_LINES = 25
_ROW_GAP = 2.5  # ems
ITEM = re.compile(rf"({BULLET.pattern}|{NUMBERING.pattern}|o) ")

Cell = list[Line]


@dataclass
class Paragraph:
    page: int
    lines: list[Line]
    is_open: bool = False  # whether its last line is full, so that it may go on in the next column


@dataclass
class Table:
    page: int
    rows: list[list[Cell]]
    turns: dict[int, int] = field(default_factory=dict)  # the later pages, by the row that each starts with


def lay_out(page: Page, pitch: float) -> Iterator[Paragraph | Table]:
    """`pitch` is the usual step from one line to the next, in ems."""
    tables = [(Box.around(grid), table) for grid in page.grids if (table := _ruled(page, grid))]

    def table_of(line: Line) -> int | None:
        return next((number for number, (box, _) in enumerate(tables) if box.holds(line.box)), None)

    done = set()
    for number, lines in groupby(page.lines, table_of):
        if number is None:
            yield from _unruled(page.number, _stacks(list(lines), pitch))
        elif number not in done:
            done.add(number)
            yield tables[number][1]


def _ruled(page: Page, grid: list[Box]) -> Table | None:
    """None for a frame around some text. A merged cell counts in each of its rows, in its first column."""
    whole = Box.around(grid)
    lines = [line for line in page.lines if whole.holds(line.box)]
    texts = {cell: _inside(cell, lines) for cell in grid}
    filled = [cell for cell in grid if texts[cell]]
    lefts = sorted({cell.left for cell in filled})
    is_whole = sum(len(line.words) for one in texts.values() for line in one) == sum(
        len(line.words) for line in lines
    )
    if len(lefts) < 2 or not is_whole or max(map(len, texts.values())) > _RULED_CELL_LINES:
        return None
    rows = []
    for top in sorted({cell.top for cell in filled}):
        cells = {cell.left: texts[cell] for cell in filled if cell.top <= top < cell.bottom}
        rows.append([cells.get(left, []) for left in lefts])
    return Table(page.number, rows)


def _inside(cell: Box, lines: Sequence[Line]) -> Cell:
    near = (line for line in lines if cell.top <= line.box.bottom and line.box.top <= cell.bottom)
    parts: Iterator[list[Word]] = ([word for word in line.words if cell.holds(word.box)] for line in near)
    return [Line(words) for words in parts if words]


def _stacks(lines: list[Line], pitch: float) -> list[Cell]:
    """Lines of one style, each close under the last."""
    stacks: list[Cell] = []
    for line in lines:
        if stacks and _is_under(stacks[-1][-1], line, pitch):
            stacks[-1].append(line)
        else:
            stacks.append([line])
    return stacks


def _is_under(above: Line, line: Line, pitch: float) -> bool:
    step = (line.box.bottom - above.box.bottom) / (line.style.size or 1)
    # Bold words within a sentence may fill a line.
    is_alike = above.style == line.style or (above.style.size == line.style.size and line.text[0].islower())
    return is_alike and 0 < step <= 1.15 * pitch and line.box.shares_width(above.box)


def _unruled(page: int, stacks: list[Cell]) -> Iterator[Paragraph | Table]:
    """Short stacks side by side are a row, and rows whose cells line up are a table."""
    rows: list[list[Cell]] = []
    for stack in stacks:
        if rows and _is_beside(rows[-1], stack):
            rows[-1].append(stack)
        else:
            rows.append([stack])
    table = None
    for row in rows:
        if table and (aligned := _aligned(row, table.rows)):
            table.rows.append(aligned)
            continue
        if table:
            yield table
        table = Table(page, [row]) if len(row) > 1 else None
        if not table:
            yield from _paragraphs(page, row[0])
    if table:
        yield table


def box_of(cell: Cell) -> Box:
    return Box.around([line.box for line in cell])


def _is_beside(row: list[Cell], stack: Cell) -> bool:
    if max(len(row[-1]), len(stack)) > _CELL_LINES:
        return False
    box = box_of(stack)
    whole = box_of([line for cell in row for line in cell])
    return box.left > whole.right and box.is_level_with(whole)


def _aligned(row: list[Cell], above: list[list[Cell]]) -> list[Cell] | None:
    """The row with an empty cell for each column that it skips, if it fits under the others."""
    gap = row[0][0].box.top - box_of([line for cell in above[-1] for line in cell]).bottom
    if len(row) < 2 or not -_ROW_GAP < gap / (row[0][0].style.size or 1) < _ROW_GAP:
        return None
    columns = [box_of(first + last) for first, last in zip(above[0], above[-1], strict=True)]
    # A header may be set to the left of figures that are set to the right.
    if len(row) == len(columns) and all(
        box_of(cell).left < following.left for cell, following in zip(row, columns[1:], strict=False)
    ):
        return row
    aligned: list[Cell] = [[] for _ in columns]
    for cell in row:
        under = [number for number, column in enumerate(columns) if column.shares_width(box_of(cell))]
        if not under:
            return None
        aligned[under[0]] += cell
    return aligned


def _paragraphs(page: int, stack: Cell) -> Iterator[Paragraph]:
    """Where paragraphs have no space between them, one ends on a line that had room for the next word."""
    left, _, right, _ = box_of(stack)
    paragraph = Paragraph(page, stack[:1])
    for line in stack[1:]:
        last = paragraph.lines[-1]
        word = line.words[0].box
        had_room = last.box.right + (word.right - word.left) + line.style.size < right
        has_ended = bool(SENTENCE_END.search(last.text))
        is_in_list = bool(ITEM.match(paragraph.lines[0].text))
        is_item = ITEM.match(line.text) and (has_ended or had_room or is_in_list)
        is_indented = (
            has_ended and not is_in_list and line.box.left > max(left, last.box.left) + line.style.size / 2
        )
        if is_item or is_indented or (had_room and not line.text[0].islower()):
            yield paragraph
            paragraph = Paragraph(page, [])
        paragraph.lines.append(line)
    paragraph.is_open = len(stack) > 1 and stack[-1].box.right > right - 2 * stack[-1].style.size
    yield paragraph

"""Finds a table's header among titles and data, and names the cells of the rows under it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from studio.config import DataConfig
from studio.data.columns import plain, recognised
from studio.data.readers.grid import Cells, Covered, Hidden, place
from studio.data.readers.notes import Notes
from studio.data.rows import BadRow, Row, quoted
from studio.results.data import Finding, Remedy

SAMPLE_ROWS = 50
_HEADER_ROWS = 20  # The header is among the first of this many.
_NAME_CHARS = 60
_OUTSIDE = Finding(
    "outside_table",
    "info",
    "Cells to the right of the header were not read, in {rows} from {first}. To use a column, give it a name.",
)

Table = list[tuple[int, list[str]]]


class Header(NamedTuple):
    """`rival` is another row that could be the header."""

    line: int
    titles: list[str]
    rival: int | None = None


def find_header(table: Table, chosen: Mapping[str, str]) -> Header:
    """Where two rows could be the header, the user's choice of columns settles it."""
    index, rival = _first_names(table, chosen)
    candidates = [index]
    if _touches_next(table, index):
        upper = table[index][1]
        lower = table[index + 1][1]
        if _is_grouping(upper, lower, chosen):
            candidates = [index + 1, index]
        elif rival is None and lower != upper and _all_known(lower):
            rival = index + 1
    if rival is not None and rival not in candidates:
        candidates.append(rival)
    scores = {one: _chosen_names(table[one][1], chosen) for one in candidates}
    index = max(scores, key=lambda one: scores[one])
    header = Header(table[index][0], _titles(table, index))
    if rival is None or rival == index or scores[rival] < scores[index]:
        return header
    return header._replace(rival=table[rival][0])


def _first_names(table: Table, chosen: Mapping[str, str]) -> tuple[int, int | None]:
    """The first row that names known columns or, failing that, is as wide as most rows; and its rival."""
    known = [recognised(cells, chosen) for _, cells in table[:_HEADER_ROWS]]
    named = next((index for index, count in enumerate(known) if count >= 2), None)
    if named is None:
        filled = [_filled(cells) for _, cells in table]
        usual = Counter(filled).most_common(1)[0][0]
        wide = next(index for index, count in enumerate(filled) if count >= max(min(usual, 2), usual - 1))
        return next((n for n, count in enumerate(known[:wide]) if count and filled[n] > 1), wide), None
    top = _top_of_table(table, named)
    if top == named:
        return named, None
    # A single full row above known names is likelier a title. Several are a table that has begun.
    return (named, top) if top == named - 1 and _could_be_names(table[named][1]) else (top, named)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _touches_next(table: Table, index: int) -> bool:
    """Whether another row follows, with no empty one between."""
    line, cells = table[index]
    return index + 1 < len(table) and table[index + 1][0] <= line + 1 + "".join(cells).count("\n")


def _top_of_table(table: Table, index: int) -> int:
    """The first of the rows, as full as this one, that lead down to it. "Author:" starts no such row."""
    width = _filled(table[index][1][1:])  # pandas gives its first column no name.
    while index and _touches_next(table, index - 1):
        first, *others = table[index - 1][1]
        if _filled(others) < width or first.rstrip().endswith(":"):
            break
        index -= 1
    return index


def _is_grouping(upper: list[str], lower: list[str], chosen: Mapping[str, str]) -> bool:
    """Whether `upper` only heads groups of the columns that `lower` names."""
    pairs = zip_longest(upper, lower, fillvalue="")
    gaps = {n: above for n, (above, below) in enumerate(pairs) if below.strip() and not above.strip()}
    if any(isinstance(above, Covered) for above in gaps.values()):
        return not any(map(_is_sentence, lower))
    # CSV keeps no record of merging: a gap among the titles is all that is left of it.
    known = recognised(lower, chosen)
    if not gaps or known < 2 or not _could_be_names(lower):
        return False
    return bool(_filled(upper[min(gaps) :])) or known > recognised(upper, chosen)


def _could_be_names(cells: list[str]) -> bool:
    return not any(_is_sentence(cell) or cell.strip().isdigit() for cell in cells)


def _all_known(cells: list[str]) -> bool:
    return len(cells) >= 2 and recognised([cell for cell in cells if len(cell) > 1], {}) == len(cells)


def _chosen_names(cells: list[str], chosen: Mapping[str, str]) -> int:
    names = {plain(cell) for cell in cells if len(cell) <= _NAME_CHARS}
    return sum(plain(choice) in names for choice in chosen.values() if choice and not choice.isdigit())


def _titles(table: Table, index: int) -> list[str]:
    """In a header of two rows, a column may be named in the upper one alone."""
    titles = table[index][1]
    above = table[index - 1][1] if index and _touches_next(table, index - 1) else []
    if _filled(above) < 2:
        return titles
    return [title if title.strip() else upper for title, upper in zip_longest(titles, above, fillvalue="")]


def _is_sentence(cell: str) -> bool:
    text = cell.strip()
    return (
        len(text) > _NAME_CHARS or text.endswith(("。", "？")) or (text.count(" ") > 1 and text[-1] in ".?!")
    )


def _looks_like_data(header: Header, table: Table) -> bool:
    """Names are short, and don't come again in their own column as labels do."""
    below = [cells for line, cells in table if line > header.line and cells != header.titles]
    repeated = (
        title for cells in below for title, cell in zip(header.titles, cells, strict=False) if title == cell
    )
    return any(map(_is_sentence, header.titles)) or any(title.strip() for title in repeated)


def _note_header(header: Header, table: Table, config: DataConfig, notes: Notes, sheet: str) -> None:
    where = place(header.line, sheet)
    if header.rival:
        fate = "is left out" if header.rival < header.line else "is read as an example"
        text = (
            f"The header was taken from {where}, but could be line {header.rival}, which {fate}. "
            "If so, choose the columns by the names on that line."
        )
        notes.add(Finding("doubtful_header", "warning", text))
    elif recognised(header.titles, config.columns) < 2 and _looks_like_data(header, table):
        text = f"The header was taken from {where}, which looks like an example: {quoted(', '.join(header.titles))}."
        remedy = Remedy("The table has no header", {"header": False, "columns": {}})
        notes.add(Finding("doubtful_header", "warning", text, remedies=(remedy,)))
    elif any(line < header.line for line, _ in table):
        notes.add(f"The header is on {where}; nothing above it is used.")


def _unique(titles: list[str]) -> list[str]:
    """A name for each column up to the last that has a title."""
    last = max((number for number, title in enumerate(titles, 1) if title.strip()), default=len(titles))
    names: dict[str, None] = {}
    for number, title in enumerate(titles[:last], 1):
        name = title.strip() or str(number)
        names[f"{name} ({number})" if name in names else name] = None
    return list(names)


def with_names(
    rows: Iterator[Cells],
    config: DataConfig,
    notes: Notes,
    sheet: str = "",
    *,
    delimited: bool = False,
    hidden_columns: Sequence[range] = (),
) -> Iterator[Row]:
    """The rows under the header, as dicts. In `delimited` text, a cell too many has shifted the others."""
    sample = list(islice(rows, SAMPLE_ROWS))
    table = [(line, cells) for line, cells in sample if isinstance(cells, list)]
    if config.header and table:
        header = find_header(table, config.columns)
        _note_header(header, table, config, notes, sheet)
    else:
        header = Header(0, [""] * max((len(cells) for _, cells in table), default=0))
    top, titles, _ = header
    names = [
        Hidden(name) if any(at in one for one in hidden_columns) else name
        for at, name in enumerate(_unique(titles))
    ]
    width = len(names)
    for line, cells in chain(sample, rows):
        if isinstance(cells, BadRow):
            yield Row(line, cells, sheet)
            continue
        if line <= top:
            continue
        if cells == titles:
            yield Row(line, BadRow("The row repeats the header.", subject=", ".join(cells)), sheet)
            continue
        if len(cells) < width:
            cells = cells + [""] * (width - len(cells))
        elif len(cells) > width and "".join(cells[width:]).strip():
            if delimited and len(cells) != len(titles):
                reason = f"The row has more cells than the header's {width}. Text with a separator in it needs quotes."
                yield Row(line, BadRow(reason, subject=", ".join(cells)), sheet)
                continue
            notes.count(_OUTSIDE, place(line, sheet))
            if not _filled(cells[:width]):
                continue
        yield Row(line, dict(zip(names, cells, strict=False)), sheet)

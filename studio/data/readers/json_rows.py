"""JSON Lines, JSON arrays, and arrays under a key. Each row keeps its line, and a broken one spoils no other."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any

from studio.data.columns import plain
from studio.data.readers.text import lines
from studio.data.rows import (
    MAX_DEPTH,
    MAX_DOCUMENT_BYTES,
    MAX_ROW_CHARS,
    BadRow,
    Fault,
    Row,
    quoted,
    too_long,
)
from studio.data.sources.splits import is_held_out
from studio.errors import StudioError

_MAX_SYNTAX_ERRORS = 1000  # in one array, where the parser counts lines from the top for each
# Between rows: commas, comment lines, and the code fences of JSON that was copied from a chat.
GAP = re.compile(r"(?:[\s,\ufeff\x1a]|//[^\n]*|```\w*)*+")
_KEY = re.compile(r'[\s,]*"((?:[^"\\]|\\.)*)"\s*:\s*')
_LIST_OF_ROWS = re.compile(r"\[\s*[\[{]")
_PYTHON = re.compile(r"\s*\[?\s*\{\s*'")
# NumPy wraps values in calls, which are dropped, and leaves only a gap between the items of a list.
_NUMPY = re.compile(
    r"""(?:array|np\.\w+)(?=\()|,\s*+dtype=[^)]*+"""
    r"""|(?P<value>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\w.]++|[\]})])(?P<gap>\s++(?=['"\[{\w-]))?"""
)
_READS_NUMPY = ContextVar("reads_numpy", default=True)

# How many of these keys are the names of an example's parts.
Recognise = Callable[[list[str]], int]
# Whether an object's lists need the rest of it to make examples. Each key comes with its list's first item, or {}.
IsRow = Callable[[dict[str, dict[str, Any]]], bool]


class Number(float):
    """Remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


# pandas writes NaN for an empty cell. Not strict: people type real tabs inside strings.
_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, strict=False)


def parse(text: str) -> Any:
    """One JSON value, or a `BadRow` that says what is wrong with it."""
    try:
        return _within_limits(_DECODER.decode(text), text)
    except (ValueError, RecursionError) as error:
        return _unreadable(error, text)


def parse_cell(text: str) -> Any:
    """As `parse`, but it also takes the Python spelling in which pandas writes a list into a table's cell."""
    value = parse(text)
    if isinstance(value, BadRow):
        # NumPy's spelling comes first, since Python would join its ['a' 'b'] into one string.
        for spelling in (_NUMPY.sub(_without_numpy, text), text) if _READS_NUMPY.get() else (text,):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(json.dumps(ast.literal_eval(spelling.strip())))
    return value


@contextmanager
def cells_as_in_version1() -> Iterator[None]:
    """That version did not know NumPy's spelling, at whatever depth of a row it stood."""
    token = _READS_NUMPY.set(False)
    try:
        yield
    finally:
        _READS_NUMPY.reset(token)


def _without_numpy(token: re.Match[str]) -> str:
    return (token["value"] or "") + ("," if token["gap"] else "")


def _parse_line(line: str) -> Any:
    """A script that writes str(row) gives Python's spelling."""
    value = parse(line)
    return parse_cell(line) if isinstance(value, BadRow) and _PYTHON.match(line) else value


def read_json(
    text: IO[str], head: str, name: str, recognise: Recognise, is_row: IsRow, *, version1: bool = False
) -> Iterator[Row]:
    parse_line = parse if version1 else _parse_line
    if _is_lines(head) or (not version1 and _is_python_lines(head)):
        for number, line in enumerate(lines(text), 1):
            if len(line) > MAX_ROW_CHARS:
                yield Row(number, too_long(line))
            elif value := _whole_value(line):
                yield Row(number, value)
            elif (start := _skip(line, 0)) < len(line):
                yield Row(number, parse_line(line[start:].rstrip().removesuffix(",")))
        return
    document = text.read(MAX_DOCUMENT_BYTES + 1)
    if len(document) > MAX_DOCUMENT_BYTES:
        raise StudioError(
            f"{name} is one JSON document of over {MAX_DOCUMENT_BYTES // 2**20} MB.",
            "Save it as JSON Lines, one example a line, which can be of any size.",
        )
    start = _skip(document, 0)
    if document.startswith("[", start):
        yield from _values(document, start + 1, name, closer="]")
    elif not version1 and (table := _pandas_table(document, start, recognise)):
        number = document.count("\n", 0, start) + 1
        yield from (Row(number, _within_limits(row, json.dumps(row, ensure_ascii=False))) for row in table)
    elif (inside := _wrapped_list(document, start, name, recognise, is_row)) is not None:
        yield from _values(document, inside + 1, name, closer="]", wrapped=True)
    else:
        for row in _values(document, start, name):
            yield from _by_columns(row) or [row]


def _whole_value(line: str) -> Any:
    """The short way for a line that is one value and nothing else, as nearly all are. Otherwise None."""
    try:
        value, end = _DECODER.raw_decode(line)
    except (ValueError, RecursionError):
        return None
    return _within_limits(value, line[:end]) if line[end:] == "\n" else None


def _is_lines(head: str) -> bool:
    """Whether the first line is a whole value with more to follow, or most of the next ones are."""
    first, *rest = [line.strip() for line in head.split("\n", 50) if _skip(line, 0) < len(line)] or [""]
    if not rest or not isinstance(parse(first.removesuffix(",")), BadRow):
        return bool(rest)
    return 2 * sum(isinstance(parse(line), dict) for line in rest) > len(rest)


def _is_python_lines(head: str) -> bool:
    first = head[_skip(head, 0) :].partition("\n")[0].rstrip(", ")
    return first.startswith("{'") and first.endswith("}")


def _skip(document: str, at: int) -> int:
    gap = GAP.match(document, at)
    return gap.end() if gap else at


def _pandas_table(document: str, at: int, recognise: Recognise) -> list[dict[str, Any]]:
    """The rows of {"columns": [...], "data": [[...]]}, or of an object that has each row under its id."""
    key = _KEY.match(document, at + 1)
    if not key or not (key[1] == "columns" or document.startswith("{", key.end())):
        return []
    try:
        table = _DECODER.decode(document[at:])
    except (ValueError, RecursionError):
        return []
    match table:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    rows = list(table.values())
    if len(rows) < 2 or recognise(list(table)) or not all(isinstance(row, dict) for row in rows):
        return []
    is_by_columns = all(map(str.isdigit, rows[0]))
    is_keyed = rows[0].keys() == rows[1].keys() and not is_by_columns and not any(map(is_held_out, table))
    return rows if is_keyed else []


def _wrapped_list(document: str, at: int, name: str, recognise: Recognise, is_row: IsRow) -> int | None:
    """Where the rows start in an object such as {"version": 2, "data": [...]}. None: it is itself a row."""
    found: dict[str, int] = {}
    firsts: dict[str, dict[str, Any]] = {}
    at += 1
    while key := _KEY.match(document, at):
        start = key.end()
        try:
            value, at = _DECODER.raw_decode(document, start)
        except (ValueError, RecursionError):
            value = None
            at = len(document)
        is_list = _LIST_OF_ROWS.match(document, start)
        first = value[0] if is_list and value and isinstance(value[0], dict) else {}
        firsts[key[1]] = first
        if (
            is_list
            and key[1].lower() not in ("tools", "functions", "history")
            and not _is_turn(first, recognise)
        ):
            found[key[1]] = start
    if _skip(document, _skip(document, at) + 1) < len(document):
        return None  # More objects follow.
    if recognise(list(firsts)) >= 2 or is_row(firsts):
        return None
    usual = [key for key in found if key.lower() in ("data", "rows", "examples", "items", "records")]
    if len(found) > 1 and len(usual) != 1:
        raise StudioError(
            f"{name} holds several lists: {', '.join(map(quoted, list(found)[:8]))}.",
            "Save the one to train on in a file of its own, or name it in data.unfold.",
        )
    return found[(usual or list(found))[0]] if found else None


def _is_turn(item: dict[str, Any], recognise: Recognise) -> bool:
    return any(plain(key) in ("role", "from", "speaker") for key in item) and recognise(list(item)) < 2


def _values(document: str, at: int, name: str, closer: str = "", wrapped: bool = False) -> Iterator[Row]:
    line = 1
    counted = 0
    errors = 0
    closed = not closer
    while (at := _skip(document, at)) < len(document):
        if document[at] == closer:
            if wrapped:
                return
            at = _skip(document, at + 1)
            closed = not document.startswith("[", at)  # Arrays can be written one after another.
            at += not closed
            continue
        line += document.count("\n", counted, at)
        counted = at
        try:
            value, end = _DECODER.raw_decode(document, at)
            value = _within_limits(value, document[at:end])
        except (ValueError, RecursionError) as error:
            errors += 1
            end = _next_row(document, at)
            value = _unreadable(error, document[at:end])
            if errors > _MAX_SYNTAX_ERRORS:
                raise StudioError(
                    f"{name} is not valid JSON, in over {errors - 1:,} places.", "Export it again."
                ) from None
            if end == len(document):
                value.reason += " Nothing after it could be read."
                closed = True
        yield Row(line, value)
        at = end
    if not closed:
        line += document.count("\n", counted)
        yield Row(
            line, BadRow("The list is never closed: the file may have been cut short.", Fault.UNREADABLE)
        )


def _next_row(document: str, broken: int) -> int:
    """The next object that is indented like the broken one or, on a single line, starts with the same key."""
    indent = document[document.rfind("\n", 0, broken) + 1 : broken]
    if not indent.strip():
        found = document.find(f"\n{indent}{{", broken)
    else:
        key = _KEY.match(document, broken + 1)
        found = document.find(document[broken : key.end()], broken + 1) if key else -1
    return found if found >= 0 else len(document)


def _by_columns(row: Row) -> list[Row]:
    """The rows of {"prompt": {"0": ...}, ...} or {"prompt": [...], ...}, as pandas and datasets write tables."""
    columns = list(row.value.values()) if isinstance(row.value, dict) else []
    if columns and all(isinstance(c, dict) and c and all(map(str.isdigit, c)) for c in columns):
        return [Row(row.line, {name: c.get(key) for name, c in row.value.items()}) for key in columns[0]]
    even = all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns)
    if even and not any(isinstance(column[0], dict) for column in columns):
        return [
            Row(row.line, dict(zip(row.value, cells, strict=True))) for cells in zip(*columns, strict=True)
        ]
    return []


def _within_limits(value: Any, source: str) -> Any:
    if len(source) > MAX_ROW_CHARS:
        return too_long(source)
    if len(source) > 2 * MAX_DEPTH and source.count("[") + source.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inside = (
                one.values() if isinstance(one, dict) else one
                for one in level
                if isinstance(one, dict | list)
            )
            level = [child for children in inside for child in children]
        if any(isinstance(one, dict | list) for one in level):
            return _unreadable(RecursionError(), source)
    return value


def _unreadable(error: Exception, source: str) -> BadRow:
    if isinstance(error, RecursionError):
        reason = f"The row is nested deeper than the limit of {MAX_DEPTH} levels."
    elif _PYTHON.match(source):
        reason = "Not valid JSON: these are Python's single quotes. Write the file with json.dumps."
    elif isinstance(error, json.JSONDecodeError):
        reason = f"Not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    else:
        reason = "The row holds a number too long to read."
    return BadRow(reason, Fault.UNREADABLE, source)

"""The first rows of the data, from which the meaning of all of them is judged."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice, product
from typing import Any

from studio.data import columns
from studio.data.mapping.cell_path import CellPath, Cells
from studio.data.mapping.formats import structure
from studio.data.mapping.templates import find_template
from studio.data.messages import as_text, turns_in
from studio.data.messages.providers import is_spoken
from studio.data.readers.grid import Hidden
from studio.data.rows import BadRow

_SHOWN_COLUMNS = 200
_DETECTED_COLUMNS = 1000
_OFFERED_CONDITIONS = 40
_FEW_VALUES = 8
_MAX_PATHS = 100
_MAX_DEPTH = 4
_EXPLORED_ROWS = 20
_SEVERAL_ANSWERS = ("answers", "responses", "completions", "outputs")
_ONE_ANSWER = ("answer", "response", "completion", "output")
_WORD = re.compile(r"[\w .+-]{1,30}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Sample:
    """`names` can all be read. `columns` leaves out the items that were unfolded, whose keys are columns too.

    It also leaves out those that are `passed_over`, so that they are used only if the user names them.
    """

    def __init__(self, rows: list[Cells], unfold: str = "", passed_over: Collection[str] = ()) -> None:
        self._passed_over = passed_over
        self.rows = rows
        self.unfold = unfold
        self.names = tuple(dict.fromkeys(name for row in rows for name in row))
        self._values: dict[CellPath, list[Any]] = {}

    def for_row(self, row: Cells) -> "Sample":
        """The same evidence, about the columns of one row."""
        sample = Sample([row], self.unfold, self._passed_over)
        if row.keys() <= set(self.names):
            sample.rows = self.rows
            sample._values = self._values
        return sample

    @cached_property
    def columns(self) -> list[str]:
        left_out = {*self.opened, *self._passed_over}
        return [name for name in self.names if name not in left_out][:_DETECTED_COLUMNS]

    @cached_property
    def opened(self) -> dict[str, set[str]]:
        """The unfolded items that are objects, and their keys."""
        path = CellPath.find(self.unfold, self.names) if self.unfold else None
        names = [columns.find(str(step), self.names) for step in (path.column, *path.steps)] if path else []
        found: dict[str, set[str]] = {}
        for name, row in product(filter(None, names), self.rows):
            if isinstance(row.get(name), dict):
                found.setdefault(name, set()).update(row[name])
        return found

    @cached_property
    def hidden(self) -> set[str]:
        """The columns that a spreadsheet hides."""
        return {name for row in self.rows for name in row if isinstance(name, Hidden)}

    @cached_property
    def nameable(self) -> list[str]:
        """The columns, but for those whose cells are not what their usual name says."""
        return [name for name in self.columns if not self._belies_its_name(name)]

    def _belies_its_name(self, name: str) -> bool:
        if columns.guess("messages", [name]) and columns.plain(name) != "messages":
            values = self.values(name)  # such as a dialogue to summarise, or a count of turns
            return bool(values) and not any(as_text(one).lstrip().startswith(("[", "{")) for one in values)
        if columns.plain(name) == "a":  # beside B, the first of some choices
            return columns.find("b", self.columns) is not None
        if columns.plain(name) in _SEVERAL_ANSWERS and isinstance(first := self.first(name), list) and first:
            return isinstance(first[0], dict) and bool(columns.first_named(_ONE_ANSWER, first[0]))
        return False

    @property
    def shown(self) -> list[str]:
        return self.columns[:_SHOWN_COLUMNS]

    def has(self, choice: str) -> bool:
        """Whether the columns and paths of a part are all there."""
        found = find_template(choice, self.names)
        return not isinstance(found, str) and all(self.values(path) for path in found.paths if path.steps)

    def conditions(self) -> list[str]:
        """Some that `where` could have: each value of the columns that have few."""
        found = []
        for name in self.shown:
            cells = self.values(CellPath(name))
            values = {as_text(cell).strip() for cell in cells}
            is_few = 1 < len(values) <= min(_FEW_VALUES, len(cells) - 1)
            if is_few and all(map(_WORD.fullmatch, [name, *values])):
                sign = ">=" if len(values) > 2 and all(map(_NUMBER.fullmatch, values)) else "="
                found += [f"{name} {sign} {value}" for value in sorted(values)]
        return found[:_OFFERED_CONDITIONS]

    def values(self, path: CellPath | str) -> list[Any]:
        """The cells that are not blank."""
        path = self.path(path) if isinstance(path, str) else path
        if path not in self._values:
            self._values[path] = [one for one in self.cells(path) if not _is_blank(one)]
        return self._values[path]

    def cells(self, path: CellPath) -> Iterator[Any]:
        """One for each row."""
        for row in self.rows:
            try:
                yield path.read(row)
            except BadRow:
                yield None

    def first(self, path: CellPath | str) -> Any:
        return next(map(structure, self.values(path)), None)

    def path(self, written: str) -> CellPath:
        return CellPath.find(written, self.names) or CellPath(written)

    def named(self, usual: str, without: Iterable[str] = ()) -> str | None:
        """The column with the earliest of these plain names."""
        taken = set(without)
        return columns.first_named(usual.split(), [name for name in self.columns if name not in taken])

    @cached_property
    def paths(self) -> list[CellPath]:
        """The ways into cells that end at a single value, or at a conversation."""
        return [path for path, is_list in self._inner if not is_list and path.steps]

    @cached_property
    def lists(self) -> list[str]:
        """What could be unfolded."""
        paths = (path for path, is_list in self._inner if is_list)
        keys = (CellPath(p.column, tuple(step for step in p.steps if isinstance(step, str))) for p in paths)
        return list(dict.fromkeys(map(str, keys)))

    @cached_property
    def lists_of_objects(self) -> list[str]:
        """Those whose items bring columns of their own."""
        return [written for written in self.lists if isinstance(_innermost(self.first(written)), dict)]

    @cached_property
    def objects(self) -> list[str]:
        """The columns that hold an object."""
        return [name for name in self.shown if isinstance(self.first(name), dict)]

    @cached_property
    def _inner(self) -> list[tuple[CellPath, bool]]:
        found = (
            one
            for row in self.rows[:_EXPLORED_ROWS]
            for name in self.shown
            for one in islice(_explored(CellPath(name), row.get(name)), _MAX_PATHS)
            if one[0].steps or one[1]
        )
        return list(dict.fromkeys(found))[:_MAX_PATHS]


def _is_blank(value: Any) -> bool:
    return not value if isinstance(value, list | dict) else not as_text(value).strip()


def _innermost(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = next(filter(None, value), None)
    return value


def _explored(path: CellPath, value: Any) -> Iterator[tuple[CellPath, bool]]:
    value = structure(value)
    if not isinstance(value, list | dict) or (isinstance(value, list) and is_chat(value)):
        yield path, False
    elif len(path.steps) >= _MAX_DEPTH:
        return
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _explored(path.then(key), inner)
    elif value:
        yield path, True
        yield from _explored(path.then(0), value[0])


def is_chat(value: Any) -> bool:
    with suppress(BadRow):
        turns = structure(value)
        return isinstance(turns, list) and bool(turns_in(turns) or any(map(is_spoken, turns[:1])))
    return False

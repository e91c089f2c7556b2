"""Version 1 knew whole columns only, by their usual names or as the user chose them."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from studio.config import DataConfig
from studio.data import columns
from studio.data.examples import Example
from studio.data.mapping.cell_path import CellPath, Cells
from studio.data.mapping.layouts import Layout, by_names, templates, whole_choice
from studio.data.mapping.sample import Sample
from studio.data.mapping.shapes import SHAPES
from studio.data.mapping.templates import Field, Template, find_template
from studio.data.messages import read_messages
from studio.data.readers.json_rows import cells_as_in_version1

_MAX_COLUMNS = 200
_SHAPES = [replace(shape, accepts=()) for shape in SHAPES]


class Version1Mapper:
    def __init__(self, config: DataConfig, sample: Sample) -> None:
        self.chosen = {part: choice for part, choice in config.columns.items() if choice}
        roles = {columns.plain(name): role for name, role in config.roles.items()}
        self._read = functools.partial(read_messages, roles=roles)
        self._names = sample.names[:_MAX_COLUMNS]
        self._layout = functools.lru_cache(256)(self._detect)

    def layout(self, row: Cells) -> Layout | str:
        return self._layout(tuple(row), True)

    def whole(self) -> Layout | str:
        return self._layout(self._names, False)

    def example(self, row: Cells, layout: Layout) -> Example:
        with cells_as_in_version1():
            return layout.shape.build(layout.read(row), self._read)

    def _detect(self, names: tuple[str, ...], lenient: bool) -> Layout | str:
        def find(part: str, choice: str) -> Template | str:
            found = find_template(choice, names, _column)
            return Template((choice,)) if part == "system" and found == choice and " " in choice else found

        parts = templates(self.chosen, find, lenient=lenient)
        if isinstance(parts, str):
            return parts
        shape = whole_choice(parts, _SHAPES)
        return Layout(shape, parts) if shape else by_names(parts, names, _SHAPES)


def _column(written: str, names: Sequence[str]) -> Field | None:
    name = columns.find(written, names)
    return None if name is None else Field((CellPath(name),))

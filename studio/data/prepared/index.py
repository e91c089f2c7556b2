"""Some numbers about every row, in a file for each field, so that only the field in use takes memory."""

import struct
from collections.abc import Iterable, Mapping
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from studio.data.cache import Stored

FIELDS = np.dtype(
    [
        ("end", "<i8"),  # of the row's record in rows.jsonl
        ("cells_end", "<i8"),  # of its cells in cells.jsonl
        ("key", "<u8"),  # a digest of those cells
        ("line", "<u4"),
        ("file", "<u4"),
        ("fault", "u1"),
        ("digest", "<u8"),  # of the whole example
        ("prompt", "<u8"),  # a digest of what it asks
        ("answer", "<u4"),
        ("form", "<u4"),
        ("traits", "u1"),
    ]
)
OF_EXAMPLE = ("fault", "digest", "prompt", "answer", "form", "traits")
_ENTRY = struct.Struct("<qqQIIB8s8sIIB")
_CHUNK_ROWS = 2**13
# Some rows, and the values that they have for some fields.
Change = tuple[list[int], Mapping[str, Any]]


def write_index(folder: Path, entries: Iterable[tuple[Any, ...]]) -> None:
    """Each entry has the `FIELDS`, with `digest` and `prompt` as bytes."""
    packed = starmap(_ENTRY.pack, entries)
    while chunk := b"".join(islice(packed, _CHUNK_ROWS)):
        table = np.frombuffer(chunk, FIELDS)
        for field in FIELDS.names or ():
            with (folder / f"{field}.bin").open("ab") as file:
                file.write(table[field].tobytes())


class Index:
    """`index[field]` reads that field of every row. The `added` rows follow the stored ones."""

    def __init__(self, folder: Path, added: int = 0, changes: Iterable[Change] = ()) -> None:
        self._folder = folder
        self._added = added
        self._changes = list(changes)

    def __getitem__(self, field: str) -> np.ndarray:
        column = np.fromfile(self._folder / f"{field}.bin", FIELDS[field])
        column.resize(len(column) + self._added, refcheck=False)
        for rows, values in self._changes:
            if field in values:
                column[rows] = values[field]
        return column

    def stored(self, field: str) -> Stored:
        """The field without any change, for looking up some of the rows."""
        return Stored(self._folder / f"{field}.bin", FIELDS[field])

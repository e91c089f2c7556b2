"""The rows of a user's data, read once into the cache and then reached by number."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from studio import files, paths
from studio.config import DataConfig
from studio.data.cache import Stored, cached
from studio.data.edits import ADDED, STATES, Edit, Edits, read_edits
from studio.data.examples import Document, Example, from_record
from studio.data.prepared.index import OF_EXAMPLE, Change, Index
from studio.data.prepared.scan import Source, as_finding
from studio.data.prepared.spliced import Spliced
from studio.data.prepared.store import excerpt, write_about, write_rows
from studio.data.prepared.tokenized import Tokenized
from studio.data.readers.grid import BadCell
from studio.data.rows import BadRow, Fault, Row, counted, quoted
from studio.data.sources.locate import locate
from studio.data.sources.remote import RemoteFile
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.data import Finding

ADDED_FILE = "the added examples"
_WAS_CHARS = 100
_CHUNK_ROWS = 2**16


class Dataset:
    """Every row, usable or not. It holds two bytes a row in memory, and leaves the rest on the disk."""

    def __init__(self, folder: Path, source: Source) -> None:
        self.folder = folder
        self.source = source
        self.paths = source.paths
        self.download_bytes = source.download_bytes
        self.about = files.read_json(folder / "about.json")
        self.findings = [*source.notes, *map(as_finding, self.about["findings"])]
        self.edits: Edits = {}
        self.applied: dict[int, Edit] = {}  # by row
        self.unmatched: list[Edit] = []
        self.shape: str = self.about["shape"]
        self.kind: str = self.about["kind"]  # "conversations", "pairs" or "text"
        self.fingerprint: str = self.about["fingerprint"]
        self.index = Index(folder)
        self.faults = self.index["fault"]
        self.usable: np.ndarray = self.faults == 0
        self._records = Stored(folder / "rows.jsonl", np.uint8)
        self._cells = Stored(folder / "cells.jsonl", np.uint8)
        self._stored = {name: self.index.stored(name) for name in ("end", "cells_end", "key", "line", "file")}
        self._own_rows = len(self.faults)

    @classmethod
    def open(
        cls,
        config: DataConfig,
        monitor: Monitor,
        *,
        validation: bool = False,
        limit: int | None = None,
        version1: bool = False,
    ) -> "Dataset":
        """Reads the training data or the validation file; with `limit`, only that many rows.

        The training data comes with the user's edits.
        """
        edits = read_edits(paths.expand(config.edits)) if config.edits and not validation else {}
        try:
            found = locate(config, monitor, validation=validation, limit=limit, version1=version1)
            source = Source(found.paths, config, version1, found.labels, found.download_bytes, found.notes)
            identity = (
                [_identity(path) for path in found.paths],
                list(found.labels.values()),
                config.columns,
                config.unfold,
                config.where,
                config.relabel,
                config.hidden_rows,
                config.roles,
                config.header,
                config.encoding,
                version1,
            )
            folder = cached((identity, limit), lambda new: source.scan(new, limit, monitor), monitor)
        except StudioError as error:
            error.field = "data.validation_path" if validation else error.field or "data.path"
            raise
        dataset = cls(folder, source)
        return EditedDataset(dataset, edits, monitor) if edits else dataset

    def __len__(self) -> int:
        return len(self.faults)

    def record(self, row: int) -> dict[str, Any]:
        """A usable row's example, or a bad row's `reason` and text."""
        return self._parsed(self._records, "end", row)

    def cells(self, row: int) -> dict[str, Any]:
        """The row's columns, as edited. A row that could not be read has none."""
        return self.own_cells(row)

    def own_cells(self, row: int) -> dict[str, Any]:
        """The row's columns as the file has them."""
        return self._in_order(self._parsed(self._cells, "cells_end", row))

    def _parsed(self, lines: Stored, ends: str, row: int) -> Any:
        start = self._number(ends, row - 1) if row else 0
        return json.loads(lines.read(start, self._number(ends, row)).tobytes())

    def _number(self, field: str, row: int) -> int:
        return int(self._stored[field].read(row, row + 1)[0])

    def _in_order(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            return {}
        return {name: value[name] for name in self.about["columns"] if name in value} | value

    def rows_with(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose cells have one of these digests, and the digest of each: by digest, then by row."""
        rows, digests = [], []
        for start in range(0, self._own_rows, _CHUNK_ROWS):
            chunk = self._stored["key"].read(start, start + _CHUNK_ROWS)
            places = np.flatnonzero(np.isin(chunk, keys))
            rows.append(start + places)
            digests.append(chunk[places])
        found = np.concatenate(digests)
        order = np.argsort(found, kind="stable")
        return np.concatenate(rows)[order], found[order]

    def blank_edits(self, rows: np.ndarray) -> list[Edit]:
        """An edit for each of `rows` that names it, and changes nothing yet."""
        alike, keys = self.rows_with(np.array([self._number("key", row) for row in rows], np.uint64))
        firsts = np.searchsorted(keys, keys)
        copies = np.searchsorted(keys, keys, "right") - firsts
        wanted = np.flatnonzero(np.isin(alike, rows))
        return [
            Edit(f"{keys[n]:016x}", int(n - firsts[n]) + 1, int(copies[n]), self._start_of(alike[n]))
            for n in wanted[np.argsort(alike[wanted])]
        ]

    def _start_of(self, row: int) -> str:
        original = self._parsed(self._cells, "cells_end", row)
        values = self._in_order(original).values() or [original]
        text = " | ".join(excerpt(value)[:_WAS_CHARS] for value in values)
        return " ".join(text.split())[:_WAS_CHARS].encode(errors="replace").decode()

    def tokens(self, tokenize: Callable[["Dataset"], Tokenized]) -> Tokenized:
        """`tokenize` is given only whole folders of the cache, so that an edit does not make it start over."""
        return tokenize(self)

    def example(self, row: int) -> Example:
        return from_record(self.record(row))

    def is_added(self, row: int) -> bool:
        return row >= self._own_rows

    def place(self, row: int) -> tuple[str, int]:
        """The row's file and line."""
        return self.about["files"][self._number("file", row)], self._number("line", row)

    def title(self, row: int) -> str:
        if self.is_added(row):
            return "New example"
        file, line = self.place(row)
        several = len(set(self.about["files"]) - {ADDED_FILE}) > 1
        return f"Line {line:,}" + (f" of {file[-40:]}" if several else "")

    def lines(self) -> Iterator[bytes]:
        """Every row's record, in order, without keeping any in memory."""
        with (self.folder / "rows.jsonl").open("rb") as file:
            yield from file

    def examples(self, wanted: np.ndarray | None = None) -> Iterator[Example]:
        for keep, line in zip(self.usable if wanted is None else wanted, self.lines(), strict=True):
            if keep:
                yield from_record(json.loads(line))

    def has_repeats(self, field: str) -> bool:
        """Whether two usable rows agree in a digest. It takes far less memory than finding them."""
        values = self.index[field]
        values.sort()
        values = values[len(self) - np.count_nonzero(self.usable) :]  # The other rows have 0.
        return bool((values[1:] == values[:-1]).any())

    def duplicates(self) -> np.ndarray:
        """Marks the rows that repeat an earlier one."""
        if not self.has_repeats("digest"):
            return np.zeros(len(self), bool)
        digests = self.index["digest"]
        order = np.argsort(digests, kind="stable")
        digests.sort()
        repeats = np.zeros(len(self), bool)
        repeats[order[1:]] = digests[1:] == digests[:-1]
        return repeats & self.usable

    def overlap(self, other: "Dataset") -> np.ndarray:
        """Marks the rows whose prompt is also in `other`."""
        prompts = self.index["prompt"][self.usable]
        key = "prompt" if (prompts != prompts[:1]).any() else "digest"  # One prompt for all tells nothing.
        return self.usable & np.isin(self.index[key], other.index[key][other.usable])

    def require_examples(self, field: str = "data.path") -> None:
        if not self.usable.any():
            file, line = self.place(0)
            raise StudioError(
                f"No row of {file} can be used. Line {line}: {self.record(0)['reason']}",
                "Correct the file, or choose other columns.",
                field=field,
            )


class EditedDataset(Dataset):
    """The user's edits, laid over the cached rows. Added rows follow the file's.

    The `patch` is a small dataset of the rows that had to be interpreted again.
    """

    def __init__(self, data: Dataset, edits: Edits, monitor: Monitor) -> None:
        super().__init__(data.folder, data.source)
        self.edits = edits
        self.applied = self._match()
        self._patched = {row: n for n, row in enumerate(sorted(filter(self._is_patched, self.applied)))}
        self._patch = self._make_patch(monitor) if self._patched else None
        self._lay_over()
        self.findings += self._account()

    def record(self, row: int) -> dict[str, Any]:
        record = self._uncovered(row)
        if self.faults[row] != Fault.LEFT_OUT:
            return record
        example = {} if "reason" in record else {"example": record}
        return {"reason": "You left it out.", "row": record.get("row") or excerpt(self.cells(row)), **example}

    def cells(self, row: int) -> dict[str, Any]:
        return self.own_cells(row) | (self.applied[row].cells if row in self.applied else {})

    def own_cells(self, row: int) -> dict[str, Any]:
        return super().own_cells(row) if row < self._own_rows else {}

    def place(self, row: int) -> tuple[str, int]:
        if row < self._own_rows:
            return super().place(row)
        return ADDED_FILE, self._added_lines[row - self._own_rows]

    def blank_edits(self, rows: np.ndarray) -> list[Edit]:
        edited = np.isin(rows, list(self.applied))
        known = [replace(self.applied[row], cells={}, keep=None) for row in rows[edited].tolist()]
        return super().blank_edits(rows[~edited]) + known

    def lines(self) -> Iterator[bytes]:
        patch = self._patch.lines() if self._patch else iter(())
        for row, line in enumerate(chain(super().lines(), [b""] * (len(self) - self._own_rows))):
            yield next(patch) if row in self._patched else line

    def tokens(self, tokenize: Callable[[Dataset], Tokenized]) -> Tokenized:
        own = tokenize(Dataset(self.folder, self.source))
        patch = tokenize(self._patch) if self._patch else None
        return Spliced(own, patch, np.array(list(self._patched), np.int64), self.usable)

    def _match(self) -> dict[int, Edit]:
        """The edit of each row that has one."""
        named = [edit for edit in self.edits.values() if edit.row != ADDED]
        keys = np.array([int(edit.row, 16) for edit in named], np.uint64)
        rows, found = self.rows_with(keys)
        firsts = np.searchsorted(found, keys)
        counts = np.searchsorted(found, keys, "right") - firsts
        is_complete = self.about["complete"]
        applied = {}
        for edit, first, count in zip(named, firsts.tolist(), counts.tolist(), strict=True):
            # Once one of several identical rows is gone, nothing tells whether it was the edited one.
            is_sure = count >= edit.copies or not is_complete
            if edit.copy <= count and is_sure:
                applied[int(rows[first + edit.copy - 1])] = edit
            elif is_complete:
                self.unmatched.append(edit)
        if is_complete:
            applied.update(enumerate((e for e in self.edits.values() if e.row == ADDED), self._own_rows))
        return applied

    def _is_patched(self, row: int) -> bool:
        edit = self.applied[row]
        return bool(edit.cells or edit.keep) or edit.row == ADDED

    def _uncovered(self, row: int) -> dict[str, Any]:
        """The row's record, were it not left out."""
        return (
            self._patch.record(self._patched[row])
            if self._patch and row in self._patched
            else super().record(row)
        )

    def _make_patch(self, monitor: Monitor) -> Dataset:
        def rows() -> Iterator[tuple[str, Row, Callable[[Any], Example]]]:
            for row, number in self._patched.items():
                monitor.check()
                yield "", Row(number, self._value(row)), partial(self._example, self.applied[row])

        def build(folder: Path) -> None:
            write_about(folder, self.about | write_rows(folder, rows()))

        edits = [(row, self.applied[row].cells, bool(self.applied[row].keep)) for row in self._patched]
        return Dataset(cached((self.folder.name, edits), build, monitor), self.source)

    def _value(self, row: int) -> dict[str, Any] | Document:
        """What the reader would have yielded, had the file been edited."""
        record = super().record(row) if row < self._own_rows else {}
        cells = self.cells(row)
        if not self.about["columns"] or record.keys() & {"opens", "closes"}:
            return Document(str(cells.get("text", "")), record.get("opens", True), record.get("closes", True))
        still_bad = record.get("bad_cells", {}).keys() - self.applied[row].cells.keys()
        return cells | {name: BadCell(cells[name], record["bad_cells"][name]) for name in still_bad}

    def _example(self, edit: Edit, value: dict[str, Any] | Document) -> Example:
        if isinstance(value, Document) and not value.text.strip():
            raise BadRow("The text is empty.")
        return self.source.interpreter.example(value, filtered=not (edit.keep or edit.row == ADDED))

    def _lay_over(self) -> None:
        added = [row for row in self.applied if row >= self._own_rows]
        first_line = int(self.index["line"].max()) + 1
        self._added_lines = range(first_line, first_line + len(added))
        left_out = [row for row, edit in self.applied.items() if edit.keep is False]
        changes: list[Change] = [(added, {"line": self._added_lines, "file": len(self.about["files"])})]
        if added:
            self.about["files"].append(ADDED_FILE)
        if self._patch:
            changes.append((list(self._patched), {field: self._patch.index[field] for field in OF_EXAMPLE}))
            roles = self.about["unknown_roles"] + self._patch.about["unknown_roles"]
            self.about["unknown_roles"] = list(dict.fromkeys(roles))
        changes.append((left_out, dict.fromkeys(OF_EXAMPLE, 0) | {"fault": Fault.LEFT_OUT}))
        self.index = Index(self.folder, len(added), changes)
        self.faults = self.index["fault"]
        self.usable = self.faults == 0
        if self.applied:
            parts = (
                self.fingerprint,
                self._patch and self._patch.fingerprint,
                list(self._patched),
                sorted(left_out),
            )
            self.fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()

    def _account(self) -> Iterator[Finding]:
        states = [edit.state for edit in self.applied.values()]
        if states:
            done = [f"{states.count(one):,} {one}" for one in STATES if one in states]
            yield Finding("edits", "info", f"Your edits: {', '.join(done)}.", len(states))
        if count := len(self.unmatched):
            text = (
                f"Not applied: {counted(count, 'edit')} whose row has since been changed or removed, "
                f"such as {quoted(self.unmatched[0].was, 80)}. A changed row is used as the file now has it."
            )
            yield Finding("unmatched_edits", "warning", text, count)


def with_edits(data: Dataset, edits: Edits, monitor: Monitor) -> Dataset:
    """The rows of `data`'s files, with `edits` in place of any that it has."""
    return EditedDataset(data, edits, monitor) if edits else Dataset(data.folder, data.source)


def _identity(path: Path) -> tuple[object, ...]:
    """Changes when the file does. The first megabyte covers file systems with coarse clocks."""
    if isinstance(path, RemoteFile):
        return (str(path),)  # It has the commit.
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        start = hashlib.sha256(file.read(2**20)).hexdigest()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, start

"""One pass over the files, which writes every row into the cache."""

from collections import Counter
from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from studio import files
from studio.config import DataConfig
from studio.data.mapping.interpreter import ColumnsNeeded, Interpreter
from studio.data.prepared.store import write_about, write_rows
from studio.data.readers.reader import Reader
from studio.data.rows import Row
from studio.data.sources.labels import Labels, with_names
from studio.events import Monitor
from studio.results.data import Finding, Remedy

_MAX_NOTES = 20


@dataclass(frozen=True)
class Source:
    """The files, and how they are to be read."""

    paths: list[Path]
    config: DataConfig
    version1: bool
    labels: dict[Path, Labels]
    download_bytes: int  # what a preview has left to fetch
    notes: list[Finding]  # what was found as the files were chosen

    def scan(self, folder: Path, limit: int | None, monitor: Monitor) -> None:
        readers = self._readers(monitor)
        if limit is None:
            files.require_space(folder, 2 * self._size, "Preparing the data")
        try:
            interpreter = self._interpret(self._rows(readers, monitor))
        except ColumnsNeeded as needed:
            # A wrong file, encoding or header is often why the columns make no sense.
            doubts = "".join(f" {note.text}" for note in self.notes + _notes(readers) if note.level != "info")
            needed.reason += doubts
            needed.cause += doubts
            needed.about = {**needed.about, "encodings": _encodings(readers)}
            needed.args = (f"{needed.cause} {needed.remedy}",)
            raise
        interpret = interpreter.example
        written = write_rows(
            folder, ((name, row, interpret) for name, row in islice(interpreter.rows, limit))
        )
        meaning = interpreter.about()
        findings = [*_notes(readers), *map(as_finding, meaning.get("findings", ()))]
        about = {
            **meaning,
            **written,
            "encodings": _encodings(readers),
            "findings": list(map(asdict, findings)),
            "complete": next(interpreter.rows, None) is None,
        }
        write_about(folder, about)

    @cached_property
    def interpreter(self) -> Interpreter:
        """For rows that are edited later. It reads only as far as it must to tell the layout."""
        with closing(self._rows(self._readers(), Monitor())) as rows:
            return self._interpret(rows)

    def read_again(self, rows: Collection[int]) -> dict[int, Any]:
        """These rows with the types of their cells, which the cache does not keep."""
        with closing(self._rows(self._readers(), Monitor())) as found:
            first = islice(self._interpret(found).rows, max(rows, default=-1) + 1)
            return {number: row.value for number, (_, row) in enumerate(first) if number in rows}

    @cached_property
    def _size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def _readers(self, monitor: Monitor | None = None) -> list[Reader]:
        return [Reader(path, self.config, version1=self.version1, monitor=monitor) for path in self.paths]

    def _interpret(self, rows: Generator[tuple[str, Row], None, None]) -> Interpreter:
        return Interpreter(rows, self.config, self.paths[0].name, version1=self.version1)

    def _rows(self, readers: list[Reader], monitor: Monitor) -> Generator[tuple[str, Row], None, None]:
        done = 0
        names = Counter(reader.path.name for reader in readers)
        for reader in readers:
            name = reader.path.name if names[reader.path.name] == 1 else str(reader.path)
            labels = self.labels.get(reader.path)
            for count, row in enumerate(reader):
                if count % 500 == 0:
                    monitor.progress("Reading the data", done + reader.position, self._size, "bytes")
                if not isinstance(row.value, dict):
                    row = row.with_columns()
                if labels:
                    row = row._replace(value=with_names(row.value, labels))
                yield row.origin(name) if row.sheet else name, row
            done += reader.path.stat().st_size


def as_finding(note: str | Finding | dict[str, Any]) -> Finding:
    """From a plain remark, or from what about.json holds."""
    if isinstance(note, dict):
        return replace(Finding(**note), remedies=tuple(Remedy(**remedy) for remedy in note["remedies"]))
    return Finding("note", "info", note) if isinstance(note, str) else note


def _notes(readers: list[Reader]) -> list[Finding]:
    found = [(reader.path.name, as_finding(note)) for reader in readers for note in reader.notes]
    found.sort(key=lambda pair: pair[1].level == "info")
    return [replace(note, text=f"{name}: {note.text}") for name, note in found[:_MAX_NOTES]]


def _encodings(readers: list[Reader]) -> list[str]:
    return sorted({reader.encoding for reader in readers if reader.encoding})

"""A copy that resumes, and skips what is already there. The same code is at both ends, in both directions.

Bytes gather in a spool, under their file's checksum. Nothing shows in the folder until all have come.
"""

import io
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Protocol

import xxhash

from studio import checksums, disk, files
from studio.errors import StudioError

Span = tuple[str, int, int]  # a file's name or checksum, an offset and a length

_WEIGHTS = (".safetensors", ".gguf")  # never changed in place
_LEAST_BATCH = 2**17
_MOST_BATCH = 2**25
_BATCH_SECONDS = 1.0  # Between batches, events come back and Stop goes out.


@dataclass(frozen=True)
class File:
    name: str  # from the folder, with forward slashes
    size: int
    checksum: str
    text: str | None = None  # of a small file that names paths, which differ between the two ends

    def __post_init__(self) -> None:
        parts = self.name.split("/")
        is_stream = os.name == "nt" and ":" in self.name
        is_inside = list(Path(self.name).parts) == parts and all(part.strip(". ") for part in parts)
        if not is_inside or is_stream or "\0" in self.name:
            raise ValueError(f"{self.name!r:.200} is not inside the folder")
        if self.size < 0 or not re.fullmatch("[0-9a-f]{32}", self.checksum):
            raise ValueError(f"{self.name!r:.200} has no size or checksum")

    @classmethod
    def of(cls, name: str, content: bytes) -> "File":
        return cls(name, len(content), xxhash.xxh3_128_hexdigest(content))

    def with_text(self, text: str) -> "File":
        return replace(File.of(self.name, text.encode()), text=text)


class Source(Protocol):
    def read(self, spans: Sequence[Span]) -> bytes: ...


class Target(Protocol):
    def missing(self, wanted: Sequence[File]) -> dict[str, int]: ...
    def append(self, spans: Sequence[Span], content: bytes) -> None: ...


def copy(wanted: Sequence[File], source: Source, target: Target, report: Callable[[int, int], None]) -> None:
    """Fills the target's spool. `report` gets the bytes that are there and the total, between batches."""
    offsets = target.missing(wanted)
    left = list({file.checksum: file for file in reversed(wanted) if file.checksum in offsets}.values())
    total = sum(file.size for file in left)
    done = sum(offsets.values())
    budget = _LEAST_BATCH
    while left:
        report(done, total)
        batch = []
        room = budget
        while left and room:
            file = left[-1]
            start = offsets[file.checksum]
            length = min(room, file.size - start)
            batch.append((file, start, length))
            offsets[file.checksum] += length
            room -= length
            if start + length == file.size:
                left.pop()
        began = time.monotonic()
        content = source.read([(file.name, start, length) for file, start, length in batch])
        if len(content) != budget - room:
            raise _changed(batch[0][0])
        target.append([(file.checksum, start, length) for file, start, length in batch], content)
        done += len(content)
        is_quick = time.monotonic() - began < _BATCH_SECONDS
        budget = min(2 * budget, _MOST_BATCH) if is_quick else max(budget // 2, _LEAST_BATCH)


def _changed(file: File) -> StudioError:
    return StudioError(f"{file.name} changed while it was being copied.", "Try again.")


class Outbox:
    """Files to copy from a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: dict[str, IO[bytes]] = {}

    def describe(self, name: str, on_read: Callable[[int], None] = lambda _: None) -> File:
        path = self.folder / name
        return File(name, path.stat().st_size, checksums.checksum(path, on_read))

    def hold(self, name: str) -> File:
        """As `describe`, for a run in progress: the file stays as it is now, though it grows or is rotated away."""
        path = self.folder / name
        if name.endswith(_WEIGHTS):
            self._held[name] = path.open("rb")
            return self.describe(name)
        content = path.read_bytes()
        self._held[name] = io.BytesIO(content)
        return File.of(name, content)

    def read(self, spans: Sequence[Span]) -> bytes:
        return b"".join(self._piece(*span) for span in spans)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def _piece(self, name: str, start: int, length: int) -> bytes:
        if name in self._held:
            self._held[name].seek(start)
            return self._held[name].read(length)
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            return file.read(length)


class Inbox:
    """A folder to copy into. `spares` are folders that may have some of the same files."""

    def __init__(self, folder: Path, spool: Path, spares: Iterable[Path] = ()) -> None:
        self.folder = folder
        self._spool = spool
        self._spares = list(spares)

    def reuse_starts(self, wanted: Sequence[File], checksum_of: Callable[[Span], str]) -> None:
        """Of a file that has only grown, as a history does, just the rest is then to come."""
        for file in wanted:
            own = self.folder / file.name
            blob = self._spool / file.checksum
            size = own.stat().st_size if own.is_file() and not blob.exists() else 0
            may_have_grown = _LEAST_BATCH < size < file.size and not file.name.endswith(_WEIGHTS)
            if may_have_grown and checksum_of((file.name, 0, size)) == checksums.checksum(own):
                self._spool.mkdir(parents=True, exist_ok=True)
                disk.copy(own, blob)

    def missing(self, wanted: Sequence[File]) -> dict[str, int]:
        """For each checksum that is still to come, how many of its bytes are here."""
        absent = {file.checksum: file for file in wanted if file.text is None and not self._has(file)}
        self._spool.mkdir(parents=True, exist_ok=True)
        for stale in [blob for blob in self._spool.iterdir() if blob.name not in absent]:
            disk.delete(stale)
        offsets = {}
        for checksum, file in absent.items():
            blob = self._spool / checksum
            spares = (folder / PurePosixPath(file.name).name for folder in self._spares)
            spare = None if blob.exists() else next((path for path in spares if _is(path, file)), None)
            if spare:
                _duplicate(spare, blob, link=file.name.endswith(_WEIGHTS))
            size = blob.stat().st_size if blob.exists() else 0
            if size < file.size or not blob.exists():
                offsets[checksum] = size
        needed = sum(absent[checksum].size - size for checksum, size in offsets.items())
        files.require_space(self._spool, needed, "The copy")
        return offsets

    def append(self, spans: Sequence[Span], content: bytes) -> None:
        place = 0
        for checksum, start, length in spans:
            with disk.patiently(lambda: (self._spool / checksum).open("ab")) as blob:  # noqa: B023
                blob.truncate(start)  # The last connection may have lived to write this batch.
                blob.write(content[place : place + length])
            place += length

    def commit(self, wanted: Sequence[File]) -> None:
        """Puts the files in place, in their order. A folder that lists its own files appears whole."""
        absent = {file for file in wanted if not self._has(file)}
        for file in absent:
            if file.text is None and not _is(self._spool / file.checksum, file):
                disk.delete(self._spool / file.checksum)
                raise _changed(file)
        used: set[str] = set()

        def write(file: File, path: Path) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            if file not in absent:
                _duplicate(self.folder / file.name, path, link=True)
            elif file.text is not None:
                path.write_bytes(file.text.encode())
            else:
                may_share = file.checksum not in used or file.name.endswith(_WEIGHTS)
                _duplicate(self._spool / file.checksum, path, link=may_share)
                used.add(file.checksum)

        for unit, members in _units(wanted).items():
            path = self.folder / unit
            if absent.isdisjoint(members):
                continue
            if members[0].name == unit:
                with files.new_file(path) as staged:
                    disk.delete(staged)
                    write(members[0], staged)
                continue
            with files.new_folder(path) as staged:
                for file in members:
                    write(file, staged / file.name.removeprefix(f"{unit}/"))
                if path.exists():
                    files.remove_folder(path)
        with disk.if_possible():
            disk.delete(self._spool)

    def _has(self, file: File) -> bool:
        return _is(self.folder / file.name, file)


def _is(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.size and checksums.checksum(path) == file.checksum


def _duplicate(source: Path, target: Path, *, link: bool) -> None:
    if not (link and disk.link(source.resolve(), target)):
        disk.copy(source, target)


def _units(wanted: Sequence[File]) -> dict[str, list[File]]:
    """What must appear at once: each folder with a manifest, and each other file."""
    paths = [PurePosixPath(file.name) for file in wanted]
    sealed = {path.parent for path in paths if path.name == checksums.MANIFEST} - {PurePosixPath()}
    units = defaultdict(list)
    for file, path in zip(wanted, paths, strict=True):
        units[str(next((above for above in path.parents if above in sealed), path))].append(file)
    return units

"""Writes that appear whole or not at all, and stored JSON with a format version."""

import functools
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from studio import disk, staging
from studio.errors import Damaged, StudioError

T = TypeVar("T")
type_adapter: Any = functools.cache(TypeAdapter)
ARRIVING = ".arriving.json"  # In a folder that is being filled file by file: the size that each is to have.
_ARRIVING_VERSION = 1


@contextmanager
def new_file(path: Path, *, is_result: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds.

    If another program keeps `path` open, as Excel does, a result is saved beside it, and the error says where.
    """
    with staging.claimed(path) as staged:
        mode = None
        if not disk.WINDOWS:  # It has no modes, and a scanner would hold the empty file against its writer.
            staged.touch()
            mode = staged.stat().st_mode
        yield staged
        if mode:
            _set_mode(staged, mode)
        disk.sync(staged)
        try:
            disk.replace(staged, path)
        except OSError as error:
            if not (is_result and disk.is_held(error)):
                raise
            names = (path.with_stem(f"{path.stem}-{copy}") for copy in itertools.count(2))
            other = next(name for name in names if not os.path.lexists(name))
            _move(staged, other)
            cause = f"{path} is open in another program, so the new one is saved as {other.name}."
            raise StudioError(cause, field="out") from None


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty temporary folder, which becomes `path` if the block succeeds.

    Nothing is ever deleted: if files have arrived in `path` meanwhile, the new ones join them.
    """
    with scratch_beside(path) as staged:
        yield staged
        mode = staged.stat().st_mode & 0o666
        for entry in staged.rglob("*"):
            if entry.is_file():
                _set_mode(entry, mode)
            disk.sync(entry)
        disk.sync(staged)
        if not _renamed(staged, path):
            _join(staged, path)
        disk.sync(path.parent)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An empty hidden folder, which is deleted afterwards, or by a later sweep if it cannot be just then."""
    with staging.claimed(path) as staged:
        staged.mkdir()
        yield staged


def _set_mode(path: Path, mode: int) -> None:
    """safetensors writes files that only their owner can read, whatever the user's umask."""
    status = path.stat()
    if status.st_nlink == 1 and (status.st_mode ^ mode) & 0o777:
        path.chmod(mode & 0o777)


def _renamed(staged: Path, path: Path) -> bool:
    try:
        if path.is_dir():
            if any(path.iterdir()):
                return False
            disk.delete_empty(path)
        disk.rename(staged, path)
    except OSError as error:
        if disk.is_held(error):  # A scanner may take minutes over large weights.
            return False
        raise
    return True


def _join(staged: Path, path: Path) -> None:
    entries = sorted(staged.iterdir())
    for entry in entries:
        if os.path.lexists(path / entry.name):
            raise StudioError(
                f"{path / entry.name} has appeared meanwhile, and would be written over.",
                "Choose another folder.",
                field="out",
            )
    sizes = {
        file.relative_to(staged).as_posix(): file.stat().st_size
        for file in staged.rglob("*")
        if file.is_file()
    }
    with ExitStack() as undo:
        if not path.is_dir():
            path.mkdir()
            undo.callback(_undo, disk.delete_empty, path)
        undo.callback(_undo, disk.delete, path / ARRIVING)
        write_json(path / ARRIVING, {"format_version": _ARRIVING_VERSION, "sizes": sizes})
        for entry in entries:
            undo.callback(_undo, disk.delete, path / entry.name)
            _move(entry, path / entry.name)
        undo.pop_all()
    with disk.if_possible():
        disk.delete(path / ARRIVING)


def arriving(folder: Path) -> dict[str, int]:
    """The size of each file that an unfinished `new_folder` was to put there, by its path in the folder."""
    if not (folder / ARRIVING).is_file():
        return {}
    return read_json(folder / ARRIVING, _ARRIVING_VERSION).get("sizes", {})


def require_whole(folder: Path) -> None:
    """Once all has arrived the list goes, so that the user may then edit a file."""
    sizes = arriving(folder)
    for name, size in sizes.items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise Damaged(folder, "The job that wrote it did not finish. Run that again.")
    if sizes:
        with disk.if_possible():
            disk.delete(folder / ARRIVING)


def _undo(delete: Callable[[Path], None], path: Path) -> None:
    with disk.if_possible():
        delete(path)


def _move(source: Path, target: Path) -> None:
    """A file that is held cannot be renamed, but it can still be linked or read."""
    with disk.if_possible(0):
        disk.rename(source, target)
        return
    if source.is_dir():
        target.mkdir()
        for entry in list(source.iterdir()):
            _move(entry, target / entry.name)
    elif not disk.link(source, target):
        disk.copy(source, target)
        disk.sync(target)


def remove_folder(path: Path) -> None:
    remove_together([path])


def remove_together(entries: Iterable[Path]) -> None:
    """All, or none if one is held. Each is renamed first, so no kill leaves half a folder under its old name."""
    with ExitStack() as claims, ExitStack() as undo:
        for entry in entries:
            staged = claims.enter_context(staging.claimed(entry))
            disk.rename(entry, staged)
            undo.callback(_move, staged, entry)
        undo.pop_all()


def write_text(path: Path, text: str) -> None:
    """In UTF-8, and with the same line ends on every system."""
    staged = staging.name_beside(path)  # over in an instant, so not worth a claim
    try:
        # In JSON, the escape of a file name's undecodable byte reads back as the same name.
        staged.write_bytes(text.encode(errors="backslashreplace"))
        disk.sync(staged)
        disk.replace(staged, path)
    finally:
        with disk.if_possible():
            disk.delete(staged)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, newest_version: int | None = None) -> dict[str, Any]:
    """A stored object. One whose `format_version` is past `newest_version` is refused."""
    try:
        value = json.loads(disk.read(path))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Damaged(path)
    if newest_version is not None:
        check_version(path, value.get("format_version", 1), newest_version)
    return value


def read_record(path: Path, kind: type[T], newest_version: int) -> T:
    """A stored object as the dataclass `kind`. A missing or mistyped field is damage."""
    try:
        return type_adapter(kind).validate_python(read_json(path, newest_version))
    except ValidationError:
        raise Damaged(path) from None


def write_record(path: Path, record: Any, version: int) -> None:
    write_json(path, {"format_version": version, **asdict(record)})


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise StudioError(
            f"{path} has format version {found}, and this Whetstone reads up to {newest}.",
            "Update Whetstone to open it.",
        )


def require_space(destination: Path, needed: int, purpose: str) -> None:
    volume = next(p for p in [destination.absolute(), *destination.absolute().parents] if p.exists())
    free = shutil.disk_usage(volume).free
    if free < needed:
        raise StudioError(
            f"{purpose} needs {format_bytes(needed)}, and the disk of {volume} has {format_bytes(free)} free.",
            "Free some space, or choose a folder on another disk.",
        )


def folder_size(path: Path) -> int:
    return sum(entry.stat().st_size for entry in path.rglob("*") if entry.is_file())


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}" if size < 100 * scale else f"{size / scale:.0f} {unit}"
    return f"{size:.0f} B"

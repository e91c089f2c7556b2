"""Hidden names under which a write is prepared, and the removal of those that a killed process left."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from studio import paths

_STAGED = re.compile(r"\.(?P<name>.*)\.(?P<key>[0-9a-f]{8})\.partial")


def name_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{paths.clipped(path.name)}.{uuid.uuid4().hex[:8]}.partial")


def is_staged(path: Path) -> bool:
    return bool(_STAGED.fullmatch(path.name))


def delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def claimed(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`, which is deleted afterwards; after a kill, by the next `sweep`.

    A note in the user's data folder says where it is, and a lock on the note that its writer still lives.
    """
    staged = name_beside(path)
    sweep(path)
    note = _note(staged)
    with ExitStack() as held:
        with suppress(OSError):  # The write itself may still succeed.
            note.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(_locked(note))
            note.write_bytes(os.fsencode(staged.absolute()))
        try:
            yield staged
        finally:
            with suppress(OSError):
                delete(staged)
                note.unlink()


def sweep(beside: Path | None = None) -> None:
    """Deletes what killed writes have left: all that are noted, and any that was to become `beside`."""
    left = []
    for note in _notes().glob("*.path"):
        with suppress(OSError):
            left.append(Path(os.fsdecode(note.read_bytes())))
    for sibling in beside.parent.glob(".*.partial") if beside else ():
        match = _STAGED.fullmatch(sibling.name)
        if match and beside and match["name"] == beside.name:
            left.append(sibling)
    for staged in filter(is_staged, left):
        note = _note(staged)
        with suppress(Timeout, OSError), _locked(note):
            delete(staged)
            note.unlink(missing_ok=True)


def _notes() -> Path:
    return paths.data_dir() / "unfinished-writes"


def _note(staged: Path) -> Path:
    return _notes() / f"{staged.name.split('.')[-2]}.path"


@contextmanager
def _locked(note: Path) -> Iterator[None]:
    lock = note.with_suffix(".lock")
    with FileLock(lock, timeout=0):
        yield
    with suppress(OSError):
        lock.unlink()

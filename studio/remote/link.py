"""What this computer has on a machine: a note in each run's folder until it is home, and a lock for other work."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from studio import disk, files, paths
from studio.errors import StudioError
from studio.remote.machines import Machine
from studio.runs.folder import RunFolder
from studio.runs.known import known_runs

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Link:
    machine: str
    job: str
    slot: str  # where the run's folder is there
    copies: dict[str, str]  # as in `Places`
    is_mirrored: bool = False  # whether the folder has been brought up to date since this job began to train

    @staticmethod
    def read(folder: RunFolder) -> "Link | None":
        try:
            return files.read_record(folder.link, Link, FORMAT_VERSION)
        except FileNotFoundError:
            return None

    def write(self, folder: RunFolder) -> None:
        files.write_record(folder.link, self, FORMAT_VERSION)

    @staticmethod
    def remove(folder: RunFolder) -> None:
        with disk.if_possible():
            disk.delete(folder.spool)
        disk.delete(folder.link)


def runs_on(machine: str) -> list[Path]:
    """The runs that are training there, or of which something is still to come home."""
    found = []
    for path in known_runs():
        try:
            link = Link.read(RunFolder(path))
        except (StudioError, OSError):  # It cannot be followed either.
            continue
        if link and link.machine == machine:
            found.append(path)
    return found


@contextmanager
def working_on(machine: Machine) -> Iterator[None]:
    """Shows every Whetstone on this computer that the machine is needed, by work that has no link."""
    path = _locks(machine) / uuid.uuid4().hex
    try:
        with FileLock(path):
            yield
    finally:
        with disk.if_possible():
            disk.delete(path)


def has_work(machine: Machine) -> bool:
    for path in _locks(machine).glob("*"):
        try:
            with FileLock(path, timeout=0):
                continue  # It was left by a process that was killed.
        except Timeout:
            return True
    return False


def _locks(machine: Machine) -> Path:
    return paths.cache_dir() / "working" / machine.id

"""Folders of prepared data, built once and found again by what they were built from."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from studio import __version__, files, paths
from studio.events import Monitor

FORMAT_VERSION = 1
MAX_BYTES = 20 * 2**30
_IN_USE_S = 24 * 3600


def cached(identity: object, build: Callable[[Path], None], monitor: Monitor) -> Path:
    """The folder for `identity`, which `build` fills if it is new. A cancelled build leaves nothing."""
    key = hashlib.sha256(repr((__version__, FORMAT_VERSION, identity)).encode()).hexdigest()[:32]
    root = paths.cache_dir() / "data"
    folder = root / key
    if not folder.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / f"{key}.lock")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                monitor.progress("Waiting for another job to prepare the same data")
        try:
            if not folder.is_dir():
                _evict(root, key)
                with files.new_folder(folder) as staged:
                    build(staged)
        finally:
            lock.release()
    os.utime(folder)
    return folder


def mapped(path: Path, dtype: np.dtype | type) -> np.ndarray:
    """A stored array, read from the disk as it is used."""
    return np.memmap(path, dtype, "r").view(np.ndarray) if path.stat().st_size else np.empty(0, dtype)


def _evict(root: Path, key: str) -> None:
    """Removes what a killed build left, and the least recently used folders past the size limit."""
    with suppress(OSError):  # Another process may be doing the same, or hold a file open on Windows.
        total = 0
        entries = [(entry.stat().st_mtime, entry) for entry in root.iterdir() if entry.is_dir()]
        for used, entry in sorted(entries, reverse=True):
            idle = time.time() - used > _IN_USE_S
            total += files.folder_size(entry)
            if entry.name.endswith(files.PARTIAL):
                if idle or key in entry.name:
                    shutil.rmtree(entry)
            elif idle and total > MAX_BYTES:
                files.remove_folder(entry)
                entry.with_suffix(".lock").unlink(missing_ok=True)

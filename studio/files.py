"""Writes that appear whole or not at all, and stored JSON with a format version."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from studio.errors import StudioError

PARTIAL = ".partial"


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    staged = _beside(path)
    try:
        yield staged
        sync(staged)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty temporary folder, which replaces `path` if the block succeeds."""
    staged = _beside(path)
    staged.mkdir()
    try:
        yield staged
        for entry in [*staged.rglob("*"), staged]:
            sync(entry)
        old = path.rename(_beside(path)) if path.exists() else None
        staged.rename(path)
        sync(path.parent)
        if old:
            shutil.rmtree(old)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under the old name."""
    shutil.rmtree(path.rename(_beside(path)))


def write_text(path: Path, text: str) -> None:
    with new_file(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, newest_version: int | None = None) -> dict[str, Any]:
    """A stored object. One whose `format_version` is past `newest_version` is refused."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise StudioError(f"{path} is damaged.", "Restore it from a copy.")
    if newest_version is not None:
        check_version(path, value.get("format_version", 1), newest_version)
    return value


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

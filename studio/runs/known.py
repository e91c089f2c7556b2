"""The list of where runs are."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from studio import files, paths
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.runs.folder import CONFIG, STATUS, RunFolder


def remember(path: Path) -> None:
    """Notes a run folder. One small file for each, so that processes never write the same one."""
    files.write_json(_note_for(path), {"format_version": 1, "path": str(path)})


def notice(run: RunFolder) -> None:
    """Lists a run that was only opened, since it may have been moved or received."""
    path = run.path.resolve() if ".." in run.path.parts else run.path
    with suppress(OSError):
        if not _note_for(path).exists():
            remember(path)


def _note_for(path: Path) -> Path:
    return paths.data_dir() / "known-runs" / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.json"


def known_runs() -> list[Path]:
    """The folders in the runs folder, and those elsewhere that were trained in or opened and still exist."""
    found = set(Settings.load().runs_path.absolute().glob("*/"))
    for note in (paths.data_dir() / "known-runs").glob("*.json"):
        try:
            found.add(Path(files.read_json(note)["path"]))
        except (StudioError, KeyError):
            continue
    runs = sorted(path for path in found if (path / STATUS).exists() or (path / CONFIG).exists())
    return sorted({path.resolve(): path for path in runs}.values())  # A link gives a run a second name.

"""The list of where runs are."""

import hashlib
import os
from pathlib import Path

from studio import files, paths
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.runs.folder import CONFIG, STATUS


def remember(path: Path) -> None:
    """Notes a run folder. One small file for each, so that processes never write the same one."""
    key = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    note = {"format_version": 1, "path": str(path)}
    files.write_json(paths.data_dir() / "known-runs" / f"{key}.json", note)


def known_runs() -> list[Path]:
    """The folders in the runs folder, and those elsewhere that a run was trained in and that still exist."""
    found = set(Settings.load().runs_path.absolute().glob("*/"))
    for note in (paths.data_dir() / "known-runs").glob("*.json"):
        try:
            found.add(Path(files.read_json(note)["path"]))
        except (StudioError, KeyError):
            continue
    return sorted(path for path in found if (path / STATUS).exists() or (path / CONFIG).exists())

"""What a run's folder allows just now. Each answer is quick enough for the window's thread."""

import os
from pathlib import Path

from studio.errors import Damaged, StudioError
from studio.runs import checkpoint
from studio.runs.catalog import RESUMABLE
from studio.runs.folder import CONFIG, STATUS, RunFolder


def is_removed(path: Path) -> bool:
    """The folder itself may remain, with the user's other files in it."""
    return not any(os.path.lexists(path / name) for name in (CONFIG, STATUS))


def removed(path: Path) -> StudioError:
    return StudioError(f"There is no run in {path}.", "It has been moved or deleted.")


def has_damaged_result(folder: RunFolder, state: str) -> bool:
    if state != "finished":
        return False
    try:
        checkpoint.verify_headers(folder.final)
    except Damaged:
        return True
    except (StudioError, OSError):  # A file that cannot be read just now may well be whole.
        pass
    return False


def can_resume(folder: RunFolder, state: str) -> bool:
    """Resuming also rebuilds a finished run's result from its checkpoint."""
    return state in RESUMABLE or (has_damaged_result(folder, state) and bool(folder.checkpoints()))

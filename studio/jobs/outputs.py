"""What pruning and merging share: finding their models, and a folder that is safe to write."""

import os
from pathlib import Path

from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source, resolve


def new_model_folder(out: str) -> Path:
    """Only a new or empty folder will do, so that neither a source nor anything else is written over."""
    path = Path(out).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StudioError(f"{path} already holds something.", "Choose a new or empty folder.", field="out")
    if path == Path.cwd().resolve():
        raise StudioError(f"{path} is the working folder.", "Choose a new folder inside it.", field="out")
    return path


def absolute(name: str) -> str:
    """A path that exists, made absolute; anything else, such as a Hub name, as it is."""
    path = Path(name).expanduser()
    return os.path.normpath(path.absolute()) if path.exists() else name


def resolve_for(field: str, name: str, monitor: Monitor, *, weights: bool = True) -> Source:
    try:
        return resolve(name, monitor, weights=weights)
    except StudioError as error:
        raise StudioError(error.cause, error.remedy, field=field) from None

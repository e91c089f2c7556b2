"""What pruning and merging share: finding their models, and a folder that is safe to write."""

import os
from pathlib import Path

from studio import paths
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from studio.models.trained import TrainedModel


def new_model_folder(out: str) -> Path:
    """Only a new or empty folder will do, so that neither a source nor anything else is written over."""
    path = paths.expand(out).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StudioError(f"{path} already holds something.", "Choose a new or empty folder.", field="out")
    if path == Path.cwd().resolve():
        raise StudioError(f"{path} is the working folder.", "Choose a new folder inside it.", field="out")
    return path


def absolute(name: str) -> str:
    """A path that exists, made absolute; anything else, such as a Hub name, as it is."""
    path = paths.expand(name)
    return os.path.normpath(path.absolute()) if path.exists() else name


def resolve_for(
    field: str, name: str, monitor: Monitor, *, weights: bool = True, trust: bool = False
) -> TrainedModel:
    try:
        return resolve(name, monitor, weights=weights, trust=trust)
    except StudioError as error:
        raise StudioError(error.cause, error.remedy, field=field) from None

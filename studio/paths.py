"""User folders and bundled resources. WHETSTONE_HOME moves all the user folders under one."""

import os
import shutil
from pathlib import Path

import platformdirs

from studio import __version__

_DIRS = platformdirs.PlatformDirs("whetstone", appauthor=False)


def _user_dir(name: str, default: Path) -> Path:
    home = os.environ.get("WHETSTONE_HOME")
    return Path(home, name) if home else default


def data_dir() -> Path:
    return _user_dir("data", _DIRS.user_data_path)


def config_dir() -> Path:
    return _user_dir("config", _DIRS.user_config_path)


def cache_dir() -> Path:
    return _user_dir("cache", _DIRS.user_cache_path)


def resource(*parts: str) -> Path:
    """A bundled file: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    root = package / "resources"
    return (root if root.is_dir() else package.parent / "resources").joinpath(*parts)


def samples_dir() -> Path:
    """The user's copy of the samples. Runs point at their data, and an upgrade removes the bundled files."""
    folder = data_dir() / "samples" / __version__
    folder.mkdir(parents=True, exist_ok=True)
    for sample in resource("samples").iterdir():
        copy = folder / sample.name
        if not copy.exists():
            shutil.copyfile(sample, copy)
    return folder

"""Finds the files of a SOURCE: a run, a checkpoint, a folder, a weights file or a Hub name."""

from studio.models.hub import local_models
from studio.models.lookup import resolve
from studio.models.source import Source

__all__ = ["Source", "local_models", "resolve"]

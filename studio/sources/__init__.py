"""Finds the files of a SOURCE: a run, a checkpoint, a folder, a weights file or a Hub name."""

from studio.sources.hub import local_models
from studio.sources.lookup import resolve
from studio.sources.source import Source

__all__ = ["Source", "local_models", "resolve"]

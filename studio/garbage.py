"""Garbage collection on demand. The window takes it over, since Qt's objects must die on its thread."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

collect: Callable[[], object] = gc.collect
owns_process = False  # A command does. A program that imports Whetstone keeps its collector as it is.


@contextmanager
def lasting_imports() -> Iterator[None]:
    """The objects of torch and transformers live for ever, and walking them takes a fifth of a command's start.

    Only the import that brings torch in is frozen: a later one would freeze a loaded model too.
    """
    if not owns_process or not gc.isenabled() or "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

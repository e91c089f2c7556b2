"""Garbage collection on demand. The window takes it over, since Qt's objects must die on its thread."""

import gc
from collections.abc import Callable

collect: Callable[[], object] = gc.collect

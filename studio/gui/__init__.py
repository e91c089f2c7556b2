"""The window: the only importer of Qt. Qt is first loaded here, with the care that it needs beside torch."""

import builtins
import ctypes
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32" and (_torch := importlib.util.find_spec("torch")) and _torch.origin:
    with suppress(OSError):  # Loading it after Qt is reported to fail.
        ctypes.CDLL(str(Path(_torch.origin).parent / "lib" / "c10.dll"))

importlib.import_module("PySide6.QtCore")
# For `from __feature__ import ...`, which is not used here, PySide6 inspects the source of every module
# imported after it. That slows torch's import, and breaks pydantic's.
builtins.__import__ = getattr(builtins, "__orig_import__", builtins.__import__)

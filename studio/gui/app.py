"""Starts the window."""

import ctypes
import logging
import os
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from types import TracebackType

from PySide6.QtCore import QTimer
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QApplication

from studio import __version__, disk, paths, signals
from studio.errors import StudioError, explain
from studio.gui.diagnostics import log_file
from studio.gui.window import Window

log = logging.getLogger(__name__)
_APP_ID = "Whetstone.Studio"  # Set-up gives the Start menu's shortcut the same.
_PATIENCE_S = 0.2  # of the window's thread, for a file that another program holds


def has_display() -> bool:
    names = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    return sys.platform != "linux" or any(map(os.environ.get, names))


def name_process() -> None:
    if sys.platform == "win32":  # Or the taskbar shows Python's name and icon, and pins Python.
        ctypes.windll.shell32.SetCurrentProcessExplicitAppUserModelID(_APP_ID)


def prepare_process() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # under pythonw
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
    name_process()
    # The window waits this long for the interpreter at each of the many calls that one frame makes.
    sys.setswitchinterval(0.001)
    with suppress(OSError):
        log_file().parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(log_file(), maxBytes=2**18, backupCount=1, encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.getLogger("studio.gui").addHandler(handler)


def run(demo: bool = False) -> int:
    """Opens the window and returns when it has closed. With `demo`, a sample run starts at once."""
    if not has_display():
        raise StudioError(
            "There is no display to open the window on.", "`whetstone --help` lists the commands."
        )
    prepare_process()
    app = QApplication(sys.argv[:1])
    app.setApplicationName("Whetstone")
    app.setApplicationVersion(__version__)
    app.setDesktopFileName("whetstone")
    app.setWindowIcon(QIcon(str(paths.resource("icon.svg"))))
    window = Window()
    window.closed.connect(app.quit)

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not (known := explain(error)):
            log.error("The window failed", exc_info=(kind, error, trace))
        fault = StudioError(
            f"Something went wrong ({kind.__name__}).", "“Copy diagnostics” in Settings has the details."
        )
        window.show_error(known or fault)

    sys.excepthook = report
    window.show()
    QTimer.singleShot(200, window, window.start_demo if demo else window.warm_up)
    with signals.handled(window.leave, window.leave, window.leave), disk.waiting_at_most(_PATIENCE_S):
        try:
            return app.exec()
        finally:
            window.worker.shutdown()

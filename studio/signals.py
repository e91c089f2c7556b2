"""The ways in which a user or the system asks a process to stop, made the same on every system."""

import ctypes
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

Answer = Callable[[], object]

_CLOSE_EVENT = 2  # Windows' CTRL_CLOSE_EVENT
_CLOSE_SECONDS = 5  # Windows then ends the process, whatever it is doing.

# APART has Popen's options for a child that is out of the terminal's reach, and hears of it from its parent.
APART: dict[str, Any]
if sys.platform == "win32":
    HANG_UP = signal.SIGBREAK  # Ctrl-Break, or a closed console
    APART = {"creationflags": subprocess.CREATE_NO_WINDOW}

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def _outlast_the_console(event: int) -> bool:
        """The process ends when this returns, and Python's own handler returns before anything is saved."""
        if event != _CLOSE_EVENT or not callable(signal.getsignal(HANG_UP)):
            return False
        signal.raise_signal(HANG_UP)
        time.sleep(_CLOSE_SECONDS)
        return True

    ctypes.windll.kernel32.SetConsoleCtrlHandler(_outlast_the_console, True)
else:
    HANG_UP = signal.SIGHUP
    APART = {"start_new_session": True}


@contextmanager
def handled(interrupt: Answer, terminate: Answer, hang_up: Answer) -> Iterator[None]:
    """`interrupt` answers Ctrl-C, and `hang_up` a closed terminal."""
    answers: dict[int, Answer] = {signal.SIGINT: interrupt, signal.SIGTERM: terminate}
    if signal.getsignal(HANG_UP) != signal.SIG_IGN:  # as under nohup
        answers[HANG_UP] = hang_up
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in answers:
                previous = signal.signal(number, lambda number, _: answers[number]())
                undo.callback(signal.signal, number, previous)
        yield

"""Running other programs, and reporting to whoever is watching."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
# A line of text, and the share of the work that is done if that is known.
Report = Callable[[str, float | None], None]

log = logging.getLogger("whetstone_setup")
NO_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)
_running: set[subprocess.Popen[str]] = set()
_stopped = threading.Event()


class SetupError(Exception):
    """What went wrong and what to do about it. Any details follow an empty line."""


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Each attempt is added to those before it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = RotatingFileHandler(path, maxBytes=2**22, backupCount=1, encoding="utf-8", errors="replace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()


def rename(path: Path, target: Path) -> None:
    """Windows refuses while a virus scanner is reading a new file, so this waits for up to 13 s."""
    for attempt in range(7):
        try:
            path.replace(target)
            return
        except PermissionError:
            time.sleep(0.1 * 2**attempt)
    path.replace(target)


def run(
    command: Sequence[str | Path],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_line: Callable[[str], None] | None = None,
) -> tuple[bool, str]:
    """Whether the command succeeded, and all that it printed."""
    log.info("$ %s", " ".join(map(str, command)))
    lines = []
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        creationflags=NO_CONSOLE,
    ) as process:
        _running.add(process)
        for line in process.stdout or ():
            lines.append(line)
            log.info("%s", line.rstrip())
            if on_line:
                on_line(line.strip())
    _running.discard(process)
    return process.returncode == 0, "".join(lines).strip()


def in_parallel(function: Callable[[T], R], items: Iterable[T], at_once: int) -> list[R]:
    """An executor's threads would keep a stopped set-up open until each of their requests had timed out."""
    turns = threading.Semaphore(at_once)
    futures: dict[Future[R], T] = {Future(): item for item in items}

    def work(future: Future[R]) -> None:
        with turns:
            try:
                future.set_result(function(futures[future]))
            except Exception as error:
                future.set_exception(error)

    for future in futures:
        threading.Thread(target=work, args=(future,), daemon=True).start()
    while wait(futures, timeout=0.1).not_done:
        if _stopped.is_set():
            raise SetupError("Stopped.")
    return [future.result() for future in futures]


def stop_all() -> None:
    _stopped.set()
    for process in list(_running):
        process.terminate()


def say(text: str, done: float | None = None) -> None:
    """Reports in the terminal. Standard output is left to the command that runs after set-up."""
    log.info("%s", text)
    print(text if done is None else f"[{done:4.0%}] {text}", file=sys.stderr)


def format_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.0f} MB"

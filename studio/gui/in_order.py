"""Work that must be done one piece at a time and in order, however quickly it is asked for."""

from collections import deque
from collections.abc import Callable
from typing import Any

from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.worker import Lane, Task, Worker

Work = Callable[[Monitor], Any]


class InOrder:
    def __init__(self, worker: Worker, lane: Lane, on_error: Callable[[StudioError], Any]) -> None:
        self._worker = worker
        self._lane = lane
        self._on_error = on_error
        self._task: Task | None = None
        self._waiting: deque[tuple[Callable[[], Work], Callable[[Any], Any]]] = deque()

    @property
    def is_busy(self) -> bool:
        return self._task is not None

    def add(self, prepare: Callable[[], Work], on_done: Callable[[Any], Any]) -> None:
        """`prepare` is called on the window's thread, once all the earlier work is done."""
        self._waiting.append((prepare, on_done))
        self._next()

    def abandon(self) -> None:
        if self._task:
            self._task.abandon()
        self._task = None
        self._waiting.clear()

    def _next(self) -> None:
        if self._task or not self._waiting:
            return
        prepare, on_done = self._waiting.popleft()
        self._task = self._worker.submit(
            prepare(),
            on_done=lambda result: self._ended(on_done, result),
            on_error=lambda error: self._ended(self._on_error, error),
            lane=self._lane,
        )

    def _ended(self, tell: Callable[[Any], Any], outcome: Any) -> None:
        self._task = None
        tell(outcome)
        self._next()

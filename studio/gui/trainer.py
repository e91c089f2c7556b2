"""The run in progress, whichever screen is showing, and the queue behind it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from studio import jobs
from studio.config import RunConfig
from studio.errors import StudioError
from studio.events import Event, Monitor, Paused, Progress, RunStarted, Step
from studio.gui.worker import Task, Worker
from studio.jobs import queue
from studio.results.training import RunResult
from studio.runs.catalog import summarize
from studio.runs.folder import default_name
from studio.runs.history import RunHistory


@dataclass(frozen=True)
class _Loaded(Event):
    history: RunHistory


class Trainer(QObject):
    starting = Signal()  # before the job is queued: the moment to free memory
    changed = Signal()
    ended = Signal(object)  # the RunHistory

    def __init__(self, worker: Worker, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._worker = worker
        self.task: Task | None = None
        self.history: RunHistory | None = None
        self.progress: Progress | None = None  # what the job is doing when it is not taking steps
        self.failure: StudioError | None = None
        self.item: queue.QueuedRun | None = None
        self.working_queue = False

    def start(self, config: RunConfig) -> None:
        self._submit(RunHistory(config), lambda monitor: jobs.train(config, monitor))

    def resume(self, path: Path) -> None:
        def job(monitor: Monitor) -> RunResult:
            monitor.emit(_Loaded(RunHistory.load(path)))
            return jobs.resume(path, monitor)

        self._submit(RunHistory(path=path), job)

    def start_queue(self) -> None:
        """Works through the queue, once the run in progress has ended."""
        self.working_queue = self.task is not None or any(item.waiting for item in queue.items())
        if self.working_queue and not self.task:
            self._submit(RunHistory(), lambda monitor: queue.run_next(jobs.train, monitor))
        self.changed.emit()

    def hold_queue(self) -> None:
        self.working_queue = False
        self.changed.emit()

    def toggle_pause(self) -> None:
        if self.task:
            monitor = self.task.monitor
            (monitor.resume if monitor.paused else monitor.pause)()
            self.changed.emit()

    def stop(self) -> None:
        """Saves a checkpoint and ends the run. The queue waits too."""
        self.working_queue = False
        if self.task:
            self.task.cancel()
        self.changed.emit()

    @property
    def state(self) -> str:
        """The history's, or while the job runs: preparing, running, pausing, paused, judging or stopping."""
        assert self.history
        if self.task and self.task.monitor.cancelled:
            return "stopping"
        if self.task and self.task.monitor.paused and self.history.state != "paused":
            return "pausing"
        return self.history.state

    def _submit(self, history: RunHistory, job: Callable[[Monitor], RunResult | None]) -> None:
        assert not self.task
        self.starting.emit()
        history.state = "preparing"
        history.name = default_name(history.config) if history.config else "Run"
        self.history, self.failure, self.item = history, None, None
        self.progress = Progress("Starting the engine")
        self.task = self._worker.submit(
            job,
            on_event=self._event,
            on_done=lambda result: self._end(result.state if result else "cancelled"),
            on_error=self._failed,
            on_cancel=lambda: self._end("stopped" if self.history and self.history.path else "cancelled"),
        )
        self.changed.emit()

    def _event(self, event: Event) -> None:
        history = self.history
        assert history
        history.add(event)
        match event:
            case Step():
                self.progress = None
            case Progress():
                self.progress = event
                if history.state == "running" and self._has_result():
                    history.state = "judging"
            case Paused():
                history.state = "paused" if event.paused else "running"
            case RunStarted():
                history.state, history.name = "running", summarize(event.run_dir).name
            case _Loaded():
                self.history = event.history
                self.history.state, self.history.error = "preparing", ""
            case queue.Taken():
                self.item, history.name = event.item, event.item.name
                with suppress(StudioError):  # The job reports it.
                    history.config = RunConfig.parse(event.item.settings)
        self.changed.emit()

    def _failed(self, error: StudioError) -> None:
        assert self.history
        self.failure, self.history.error = error, str(error)
        if not (self.item or self.history.config or self.history.path):  # The queue itself cannot be run.
            self.working_queue = False
        with suppress(StudioError, OSError):
            # On a full disk the failure cannot be noted, and the same item would be tried for ever.
            if self.item in queue.items():
                self.working_queue = False
        self._end("finished" if self._has_result() else "failed")

    def _has_result(self) -> bool:
        return bool(self.history and self.history.path and (self.history.path / "artifact.json").exists())

    def _end(self, state: str) -> None:
        history = self.history
        assert history
        history.state, self.task, self.progress = state, None, None
        self.changed.emit()
        self.ended.emit(history)
        if self.working_queue and not self.task:
            self.start_queue()

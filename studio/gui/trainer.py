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
    record: RunHistory


class Trainer(QObject):
    starting = Signal()  # before the job is queued: the moment to free memory
    changed = Signal()
    ended = Signal(object)  # the Record

    def __init__(self, worker: Worker, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._worker = worker
        self.task: Task | None = None
        self.record: RunHistory | None = None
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
        """The record's, or while the job runs: preparing, running, pausing, paused, judging or stopping."""
        assert self.record
        if self.task and self.task.monitor.cancelled:
            return "stopping"
        if self.task and self.task.monitor.paused and self.record.state != "paused":
            return "pausing"
        return self.record.state

    def _submit(self, record: RunHistory, job: Callable[[Monitor], RunResult | None]) -> None:
        assert not self.task
        self.starting.emit()
        record.state = "preparing"
        record.name = default_name(record.config) if record.config else "Run"
        self.record, self.failure, self.item = record, None, None
        self.progress = Progress("Starting the engine")
        self.task = self._worker.submit(
            job,
            on_event=self._event,
            on_done=lambda result: self._end(result.state if result else "cancelled"),
            on_error=self._failed,
            on_cancel=lambda: self._end("stopped" if self.record and self.record.path else "cancelled"),
        )
        self.changed.emit()

    def _event(self, event: Event) -> None:
        record = self.record
        assert record
        record.add(event)
        match event:
            case Step():
                self.progress = None
            case Progress():
                self.progress = event
                if record.state == "running" and self._has_result():
                    record.state = "judging"
            case Paused():
                record.state = "paused" if event.paused else "running"
            case RunStarted():
                record.state, record.name = "running", summarize(event.run_dir).name
            case _Loaded():
                self.record = event.record
                self.record.state, self.record.error = "preparing", ""
            case queue.Taken():
                self.item, record.name = event.item, event.item.name
                with suppress(StudioError):  # The job reports it.
                    record.config = RunConfig.parse(event.item.settings)
        self.changed.emit()

    def _failed(self, error: StudioError) -> None:
        assert self.record
        self.failure, self.record.error = error, str(error)
        if not (self.item or self.record.config or self.record.path):  # The queue itself cannot be run.
            self.working_queue = False
        with suppress(StudioError, OSError):
            # On a full disk the failure cannot be noted, and the same item would be tried for ever.
            if self.item in queue.items():
                self.working_queue = False
        self._end("finished" if self._has_result() else "failed")

    def _has_result(self) -> bool:
        return bool(self.record and self.record.path and (self.record.path / "artifact.json").exists())

    def _end(self, state: str) -> None:
        record = self.record
        assert record
        record.state, self.task, self.progress = state, None, None
        self.changed.emit()
        self.ended.emit(record)
        if self.working_queue and not self.task:
            self.start_queue()

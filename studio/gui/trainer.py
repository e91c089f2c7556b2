"""The run in progress, whichever screen is showing, and the queue behind it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from studio.config import ResumeConfig, RunConfig
from studio.errors import StudioError
from studio.events import Event, HandedOver, Monitor, Paused, Progress, RunStarted, Step
from studio.gui.worker import Lane, Task, Worker
from studio.jobs import queue
from studio.jobs.job import Job
from studio.remote import machines
from studio.results.training import RunResult
from studio.runs.catalog import summarize
from studio.runs.folder import RunFolder, default_name
from studio.runs.history import RunHistory


def occupied() -> StudioError:
    return StudioError("Another run is training.", "Wait for it to end, or stop it first.")


def _train_next(item: queue.QueuedRun, monitor: Monitor) -> RunResult | None:
    return queue.run_next(lambda config, watched: Job("train", config)(watched), monitor, item)


def _follow(path: Path, monitor: Monitor) -> RunResult:
    from studio.jobs import remote_training

    return remote_training.follow(path, monitor)


def _placed(request: ResumeConfig, history: RunHistory) -> ResumeConfig:
    """With the machine named, the job can tell that it loads no weights here."""
    last = history.config.machine if history.config else None
    return (
        request.changed({"machine": last})
        if not request.machine and last and machines.find(last)
        else request
    )


class Trainer(QObject):
    starting = Signal()  # before a job that trains here is queued: the moment to free memory
    changed = Signal()
    ended = Signal(object)  # the RunHistory

    def __init__(self, worker: Worker, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self._worker = worker
        self.task: Task | None = None
        self.history: RunHistory | None = None
        self.progress: Progress | None = None  # what the job is doing when it is not taking steps
        self.request: ResumeConfig | None = None  # if the run is a resumed one
        self.has_begun = False  # whether the job has come as far as training
        self.handed_over: HandedOver | None = None  # once another machine has the run
        self.failure: StudioError | None = None
        self.item: queue.QueuedRun | None = None
        self.working_queue = False

    def start(self, config: RunConfig) -> None:
        self._begin(RunHistory(config))
        self._submit(Job("train", config))

    def resume(self, request: ResumeConfig) -> None:
        self._replay(Path(request.run_dir), request)

    def follow(self, path: Path) -> None:
        """Catches up with a run that was left on another machine."""
        self._replay(path, None)

    def start_queue(self) -> None:
        """Works through the queue, once the run in progress has ended."""
        item = None if self.task else queue.next_item()
        self.working_queue = bool(self.task or item)
        if item:
            self._begin(RunHistory())
            self._submit(partial(_train_next, item), Lane.SLOW if item.machine else Lane.WEIGHTS)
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

    def detach(self) -> None:
        """As `stop`, but a run on another machine goes on there."""
        self.working_queue = False
        if self.task:
            self.task.monitor.detach()
        self.changed.emit()

    @property
    def state(self) -> str:
        """The history's, or while the job runs: preparing, running, pausing, paused, judging, stopping or detaching."""
        assert self.history
        if self.task and self.task.monitor.detached and self.handed_over:
            return "detaching"
        if self.task and self.task.monitor.cancelled:
            return "stopping"
        if self.task and self.task.monitor.paused and self.history.state != "paused":
            return "pausing"
        return self.history.state

    def _begin(self, history: RunHistory, request: ResumeConfig | None = None) -> None:
        assert not self.task
        history.state = "preparing"
        history.name = default_name(history.config) if history.config else "Run"
        self.history = history
        self.request = request
        self.has_begun = False
        self.handed_over = None
        self.failure = None
        self.item = None
        self.progress = Progress("Starting the engine")

    def _replay(self, path: Path, request: ResumeConfig | None) -> None:
        def load(_: Monitor) -> tuple[RunHistory, ResumeConfig | None]:
            history = RunHistory.load(path)
            return history, request and _placed(request, history)

        self._begin(RunHistory(path=path), request)
        self.task = self._worker.submit(
            load,
            on_done=lambda loaded: self._replayed(*loaded),
            on_error=self._failed,
            on_cancel=self._cancelled,
            lane=Lane.QUICK,
        )
        self.changed.emit()

    def _replayed(self, history: RunHistory, request: ResumeConfig | None) -> None:
        assert self.task and history.path and history.config
        history.state = "preparing"
        history.error = ""
        self.history = history
        if self.task.monitor.cancelled:
            self._cancelled()
        elif request:
            history.config = history.config.changed({"machine": request.machine})
            self._submit(Job("resume", request))
        else:
            self._submit(partial(_follow, history.path), Lane.SLOW)

    def _submit(self, job: Callable[[Monitor], RunResult | None], lane: Lane = Lane.WEIGHTS) -> None:
        if job.loads_weights if isinstance(job, Job) else lane is Lane.WEIGHTS:
            self.starting.emit()
        self.task = self._worker.submit(
            job,
            on_event=self._event,
            on_done=lambda result: self._end(result.state if result else "cancelled"),
            on_error=self._failed,
            on_cancel=self._cancelled,
            lane=lane,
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
                self.progress = None
                history.state = "paused" if event.paused else "running"
            case HandedOver():
                self.handed_over = event
            case RunStarted():
                self.has_begun = True
                history.state = "running"
                history.name = summarize(event.run_dir).name
            case queue.Taken():
                self.item = event.item
                history.name = event.item.name
                with suppress(StudioError):  # The job reports it.
                    history.config = RunConfig.parse(event.item.settings)
        self.changed.emit()

    def _failed(self, error: StudioError) -> None:
        assert self.history
        self.failure = error
        self.history.error = str(error)
        if not (self.item or self.history.config or self.history.path):  # The queue itself cannot be run.
            self.working_queue = False
        with suppress(StudioError, OSError):
            # On a full disk the failure cannot be noted, and the same item would be tried for ever.
            if self.item in queue.items():
                self.working_queue = False
        self._end("finished" if self._has_result() else "failed")

    def _cancelled(self) -> None:
        assert self.history
        if self._has_result():  # Training it further had not begun.
            self._end("finished")
        else:
            self._end("stopped" if self.history.path else "cancelled")

    def _has_result(self) -> bool:
        assert self.history
        return bool(self.history.path and RunFolder(self.history.path).has_finished())

    def _end(self, state: str) -> None:
        history = self.history
        assert history
        path = self.handed_over.run_dir if self.handed_over else history.path
        if path and RunFolder(path).link.exists():
            history.path = path
            state = "detached"
            self.working_queue = False
        history.state = state
        self.task = None
        self.progress = None
        self.changed.emit()
        self.ended.emit(history)
        if self.working_queue and not self.task:
            self.start_queue()

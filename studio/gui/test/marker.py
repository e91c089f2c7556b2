"""Makes the user's corrections to a test's rows, one at a time and in order, and knows where they are kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from PySide6.QtCore import QObject, Signal

from studio.config import DataConfig
from studio.events import Monitor
from studio.gui.in_order import InOrder
from studio.gui.worker import Lane, Worker
from studio.jobs import corrections, drafts
from studio.results.scores import Correction, MarkedRow, TaskReport
from studio.runs.folder import RunFolder

Change = Callable[[TaskReport, Monitor], object]


@dataclass(frozen=True)
class Made:
    rows: dict[str, Correction] = field(default_factory=dict)  # by a row's key
    next_edits: str | None = None  # the file of edits that the next run would have, if it is a new one
    file_edits: str | None = None  # the same for the tested file
    is_read: bool = False  # Until then, nothing is known to be made or not.


def _new_edits(data: DataConfig) -> str | None:
    edits = drafts.corrected(data).edits
    return None if edits == data.edits else edits


def _made(report: TaskReport, monitor: Monitor) -> Made:
    return Made(
        corrections.made(report, monitor),
        _new_edits(RunFolder(report.run).config().data) if report.run else None,
        _new_edits(DataConfig.parse(report.data)) if report.data else None,
        is_read=True,
    )


class Marker(QObject):
    changed = Signal()
    failed = Signal(object)  # a StudioError

    def __init__(self, worker: Worker, parent: QObject) -> None:
        super().__init__(parent)
        self._work = InOrder(worker, Lane.SLOW, self.failed.emit)
        self._report: TaskReport | None = None
        self.made = Made()

    def follow(self, report: TaskReport) -> None:
        self._report = report
        self.made = Made()
        self.changed.emit()
        self._queue(lambda *_: None)

    def correct(self, row: MarkedRow, answer: str) -> None:
        self._queue(lambda report, monitor: corrections.correct_row(report, row, answer, monitor))

    def add(self, row: MarkedRow) -> None:
        self._queue(lambda report, monitor: corrections.add_row(report, row, monitor))

    def undo(self, row: MarkedRow) -> None:
        self._queue(lambda report, monitor: corrections.undo_row(report, row, monitor))

    def _queue(self, change: Change) -> None:
        report = self._report
        assert report

        def job(monitor: Monitor) -> Made:
            change(report, monitor)
            return _made(report, monitor)

        self._work.add(lambda: job, partial(self._done, report))

    def _done(self, report: TaskReport, made: Made) -> None:
        if report is self._report:
            self.made = made
            self.changed.emit()

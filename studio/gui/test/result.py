"""A test's result: the score above, where it goes wrong on the left, and its rows on the right."""

from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QSplitter, QWidget

from studio.data.answers import folded
from studio.data.rows import counted
from studio.gui import theme
from studio.gui.test.breakdown import Breakdown
from studio.gui.test.detail import RowDetail
from studio.gui.test.filters import Focus
from studio.gui.test.marker import Made, Marker
from studio.gui.test.rows import RowList
from studio.gui.test.summary import Summary
from studio.gui.widgets import Banner, Button, Label, ProgressPanel, column, reveal, row, set_tip
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.dialogs import choose_table
from studio.gui.worker import Lane, Worker
from studio.results.evaluation import Verdict
from studio.results.scores import Correction, TaskReport
from studio.scoring import table

_ORIGINS = {
    "split": "that the run held out",
    "validation file": "of the run's validation file",
    "file": "of the file",
}
_HEIGHTS = {
    "labels": [318, 154],
    "text": [240, 250],
    "facts": [190, 300],
}  # of the list, and of the row under it


def _split(orientation: Qt.Orientation, *parts: QWidget) -> QSplitter:
    splitter = QSplitter(orientation, childrenCollapsible=False, handleWidth=theme.GAP)
    for part in parts:
        splitter.addWidget(part)
    return splitter


def _note(correction: Correction) -> str:
    done = ["corrected"] * (correction.answer is not None) + ["added"] * correction.added
    return " and ".join(done).capitalize()


def _standing(report: TaskReport, made: Made) -> str:
    """Whether the score on show counts the corrections."""
    answers = _answers(made)
    is_changed = any(
        folded(answers.get(one.key, one.expected)) != folded(one.expected) for one in report.rows
    )
    if is_changed or answers.keys() - set(report.corrected):
        return "Test again to score with that. "
    return "The score counts that. " if answers else ""


def _answers(made: Made) -> dict[str, str]:
    return {key: one.answer for key, one in made.rows.items() if one.answer is not None}


def _outdated(report: TaskReport, made: Made) -> str:
    undone = set(report.corrected) - _answers(made).keys()
    if not (made.is_read and undone):
        return ""
    return f"This score counts {counted(len(undone), 'correction')} that you have taken back. Test again."


def _status(report: TaskReport, made: Made) -> str:
    counts = {
        "corrected": sum(one.answer is not None for one in made.rows.values()),
        "added to the next run": sum(one.added for one in made.rows.values()),
    }
    done = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    if done:
        return f"{done}. {_standing(report, made)}Your own files are unchanged."
    edited = ", with your earlier edits" if made.file_edits else ""
    return f"Measured on {counted(len(report.rows), 'row')} {_ORIGINS[report.origin]}{edited}."


class Result(QWidget):
    failed = Signal(object)  # a StudioError
    predict_requested = Signal()
    next_run_requested = Signal(object)  # a run folder

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.verdict: Verdict | None = None
        self._name = ""
        self.outdated = Banner()
        self.summary = Summary()
        self.breakdown = Breakdown()
        self.rows = RowList(worker)
        self.detail = RowDetail()
        self.marker = Marker(worker, self)
        self.saving = ProgressPanel(worker)
        self.status = Label(role="small", elide=True)
        self.folder_button = Button(
            "", self._reveal, role="quiet", icon="folder-open", tip="Show the edits' folder"
        )
        self.next_button = Button(
            "Next run…",
            lambda: self.next_run_requested.emit(Path(str(self.report.run))),
            icon="arrow-right",
            tip="Opens this run's settings, with your edits laid over its data.",
        )
        self.predict_button = Button("Answer a new sheet", self.predict_requested.emit, icon="table")
        self.save_button = Button(
            "Save rows…", self.save, icon="floppy-disk", tip="Saves the rows that are listed."
        )

        self._right = _split(Qt.Orientation.Vertical, self.rows, self.detail)
        self._right.setStretchFactor(0, 1)
        self._middle = _split(Qt.Orientation.Horizontal, self.breakdown, self._right)
        self._middle.setStretchFactor(0, 1)
        self._middle.setStretchFactor(1, 1)
        buttons = self.folder_button, self.next_button, self.predict_button, self.save_button
        bottom = row((self.status, 1), *buttons)
        column(self.outdated, self.summary, (self._middle, 1), self.saving, bottom, gap=10, on=self)
        self._connect()

    def _connect(self) -> None:
        self.summary.focused.connect(self._focus_from_summary)
        self.breakdown.focused.connect(self.rows.focus_on)
        self.rows.unfocused.connect(self.breakdown.let_go)
        self.rows.chosen.connect(self._show_row)
        self.detail.corrected.connect(self.marker.correct)
        self.detail.added.connect(self.marker.add)
        self.detail.undone.connect(self.marker.undo)
        self.marker.changed.connect(self._show_corrections)
        self.marker.failed.connect(self.failed)

    @property
    def report(self) -> TaskReport:
        assert self.verdict and self.verdict.report
        return self.verdict.report

    def show_verdict(self, verdict: Verdict | None, name: str, mistakes: bool) -> None:
        """`name` is that of the rows, for the file that they are saved in."""
        self.verdict = verdict
        self._name = name
        if not verdict:
            return
        self.summary.show_verdict(verdict)
        self.breakdown.show_verdict(verdict)
        self.rows.show_report(self.report, False if mistakes else None)
        self.marker.follow(self.report)
        has_labels = self.report.task.kind == "labels"
        self._middle.setSizes([452, 572] if has_labels else [380, 644])
        kind = "facts" if self.report.marks_facts else self.report.task.kind
        self._right.setSizes(_HEIGHTS.get(kind, [270, 200]))

    def save(self) -> None:
        if path := choose_table(self, "Save the rows", f"{self._name}-tested"):
            report = self.report
            rows = self.rows.listed
            corrections = self.marker.made.rows
            self.saving.run(
                lambda _: table.save(report, path, rows, corrections),
                "Saving",
                on_done=lambda _: self.status.setText(
                    f"Saved {counted(len(rows), 'row')} in {short_path(path)}"
                ),
                on_error=self.failed.emit,
                lane=Lane.SLOW,
            )

    def _focus_from_summary(self, focus: Focus) -> None:
        self.breakdown.let_go()
        self.rows.focus_on(focus)

    def _show_row(self, place: int | None) -> None:
        if self.verdict:
            self.save_button.setEnabled(place is not None)
            self.detail.show_row(self.report, place)
            self._show_state()

    def _show_state(self) -> None:
        one = self.detail.row
        self.detail.show_state(self.marker.made.rows.get(one.key if one else "", Correction()))

    def _show_corrections(self) -> None:
        if not self.verdict:
            return
        made = self.marker.made
        self.rows.show_notes({key: _note(correction) for key, correction in made.rows.items()})
        self.status.setText(_status(self.report, made))
        self.outdated.show_message(_outdated(self.report, made), "warning")
        files = dict.fromkeys(filter(None, (made.next_edits, made.file_edits)))
        set_tip(self.folder_button, "\n".join(["Show where the edits are kept:", *map(short_path, files)]))
        self.folder_button.setVisible(bool(made.rows))
        self.next_button.setVisible(bool(made.next_edits))
        self._show_state()

    def _reveal(self) -> None:
        made = self.marker.made
        reveal(Path(made.next_edits or made.file_edits or "").parent)

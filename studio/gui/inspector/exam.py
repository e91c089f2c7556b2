"""The exam's questions, each beside its passage, and a place to add one's own."""

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QDialog, QLineEdit, QWidget

from studio.config import DataConfig
from studio.data.rows import counted
from studio.events import Monitor
from studio.gui.source import SourceView
from studio.gui.widgets import Banner, Button, Label, ProgressPanel, ask, column, row, scrolling
from studio.gui.widgets.basics import one_line
from studio.gui.widgets.records import Column, RecordTable
from studio.gui.worker import Lane, Worker

if TYPE_CHECKING:
    from studio.data.exam import ExamRow

_SIZE = (980, 600)
_SOURCE_WIDTH = 290
_SHOWN_CHARS = 1000
_ABOUT = (
    "These are never trained on. The tuned model answers them, and questions in your own words test it best."
)
_COLUMNS: tuple[Column["ExamRow"], ...] = (
    Column("Line", 56, lambda one: str(one.line), attrgetter("line")),
    Column("Question", 0, lambda one: one_line(one.question)),
    Column("Answer", 0, lambda one: one_line(one.answer)),
    Column("By", 70, lambda one: "Model" if one.provenance.written_by_model else "You"),
)


class ExamDialog(QDialog):
    changed = Signal()  # The file has.

    def __init__(self, parent: QWidget, worker: Worker, data: DataConfig) -> None:
        super().__init__(parent)
        self.setWindowTitle("Whetstone")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._data = data
        self.title = Label("The exam", "heading")
        self.banner = Banner()
        self.progress = ProgressPanel(worker)
        self.table = RecordTable(
            _COLUMNS, attrgetter("line"), lambda one: f"{one.question}\n{one.answer}"[:1000], sort_by=0
        )
        self.table.setAccessibleName("Questions")
        self.table.setSelectionMode(RecordTable.SelectionMode.SingleSelection)
        self.table.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.table.verticalHeader().setDefaultSectionSize(30)
        self.source = SourceView()
        self.whole_question = Label(role="strong", wrap=True)
        self.whole_answer = Label(wrap=True)
        whole = column(self.whole_question, self.whole_answer, gap=2)
        self._beside = scrolling(column(whole, self.source, None))
        self._beside.setFixedWidth(_SOURCE_WIDTH)
        self.question = QLineEdit(placeholderText="A question of your own")
        self.answer = QLineEdit(placeholderText="Its answer, in a few words")
        for field in (self.question, self.answer):
            field.setAccessibleName(field.placeholderText())
            field.textChanged.connect(self._arrange)
        self.add_button = Button("Add", self._add, role="primary", icon="plus")
        self.add_button.setDefault(True)
        self.remove_button = Button("Remove", self._remove, icon="minus-circle")
        self.table.selected.connect(self._arrange)
        self.progress.running_changed.connect(self._arrange)
        column(
            column(self.title, Label(_ABOUT, "muted", wrap=True), gap=2),
            self.banner,
            (row((self.table, 1), self._beside, gap=14), 1),
            self.progress,
            row((self.question, 3), (self.answer, 2), self.add_button),
            row(self.remove_button, None, Button("Close", self.reject)),
            margin=22,
            gap=12,
            on=self,
        )
        self.resize(*_SIZE)
        self.finished.connect(self.progress.abandon)
        self.question.setFocus()
        self._run(None)

    def _add(self) -> None:
        question = self.question.text()
        answer = self.answer.text()

        def add(monitor: Monitor) -> None:
            from studio.data.exam import add_question

            add_question(self._data, question, answer, monitor)

        self._run(add, clears=True)

    def _remove(self) -> None:
        (chosen,) = self.table.chosen()

        def remove(monitor: Monitor) -> None:
            from studio.data.exam import remove_question

            remove_question(self._data, chosen, monitor)

        if ask(self, "Remove this question?", one_line(chosen.question), "Remove", danger=True):
            self._run(remove)

    def _run(self, change: Callable[[Monitor], None] | None, *, clears: bool = False) -> None:
        def job(monitor: Monitor) -> list["ExamRow"]:
            from studio.data.exam import exam_rows

            if change:
                change(monitor)
            return exam_rows(self._data, monitor)

        def done(rows: list["ExamRow"]) -> None:
            self.title.setText(f"The exam: {counted(len(rows), 'question')}")
            self.table.set_rows(rows)
            self._beside.setVisible(bool(rows))
            if clears:
                self.question.clear()
                self.answer.clear()
                self.question.setFocus()
            if clears or not self.table.chosen():
                self.table.selectRow(0)
            if change:
                self.changed.emit()
            self._arrange()

        self.banner.clear()
        self.progress.run(
            job, "Reading the exam", on_done=done, on_error=self.banner.show_error, lane=Lane.SLOW
        )

    def _arrange(self) -> None:
        is_idle = not self.progress.task
        chosen = self.table.chosen()
        self.add_button.setEnabled(
            is_idle and bool(self.question.text().strip() and self.answer.text().strip())
        )
        self.remove_button.setEnabled(is_idle and bool(chosen))
        for one in chosen:
            self.whole_question.setText(one.question[:_SHOWN_CHARS])
            self.whole_answer.setText(one.answer[:_SHOWN_CHARS])
            self.source.show_passage(one.provenance.source, one.provenance.source_text, one.answer)

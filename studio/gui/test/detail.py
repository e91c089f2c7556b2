"""The chosen row in full, and what can be done about it."""

from functools import partial

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtWidgets import QMenu, QWidget

from studio.gui.chat.text import TextBox
from studio.gui.source import SourceView
from studio.gui.test.differences import mark_differences
from studio.gui.test.filters import fault_of
from studio.gui.widgets import Button, Card, Label, column, row, scrolling
from studio.gui.widgets.basics import one_line
from studio.gui.widgets.dialogs import ask_passage
from studio.results.scores import Correction, MarkedRow, TaskReport

MAX_CHARACTERS = 20_000  # A longer text would take a while to lay out.
_BASELINE_CHARACTERS = 170
_REWRITE = "It takes the place of the expected answer from now on. Your own file is not changed."
_CALLS = (
    "Write each call on a line of its own. Any turns after the call are dropped, as they followed from it."
)


def _remarks(report: TaskReport, place: int) -> list[str]:
    one = report.rows[place]
    is_wrong_label = report.task.kind == "labels" and not one.right
    whose = "Teacher" if one.written_by_model else "Expected"
    remarks = [f"{whose}: {one_line(one.expected)}" if is_wrong_label else "", fault_of(one)]
    if one.unheld is not None:
        remarks.append(f"Answering freely: {one_line(one.unheld)}")
    for baseline in report.baselines:
        if place < len(baseline.answers):
            mark = baseline.marks[place] if report.marks_facts else None
            name = baseline.name if mark is None else f"{baseline.name} ({'right' if mark else 'wrong'})"
            remarks.append(f"{name}: {_brief(baseline.answers[place])}")
    if one.line is not None:
        remarks.append(f"Line {one.line:,} of the file")
    return list(filter(None, remarks))


def _brief(answer: str) -> str:
    """A base model often rambles, and would crowd out the row itself."""
    line = one_line(answer)
    return line if len(line) <= _BASELINE_CHARACTERS else f"{line[:_BASELINE_CHARACTERS]}…"


def _is_whole(one: MarkedRow) -> bool:
    """An answer that was cut off ends in an ellipsis."""
    return bool(one.answer) and one.valid is not False and not one.answer.endswith(" …")


class RowDetail(Card):
    corrected = Signal(object, str)  # a MarkedRow, and the answer that it should expect
    added = Signal(object)  # a MarkedRow
    undone = Signal(object)

    def __init__(self) -> None:
        self._report: TaskReport | None = None
        self.row: MarkedRow | None = None
        self._corrected: str | None = None
        self._typed: dict[str, str] = {}  # by a row's key, so that an answer that is refused can be mended
        self.prompt = TextBox()
        self.answer = TextBox()
        self.expected = TextBox()
        self.correction = Label(role="strong", elide=True)
        self.remarks = Label(role="small", wrap=True, selectable=True)
        sides = [
            (column(Label(name, "small"), box, None, gap=1), 1)
            for name, box in (("Answer", self.answer), ("Expected", self.expected))
        ]
        self._answers = QWidget()
        row(*sides, gap=16, on=self._answers)
        self.source = SourceView()
        self._text = scrolling(
            column(self.prompt, self.correction, self._answers, self.remarks, self.source, None, gap=6)
        )
        self._text.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # so that the keyboard can scroll it
        self.accept_button = Button("The model is right", self._accept, icon="check")
        self.other_button = Button("", self._choose_other)
        self.add_button = Button(
            "Add to next run",
            lambda: self.added.emit(self.row),
            icon="plus",
            tip="The next run trains on this row, with its expected answer.",
        )
        self.undo_button = Button("Undo", lambda: self.undone.emit(self.row), icon="arrow-counter-clockwise")
        self.state = Label(role="small", elide=True)
        self.state.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self._buttons = self.accept_button, self.other_button, self.add_button, self.undo_button
        super().__init__((self._text, 1), row(*self._buttons[:3], (self.state, 1), self.undo_button), gap=6)
        self.body.setContentsMargins(14, 10, 10, 10)

    def show_row(self, report: TaskReport, place: int | None) -> None:
        self._report = report
        self.row = one = None if place is None else report.rows[place]
        has_labels = report.task.kind == "labels"
        self.prompt.setPlainText(one.prompt[:MAX_CHARACTERS] if one else "No row is chosen.")
        self.answer.setPlainText(one.answer[:MAX_CHARACTERS] if one else "")
        self.expected.setPlainText(one.expected[:MAX_CHARACTERS] if one else "")
        for box in (self.answer, self.expected):
            box.setExtraSelections([])
        if one and one.fields and not one.right:
            mark_differences(self.answer, self.expected)
        self._answers.setVisible(bool(one) and not has_labels)  # A label needs only a line.
        self.remarks.setText("" if place is None else "\n".join(_remarks(report, place)))
        self.source.show_passage(*((one.source, one.passage, one.expected) if one else ("", "", "")))
        self.other_button.set(
            *(("Another label", "caret-down") if has_labels else ("Rewrite…", "pencil-simple"))
        )
        self._text.verticalScrollBar().setValue(0)

    def show_state(self, correction: Correction) -> None:
        self._corrected = answer = correction.answer
        report = self._report
        one = self.row
        can_correct = bool(report and one and report.can_correct)
        self.accept_button.setVisible(bool(can_correct and one and not one.right and _is_whole(one)))
        self.accept_button.setEnabled(bool(one and answer != one.answer))
        self.other_button.setVisible(can_correct)
        self.add_button.setVisible(bool(report and one and report.can_add))
        self.add_button.setEnabled(not correction.added)
        self.undo_button.setVisible(answer is not None or correction.added)
        self.correction.setText(f"Corrected to: {one_line(answer or '')}")
        self.correction.setVisible(answer is not None)
        is_in_data = bool(one and report and report.origin == "split" and answer is None)
        self.state.setText("Held out from the run's data" if is_in_data else "")

    def label_menu(self) -> QMenu:
        assert self._report
        menu = QMenu(self)
        for label in sorted(self._report.task.labels, key=str.casefold):
            menu.addAction(one_line(label).replace("&", "&&"), partial(self.corrected.emit, self.row, label))
        return menu

    def _accept(self) -> None:
        assert self.row
        self.corrected.emit(self.row, self.row.answer)

    def _choose_other(self) -> None:
        assert self._report and self.row
        one = self.row
        if self._report.task.kind == "labels":
            menu = self.label_menu()
            menu.exec(self.other_button.mapToGlobal(QPoint(0, self.other_button.height() + 4)))
            menu.deleteLater()
            return
        text = f"{_REWRITE} {_CALLS}" if self._report.task.kind == "tools" else _REWRITE
        start = self._typed.get(one.key) or self._corrected or one.expected
        if answer := ask_passage(self, "The right answer", text, "Correct the row", start):
            self._typed[one.key] = answer
            self.corrected.emit(one, answer)

"""Every tested row with its mark. Only those in view are drawn, and filtering is done off the window's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QRect, Qt, Signal
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import (
    QHeaderView,
    QLineEdit,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from studio.data.rows import counted
from studio.gui import theme
from studio.gui.test.filters import Focus, RowFilter, fault_of, shared_opening, strength_text
from studio.gui.verdict.answers import MARKS
from studio.gui.widgets import Button, Combo, Label, column, row
from studio.gui.widgets.basics import one_line
from studio.gui.widgets.panels import style_table
from studio.gui.widgets.records import Index
from studio.gui.worker import Lane, Task, Worker
from studio.results.scores import MarkedRow, TaskReport

Align = Qt.AlignmentFlag
ROW_HEIGHT = 46
_TABS = {None: "All", False: "Wrong", True: "Right"}
_AGREEMENT_TABS = {None: "All", False: "Differ", True: "Agree"}


class _Rows(QAbstractTableModel):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.rows: Sequence[MarkedRow] = ()
        self.places: list[int] = []  # in `rows`, of those that are listed
        self.opening = 0  # the characters that all prompts start with, which are left out
        self.notes: Mapping[str, str] = {}  # by a row's key, what the user has done with it

    def rowCount(self, parent: Index | None = None) -> int:
        return len(self.places)

    def columnCount(self, parent: Index | None = None) -> int:
        return 1

    def at(self, index: Index) -> MarkedRow:
        return self.rows[self.places[index.row()]]

    def prompt(self, index: Index) -> str:
        text = self.at(index).prompt
        return f"… {text[self.opening :]}" if self.opening else text

    def data(self, index: Index, role: int = 0) -> Any:
        if role != Qt.ItemDataRole.AccessibleTextRole:
            return None
        one = self.at(index)
        prompt, answer, expected = map(one_line, (self.prompt(index), one.answer, one.expected))
        return f"{MARKS[one.right][2]} {prompt} Answer: {answer} Expected: {expected}".strip()


class _Line(QStyledItemDelegate):
    """The prompt, and under it the answer and what was expected."""

    def __init__(self, rows: _Rows) -> None:
        super().__init__(rows)
        self._rows = rows

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        super().paint(painter, option, index)
        one = self._rows.at(index)
        area = option.rect
        upper = QRect(area.left() + 38, area.top() + 5, area.width() - 50, 19)
        lower = upper.translated(0, 17)
        picture, tint, _ = MARKS[one.right]
        painter.save()
        if option.state & QStyle.StateFlag.State_HasFocus:
            painter.fillRect(area.left(), area.top(), 2, area.height() - 1, theme.colour("accent"))
        theme.icon(picture, tint).paint(painter, area.left() + 12, area.center().y() - 8, 16, 16)
        font = painter.font()
        font.setPixelSize(12)
        painter.setFont(font)
        upper = _write(painter, upper, strength_text(one), "muted", Align.AlignRight)
        lower = _write(painter, lower, self._rows.notes.get(one.key, ""), "accent", Align.AlignRight)
        if one.right:
            _write(painter, lower, one.answer, "muted")
        elif one.fields and one.note:  # Two long objects cut short would look the same.
            _write(painter, lower, fault_of(one), "error")
        else:
            lower = _write(painter, lower, "said", "muted")
            lower = _write(
                painter, lower, one.answer or "nothing", "error" if one.right is False else "text", most=0.5
            )
            lower = _write(painter, lower.adjusted(6, 0, 0, 0), "expected", "muted")
            _write(painter, lower, one.expected, "text")
        painter.setFont(option.font)
        _write(painter, upper, self._rows.prompt(index), "text")
        painter.restore()


def _write(
    painter: QPainter,
    area: QRect,
    text: str,
    tint: str,
    side: Qt.AlignmentFlag = Align.AlignLeft,
    most: float = 1,
) -> QRect:
    """Draws one line of plain text at one side of `area`, and returns what is left of that."""
    metrics = painter.fontMetrics()
    text = metrics.elidedText(one_line(text), Qt.TextElideMode.ElideRight, int(area.width() * most))
    painter.setPen(theme.colour(tint))
    painter.drawText(area, side | Align.AlignVCenter, text)
    used = metrics.horizontalAdvance(text) + 5 if text else 0
    return area.adjusted(used, 0, 0, 0) if side == Align.AlignLeft else area.adjusted(0, 0, -used, 0)


class RowList(QWidget):
    chosen = Signal(object)  # a place in the report's rows, or None
    unfocused = Signal()

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._task: Task | None = None
        self.filter = RowFilter()
        self.marks = {
            right: Button(name, partial(self.show_only, right), role="step") for right, name in _TABS.items()
        }
        for button in self.marks.values():
            button.setCheckable(True)
        self.search = QLineEdit(placeholderText="Search", clearButtonEnabled=True)
        self.search.setAccessibleName("Search the rows")
        self.search.textChanged.connect(lambda text: self._change(search=text))
        self.order = Combo()
        self.order.setAccessibleName("Order")
        self.order.setFixedWidth(144)
        self.order.changed.connect(lambda: self._change(order=self.order.value()))
        self.focus_label = Label(role="strong", elide=True)
        self.unfocus_button = Button("Show all", self._show_all, role="link")
        self._focus_line = QWidget()
        row((self.focus_label, 1), self.unfocus_button, on=self._focus_line).setContentsMargins(4, 0, 4, 0)

        self.table = QTableView()
        self.model = _Rows(self.table)
        self.table.setModel(self.model)
        self.table.setItemDelegate(_Line(self.model))
        self.table.setAccessibleName("Rows")
        style_table(self.table)
        self.table.horizontalHeader().hide()
        self.table.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.table.verticalHeader().setDefaultSectionSize(ROW_HEIGHT)
        self.table.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.table.selectionModel().currentChanged.connect(self._moved)
        tools = row(row(*self.marks.values(), gap=0), (self.search, 1), self.order)
        column(tools, self._focus_line, (self.table, 1), gap=8, on=self)

    @property
    def listed(self) -> list[MarkedRow]:
        return [self.model.rows[place] for place in self.model.places]

    def show_report(self, report: TaskReport, right: bool | None = None) -> None:
        accuracy = report.scores.accuracy
        counts: dict[bool | None, int] = {None: len(report.rows)}
        if accuracy:
            counts |= {False: accuracy.total - accuracy.count, True: accuracy.count}
        tabs = _AGREEMENT_TABS if report.is_agreement else _TABS
        for mark, button in self.marks.items():
            button.set(f"{tabs[mark]}  {counts.get(mark, 0):,}")
            button.setVisible(mark in counts)
        first = report.rows[0]
        orders = {
            "mistakes": "Mistakes first" if accuracy else "",
            "weakest": "Least sure"
            if first.confidence is not None
            else "Least overlap" * (first.overlap is not None),
            "file": "As in the file" if first.line is not None else "",
        }
        self.order.set_choices({key: title for key, title in orders.items() if title})
        self.order.setVisible(self.order.count() > 1)
        self._list(report.rows, [])
        self.model.opening = shared_opening(report.rows)
        self.search.clear()
        self._change(right=right if accuracy else None, focus=None, order=self.order.value() or "mistakes")

    def show_notes(self, notes: Mapping[str, str]) -> None:
        self.model.notes = notes
        self.table.viewport().update()

    def show_only(self, right: bool | None) -> None:
        self._change(right=right, focus=None)
        self.unfocused.emit()

    def focus_on(self, focus: Focus) -> None:
        self._change(right=None, focus=focus)

    def _show_all(self) -> None:
        self.search.clear()
        self.show_only(None)

    def _change(self, **changes: Any) -> None:
        self.filter = wanted = replace(self.filter, **changes)
        for mark, button in self.marks.items():
            button.setChecked(mark is wanted.right and not wanted.focus)
        if self._task:
            self._task.abandon()
        rows = self.model.rows
        self._task = self._worker.submit(
            lambda _: wanted.places(rows), on_done=partial(self._list, rows), lane=Lane.QUICK
        )

    def _list(self, rows: Sequence[MarkedRow], places: list[int]) -> None:
        self.model.beginResetModel()
        self.model.rows = rows
        self.model.places = places
        self.model.endResetModel()
        focus = self.filter.focus
        reasons = [
            one_line(focus.title) if focus else "",
            "with those words" if self.filter.search.strip() else "",
        ]
        self.focus_label.setText(f"{counted(len(places), 'row')}: {', '.join(filter(None, reasons))}")
        self._focus_line.setVisible(any(reasons))
        if places:
            self.table.selectRow(0)
        else:
            self.chosen.emit(None)

    def _moved(self, index: Index) -> None:
        self.chosen.emit(self.model.places[index.row()] if index.isValid() else None)

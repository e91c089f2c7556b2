"""What can be done to the rows: by button, by key, and from the table's menu."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from PySide6.QtCore import QModelIndex, QObject, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QWidget

from studio.data.rows import Fault
from studio.gui.inspector.browser import RowsBrowser
from studio.gui.inspector.editor import RowEditor, blank_row, editable_row
from studio.gui.inspector.mender import Mender
from studio.gui.widgets import Button, row

if TYPE_CHECKING:
    from studio.data.dataset import Dataset

Keys = QKeySequence.StandardKey


class RowActions(QObject):
    def __init__(self, inspector: QWidget, browser: RowsBrowser, mender: Mender) -> None:
        super().__init__(inspector)
        self._inspector = inspector
        self._browser = browser
        self._mender = mender
        self.editor: RowEditor | None = None
        table = browser.table
        self.edit = _action(table, "Edit the row…", self._edit_row, "Return", "Enter")
        self.edit_answer = _action(table, "Edit the answer", self._edit_answer, "F2")
        self.toggle = _action(table, "Leave out", self._toggle, "Del", "Backspace")
        self.revert = _action(table, "Revert to the file", self._revert)
        self.add = _action(inspector, "Add an example", self._add, Keys.New)
        self.undo = _action(inspector, "Undo", mender.undo, Keys.Undo)
        self.redo = _action(inspector, "Redo", mender.redo, Keys.Redo)
        for action in (self.add, self.undo, self.redo):
            action.setShortcutContext(
                Qt.ShortcutContext.WindowShortcut
            )  # A click on a button takes no focus.
        self.buttons = {
            self.edit: _button(self.edit, "Edit", "pencil-simple"),
            self.toggle: _button(self.toggle, "Leave out", "minus-circle"),
            self.add: _button(self.add, "Add", "plus"),
            self.undo: _button(self.undo, "", "arrow-u-up-left"),
            self.redo: _button(self.redo, "", "arrow-u-up-right"),
        }
        self.toolbar = [self.buttons[action] for action in (self.add, self.undo, self.redo)]
        browser.example.heading.addLayout(row(self.buttons[self.edit], self.buttons[self.toggle], gap=0))
        table.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        table.doubleClicked.connect(self._edit_cell)
        browser.rows.typed.connect(lambda number, cells: mender.change(self._dataset, number, cells))
        browser.selected.connect(self.refresh)
        self.refresh()

    @property
    def _dataset(self) -> "Dataset":
        assert self._browser.inspection
        return self._browser.inspection.dataset

    def refresh(self) -> None:
        inspection = self._browser.inspection
        rows = self._browser.table.selected_rows() if inspection else np.empty(0, int)
        restores = bool(len(rows)) and self._are_out(rows)
        enabled = {
            self.edit: len(rows) == 1,
            self.edit_answer: len(rows) == 1,
            self.toggle: len(rows) > 0,
            self.revert: len(rows) > 0 and len(self._edited(rows)) > 0,
            self.add: bool(
                inspection and inspection.dataset.about["complete"]
            ),  # It would follow the last row.
            self.undo: self._mender.can_undo,
            self.redo: self._mender.can_redo,
        }
        for action, state in enabled.items():
            action.setEnabled(state)
        for action, button in self.buttons.items():
            button.setEnabled(action.isEnabled())
            button.setVisible(inspection is not None)
        text = ("Restore" if restores else "Leave out") + (f" {len(rows):,} rows" if len(rows) > 1 else "")
        self.toggle.setText(text)
        self.buttons[self.toggle].set(text, "arrow-counter-clockwise" if restores else "minus-circle")
        self.buttons[self.toggle].setAccessibleName(text)

    def _are_out(self, rows: np.ndarray) -> bool:
        faults = self._dataset.faults[rows]
        return bool(((faults == Fault.LEFT_OUT) | (faults == Fault.FILTERED)).all())

    def _edited(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.isin(rows, list(self._dataset.applied))]

    def _toggle(self) -> None:
        rows = self._browser.table.selected_rows()
        if self._are_out(rows):
            by_user = self._dataset.faults[rows] == Fault.LEFT_OUT
            self._mender.restore(self._dataset, rows[by_user], rows[~by_user])
        else:
            self._mender.leave_out(self._dataset, rows)

    def _revert(self) -> None:
        rows = self._edited(self._browser.table.selected_rows())
        self._mender.revert([self._dataset.applied[number] for number in rows.tolist()])

    def _edit_answer(self) -> None:
        self._edit_cell(
            self._browser.table.currentIndex().siblingAtColumn(self._browser.rows.last_text_column)
        )

    def _edit_cell(self, index: QModelIndex) -> None:
        """In the table itself, if the cell is one short line of the file."""
        if self._browser.rows.plain_cell(index):
            self._browser.table.edit(index)
        elif self._browser.inspection:
            self._edit_row(index.data() if 0 < index.column() <= self._browser.rows.last_text_column else "")

    def _edit_row(self, text: str = "") -> None:
        inspection = self._browser.inspection
        rows = self._browser.table.selected_rows()
        if not inspection or len(rows) != 1:
            return
        dataset = inspection.dataset
        number = int(rows[0])
        remark = inspection.selection.remark(number)
        if not dataset.cells(number):
            remark += f"\n{dataset.record(number)['row'][:300]}"
        cells = editable_row(dataset, number)
        lacking = {name: cells[name] for name in cells.keys() - dataset.cells(number).keys()}
        title = self._browser.example.title.text()
        self.editor = RowEditor(self._inspector, title, "Save", cells, self._browser.rows.labels(), remark)
        self.editor.typed.connect(lambda typed: self._mender.change(dataset, number, lacking | typed))
        self.editor.start_at(text)

    def _add(self) -> None:
        cells = blank_row(self._dataset)
        self.editor = RowEditor(self._inspector, "A new example", "Add", cells, self._browser.rows.labels())
        self.editor.typed.connect(lambda typed: self._mender.add(cells | typed))
        self.editor.start_at("")


def _action(widget: QWidget, text: str, act: Callable[[], Any], *keys: str | Keys) -> QAction:
    action = QAction(text, widget)
    for key in keys:
        more = [QKeySequence(key)] if isinstance(key, str) else QKeySequence.keyBindings(key)
        action.setShortcuts(action.shortcuts() + more)
    action.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
    action.setShortcutVisibleInContextMenu(True)
    action.triggered.connect(lambda: act())
    widget.addAction(action)
    return action


def _button(action: QAction, text: str, icon: str) -> Button:
    keys = action.shortcut().toString(QKeySequence.SequenceFormat.NativeText)
    tip = keys if text == action.text() else f"{action.text().removesuffix('…')} ({keys})"
    return Button(text, action.trigger, role="quiet", icon=icon, tip=tip)

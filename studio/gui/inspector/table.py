"""The table of rows. It reads only those on the screen, so millions scroll like a dozen."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PySide6.QtCore import (
    QAbstractTableModel,
    QItemSelectionModel,
    QModelIndex,
    QObject,
    QPersistentModelIndex,
    Qt,
    Signal,
)
from PySide6.QtGui import QFont
from PySide6.QtWidgets import (
    QAbstractItemDelegate,
    QHeaderView,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from studio.data.rows import Fault
from studio.gui import theme
from studio.gui.inspector.label_box import LabelBox
from studio.gui.widgets.basics import as_tip
from studio.gui.widgets.panels import style_table

if TYPE_CHECKING:
    from studio.data.inspection import Inspection

Index = QModelIndex | QPersistentModelIndex
Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_FLAGS = Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable | Qt.ItemFlag.ItemIsEditable
_TEXTS = {"text": ["Text"], "pairs": ["Prompt", "Chosen"], "conversations": ["Prompt", "Answer"]}
_ICONS = {"changed": "pencil-simple", "added": "plus-circle", "restored": "arrow-counter-clockwise"}
_LINE_CHARS = 80
_LABEL_ICONS = 56  # the room that they take in its editor
_ONLY_ITS_ROW = QItemSelectionModel.SelectionFlag.ClearAndSelect | QItemSelectionModel.SelectionFlag.Rows


class RowsModel(QAbstractTableModel):
    """`rows` has the dataset's row for each line of the table."""

    typed = Signal(int, object)  # a row, and its changed cells

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.rows: np.ndarray = np.empty(0, int)
        self.headers: list[str] = []
        self.inspection: Inspection | None = None
        self._cells: Callable[[int], Sequence[str]] = lambda row: ()

    def show(
        self,
        inspection: "Inspection | None",
        headers: list[str],
        rows: np.ndarray,
        cells: Callable[[int], Any],
    ) -> bool:
        """Whether the table has other lines now. If not, its selection and any open editor stay."""
        is_other = headers != self.headers or not np.array_equal(rows, self.rows)
        if is_other:
            self.beginResetModel()
        self.inspection = inspection
        self.headers = headers
        self.rows = rows
        self._cells = functools.lru_cache(512)(cells)
        if is_other:
            self.endResetModel()
        return is_other

    @property
    def last_text_column(self) -> int:
        return len(_TEXTS[self.inspection.dataset.kind]) if self.inspection else 0

    def plain_cell(self, index: Index) -> tuple[str, str] | None:
        """The column and the text of the file's cell that is shown here, if it is one short line."""
        if not self.inspection or not 0 < index.column() <= self.last_text_column:
            return None
        name = self.inspection.plain_columns()[index.column() - 1] or ""
        text = self.inspection.dataset.cells(int(self.rows[index.row()])).get(name)
        is_line = isinstance(text, str) and len(text) <= _LINE_CHARS and text.isprintable()
        return (name, str(text)) if is_line else None

    def labels(self) -> dict[str, list[str]]:
        """Those of a labels task, under the name of the column that holds the answer."""
        if not self.inspection:
            return {}
        name = self.inspection.plain_columns()[1] or self.inspection.report.mapping.get("messages")
        labels = list(self.inspection.selection.label_counts())  # Commonest first leaves the typos last.
        return {name: labels} if name and labels else {}

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.headers)

    def flags(self, index: Index) -> Qt.ItemFlag:
        return _FLAGS

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Role.DisplayRole) -> Any:
        wanted = orientation == Qt.Orientation.Horizontal and role == Role.DisplayRole
        return self.headers[section] if wanted and section < len(self.headers) else None

    def setData(self, index: Index, value: Any, role: int = Role.EditRole) -> bool:
        if (cell := self.plain_cell(index)) and value != cell[1]:
            self.typed.emit(int(self.rows[index.row()]), {cell[0]: value})
        return True

    def data(self, index: Index, role: int = Role.DisplayRole) -> Any:
        row = int(self.rows[index.row()])
        inspection = self.inspection
        if role == Role.DisplayRole:
            return self._cells(row)[index.column()]
        if inspection is None:
            return None
        kept = inspection.selection.kept[row]
        if role == Role.EditRole:
            return (self.plain_cell(index) or ("", ""))[1]
        if role == Role.ToolTipRole:
            return as_tip(inspection.selection.remark(row) or self._cells(row)[index.column()])
        if role == Role.ForegroundRole and (index.column() == 0 or not kept):
            return theme.colour("muted")
        if role == Role.FontRole and index.column() and inspection.state(row) == "left out":
            font = QFont()
            font.setStrikeOut(True)
            return font
        if role == Role.DecorationRole and index.column() == 0:
            state = inspection.state(row)
            if inspection.dataset.faults[row] in (Fault.LEFT_OUT, Fault.FILTERED):
                return theme.icon("minus-circle", "muted")
            if inspection.doubtful[row]:
                return theme.icon("warning", "warning") if kept else theme.icon("x-circle", "error")
            return theme.icon(_ICONS[state], "accent") if state else None
        return None


class _Cells(QStyledItemDelegate):
    def __init__(self, rows: RowsModel) -> None:
        super().__init__(rows)
        self._rows = rows

    def createEditor(self, parent: QWidget, option: QStyleOptionViewItem, index: Index) -> QWidget:
        cell = self._rows.plain_cell(index)
        if not (labels := cell and self._rows.labels().get(cell[0])):
            return super().createEditor(parent, option, index)
        box = LabelBox(labels, parent)
        box.chosen.connect(lambda: self._finish(box))
        return box

    def _finish(self, box: LabelBox) -> None:
        self.commitData.emit(box)
        self.closeEditor.emit(box)

    def updateEditorGeometry(self, editor: QWidget, option: QStyleOptionViewItem, index: Index) -> None:
        icons = _LABEL_ICONS if isinstance(editor, LabelBox) else 0
        editor.setGeometry(option.rect.adjusted(2 - icons, -2, 0, 2))  # A field is taller than a row.


class RowsTable(QTableView):
    typing_ended = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.rows = RowsModel(self)
        self.setAccessibleName("Rows")
        self.setModel(self.rows)
        self.setSelectionMode(QTableView.SelectionMode.ExtendedSelection)
        self.setItemDelegate(_Cells(self.rows))
        style_table(self)
        self.verticalHeader().setDefaultSectionSize(28)
        # Sharing the table's, the header would ask after every selected row each time that it is drawn.
        self.horizontalHeader().setSelectionModel(QItemSelectionModel(self.rows, self))
        self.horizontalHeader().setSectionsClickable(False)

    @property
    def is_typed_in(self) -> bool:
        return self.state() == QTableView.State.EditingState

    def closeEditor(self, editor: QWidget, hint: QAbstractItemDelegate.EndEditHint) -> None:
        super().closeEditor(editor, hint)
        if not self.is_typed_in:  # Tab goes on to the next cell.
            self.typing_ended.emit()

    def current_row(self) -> int | None:
        line = self.currentIndex().row()
        return int(self.rows.rows[line]) if line >= 0 else None

    def selected_rows(self) -> np.ndarray:
        chosen = np.zeros(len(self.rows.rows), bool)
        for stretch in self.selectionModel().selection().toList():
            chosen[stretch.top() : stretch.bottom() + 1] = True
        return self.rows.rows[chosen]

    def select_current(self) -> None:
        self.selectionModel().select(self.currentIndex(), _ONLY_ITS_ROW)

    def show_cells(self, headers: list[str], cells: list[list[str]]) -> None:
        self.rows.show(
            None, headers, np.arange(len(cells)), lambda row: [" ".join(c.split()) for c in cells[row]]
        )
        self._size_columns({})

    def show_rows(self, inspection: "Inspection", rows: np.ndarray, current: int | None) -> None:
        """Without a `current` row, the table stays where it is."""
        dataset = inspection.dataset
        lengths = inspection.selection.lengths
        texts = _TEXTS[dataset.kind]

        def cells(row: int) -> list[str]:
            tokens = [] if lengths is None else [f"{lengths[row]:,}" if lengths[row] else ""]
            line = "New" if dataset.is_added(row) else str(dataset.place(row)[1])
            return [line, *inspection.summary(row)[: len(texts)], *tokens]

        wanted = (self.current_row() or 0) if current is None else current
        above = self.currentIndex().row() - self.verticalScrollBar().value()
        headers = ["Line", *texts, *(["Tokens"] if lengths is not None else [])]
        is_other = self.rows.show(inspection, headers, rows, cells)
        widths = {"Line": 70 + 8 * len(str(len(dataset))), "Tokens": 68}
        if labels := inspection.report.labels:
            widest = self.fontMetrics().horizontalAdvance(max(labels, key=len))
            widths["Answer"] = min(max(widest + 32, 120), 260)
        self._size_columns(widths)
        if len(rows) and (is_other or current is not None):
            line = min(int(rows.searchsorted(rows.dtype.type(wanted))), len(rows) - 1)
            self.updateGeometries()
            self.verticalScrollBar().setValue(line - max(above, 0))
            self.selectionModel().setCurrentIndex(self.rows.index(line, 0), _ONLY_ITS_ROW)

    def _size_columns(self, widths: dict[str, int]) -> None:
        header = self.horizontalHeader()
        for number, title in enumerate(self.rows.headers):
            mode = QHeaderView.ResizeMode.Fixed if title in widths else QHeaderView.ResizeMode.Stretch
            header.setSectionResizeMode(number, mode)
            if title in widths:
                header.resizeSection(number, widths[title])
        self.viewport().update()

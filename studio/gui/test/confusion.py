"""The confusion matrix: a row for each expected label, and a column for each answer."""

from collections.abc import Mapping
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QEvent, QModelIndex, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QFontMetrics, QPainter, QPalette, QPen, QResizeEvent
from PySide6.QtWidgets import (
    QHeaderView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTableView,
    QWidget,
)

from studio.data.rows import counted
from studio.gui import theme
from studio.gui.test import filters
from studio.gui.widgets import Label, column
from studio.gui.widgets.basics import as_tip, one_line
from studio.gui.widgets.records import Index
from studio.results.scores import TaskScores

Role = Qt.ItemDataRole
Align = Qt.AlignmentFlag
Counts = Mapping[str, Mapping[str, int]]
FEW_LABELS = 10  # as many as are in view at once
_CELL = (24, 132)  # the least and the most, in pixels
_NAMED_COLUMN = 72  # the width from which the start of a label is worth showing
_NAME_PIXELS = 12
_NUMBER = 22  # the room for a label's number
_HINT = "Choose a cell to see its rows."


def arranged(scores: TaskScores) -> list[str]:
    """Where there are too many labels to see at once, those most often mixed up come first, side by side."""
    counts = scores.confusion
    cells = [(expected, answer) for expected, answers in counts.items() for answer in answers]
    labels = [one.label for one in scores.labels] + [label for cell in cells for label in cell]
    mistakes = sorted(
        (cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -counts[cell[0]][cell[1]]
    )
    first = [label for cell in mistakes for label in cell] if len(set(labels)) > FEW_LABELS else []
    return list(dict.fromkeys(first + labels))


class _Cells(QAbstractTableModel):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.labels: list[str] = []
        self.counts: Counts = {}

    def rowCount(self, parent: Index | None = None) -> int:
        return len(self.labels)

    def columnCount(self, parent: Index | None = None) -> int:
        return len(self.labels)

    def cell(self, index: Index) -> tuple[str, str]:
        return self.labels[index.row()], self.labels[index.column()]

    def count(self, index: Index) -> int:
        expected, answer = self.cell(index)
        return self.counts.get(expected, {}).get(answer, 0)

    def share(self, index: Index) -> float:
        """Of the rows that have the expected label."""
        return self.count(index) / sum(self.counts[self.labels[index.row()]].values())

    def described(self, index: Index) -> str:
        expected, answer = map(one_line, self.cell(index))
        said = "rightly" if index.row() == index.column() else answer
        return f"{counted(self.count(index), 'row')} of {expected}, answered {said}."

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        label = one_line(self.labels[section]) if section < len(self.labels) else ""
        return as_tip(label) if role == Role.ToolTipRole else label if role == Role.DisplayRole else None

    def data(self, index: Index, role: int = 0) -> Any:
        if role == Role.DisplayRole:
            return self.count(index)
        return self.described(index) if role == Role.AccessibleTextRole else None


class _Heat(QStyledItemDelegate):
    def __init__(self, cells: _Cells) -> None:
        super().__init__(cells)
        self._cells = cells

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        count = self._cells.count(index)
        area = QRectF(option.rect).adjusted(1, 1, -1, -1)
        is_right = index.row() == index.column()
        ground = theme.colour("accent" if is_right else "error") if count else theme.colour("window")
        if count:
            ground.setAlphaF(
                0.16 + 0.39 * self._cells.share(index) ** 0.5
            )  # Text can be read on all of them.
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setBrush(ground)
        painter.setPen(Qt.PenStyle.NoPen)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.setPen(QPen(theme.colour("text"), 1.6))
        elif option.state & (QStyle.StateFlag.State_HasFocus | QStyle.StateFlag.State_MouseOver):
            painter.setPen(theme.colour("faint"))
        painter.drawRoundedRect(area, 4, 4)
        if count:
            text = _brief(count) if area.width() < _NAMED_COLUMN / 2 else f"{count:,}"
            font = painter.font()
            font.setPixelSize(12 if len(text) < 3 or area.width() > _NAMED_COLUMN / 2 else 10)
            painter.setFont(font)
            painter.setPen(theme.colour("text"))
            painter.drawText(area, Align.AlignCenter, text)
        painter.restore()


def _brief(count: int) -> str:
    return str(count) if count < 1000 else f"{count / 1000:.0f}k"


class _Names(QHeaderView):
    """Where the columns are too narrow for their labels, each has the number of that label's row."""

    is_numbered = False

    def paintSection(self, painter: QPainter, rect: QRect, section: int) -> None:
        label = self.model().headerData(section, self.orientation())
        font = painter.font()
        font.setPixelSize(_NAME_PIXELS)
        painter.setFont(font)
        painter.setPen(theme.colour("muted" if self.is_numbered else "text"))
        if self.orientation() == Qt.Orientation.Horizontal:
            self._write(painter, rect, str(section + 1) if self.is_numbered else label, Align.AlignHCenter)
            return
        if self.is_numbered:
            painter.drawText(
                rect.adjusted(0, 0, _NUMBER - rect.width() - 6, 0),
                Align.AlignRight | Align.AlignVCenter,
                str(section + 1),
            )
        painter.setPen(theme.colour("text"))
        self._write(painter, rect.adjusted(_NUMBER * self.is_numbered, 0, -4, 0), label, Align.AlignLeft)

    def _write(self, painter: QPainter, area: QRect, text: str, side: Qt.AlignmentFlag) -> None:
        text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, area.width())
        painter.drawText(area, side | Align.AlignVCenter, text)


class _Grid(QTableView):
    left = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.cells = _Cells(self)
        self.setAccessibleName("Confusion matrix")
        self.setProperty("role", "bare")
        self.answered = _Names(Qt.Orientation.Horizontal, self)
        self.expected = _Names(Qt.Orientation.Vertical, self)
        self.setHorizontalHeader(self.answered)
        self.setVerticalHeader(self.expected)
        self.setModel(self.cells)
        self.setItemDelegate(_Heat(self.cells))
        self.setShowGrid(False)
        self.setCornerButtonEnabled(False)
        self.setTabKeyNavigation(False)
        self.setMouseTracking(True)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.horizontalHeader().setFixedHeight(32)
        self._corner = Label("Answered →\nExpected ↓", "small", parent=self)
        self._corner.setAutoFillBackground(True)
        self._corner.setBackgroundRole(QPalette.ColorRole.Base)
        for header in (self.horizontalHeader(), self.verticalHeader()):
            header.setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
            header.setMinimumSectionSize(_CELL[0])

    def fit(self) -> None:
        labels = self.cells.labels
        if not labels:
            return
        least, most = _CELL
        font = self.font()
        font.setPixelSize(_NAME_PIXELS)
        metrics = QFontMetrics(font)
        longest = max(metrics.horizontalAdvance(one_line(label)) for label in labels)

        def widths(number: int) -> tuple[int, int]:
            names = min(max(longest + number, self._corner.sizeHint().width()) + 8, self.width() // 2)
            return names, (self.width() - names - 2) // len(labels)

        room = min(widths(0)[1], most)
        starts = {metrics.elidedText(one_line(label), Qt.TextElideMode.ElideRight, room) for label in labels}
        is_named = longest + 4 <= room or (room >= _NAMED_COLUMN and len(starts) == len(labels))
        self.answered.is_numbered = self.expected.is_numbered = not is_named
        names, across = widths(0 if is_named else _NUMBER)
        down = (self.height() - self.horizontalHeader().height() - 2) // len(labels)
        self.verticalHeader().setFixedWidth(names)
        self._corner.setGeometry(0, 0, names, self.horizontalHeader().height())
        self.horizontalHeader().setDefaultSectionSize(min(max(across, least), most))
        self.verticalHeader().setDefaultSectionSize(min(max(min(down, across + 14), least), most))
        self.updateGeometries()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self.fit()

    def leaveEvent(self, event: QEvent) -> None:
        self.left.emit()


class ConfusionMatrix(QWidget):
    focused = Signal(object)  # a Focus

    def __init__(self) -> None:
        super().__init__()
        self.grid = _Grid()
        self.cells = self.grid.cells
        self.caption = Label(role="small", wrap=True)
        self.caption.setFixedHeight(32)
        self.caption.setAlignment(Align.AlignBottom)
        column((self.grid, 1), self.caption, gap=6, on=self)
        self.grid.entered.connect(self._describe)
        self.grid.left.connect(self._describe)
        self.grid.selectionModel().selectionChanged.connect(self._chosen)

    def show_scores(self, scores: TaskScores) -> None:
        self.cells.beginResetModel()
        self.cells.labels = arranged(scores)
        self.cells.counts = scores.confusion
        self.cells.endResetModel()
        self.grid.fit()
        self._describe()

    def let_go(self) -> None:
        self.grid.clearSelection()

    def _chosen(self) -> None:
        self._describe()
        for index in self.grid.selectedIndexes():
            self.focused.emit(filters.of_cell(*self.cells.cell(index)))

    def _describe(self, hovered: QModelIndex | None = None) -> None:
        indexes = [hovered] if hovered else self.grid.selectedIndexes()
        order = (
            " The labels that are most often mixed up come first."
            if len(self.cells.labels) > FEW_LABELS
            else ""
        )
        self.caption.setText(self.cells.described(indexes[0]) if indexes else _HINT + order)

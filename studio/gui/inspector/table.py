"""The table of rows. It reads only those on the screen, so millions scroll like a dozen."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, QObject, QPersistentModelIndex, Qt

from studio.gui import theme
from studio.gui.widgets.basics import as_tip

if TYPE_CHECKING:
    from studio.data.inspection import Inspection

Index = QModelIndex | QPersistentModelIndex
Role = Qt.ItemDataRole
_ROOT = QModelIndex()


class RowsModel(QAbstractTableModel):
    """`rows` has the dataset's row for each line of the table."""

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.rows: Sequence[int] = ()
        self.headers: list[str] = []
        self.inspection: Inspection | None = None
        self._cells: Callable[[int], Sequence[str]] = lambda row: ()

    def show_cells(self, headers: list[str], cells: list[list[str]]) -> None:
        """A table as it was read, while its columns are still to be chosen."""
        self._reset(None, headers, range(len(cells)), lambda row: [" ".join(c.split()) for c in cells[row]])

    def show_rows(self, inspection: "Inspection", rows: Sequence[int]) -> None:
        dataset = inspection.dataset
        lengths = inspection.selection.lengths
        texts = {"text": ["Text"], "pairs": ["Prompt", "Chosen"]}.get(dataset.kind, ["Prompt", "Answer"])

        def cells(row: int) -> list[str]:
            tokens = [] if lengths is None else [f"{lengths[row]:,}" if lengths[row] else ""]
            return [str(dataset.place(row)[1]), *inspection.summary(row)[: len(texts)], *tokens]

        self._reset(inspection, ["Line", *texts, *(["Tokens"] if lengths is not None else [])], rows, cells)

    def _reset(
        self,
        inspection: "Inspection | None",
        headers: list[str],
        rows: Sequence[int],
        cells: Callable[[int], Any],
    ) -> None:
        self.beginResetModel()
        self.inspection = inspection
        self.headers = headers
        self.rows = rows
        self._cells = functools.lru_cache(512)(cells)
        self.endResetModel()

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.rows)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.headers)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Role.DisplayRole) -> Any:
        wanted = orientation == Qt.Orientation.Horizontal and role == Role.DisplayRole
        return self.headers[section] if wanted and section < len(self.headers) else None

    def data(self, index: Index, role: int = Role.DisplayRole) -> Any:
        row = int(self.rows[index.row()])
        inspection = self.inspection
        if role == Role.DisplayRole:
            return self._cells(row)[index.column()]
        if inspection is None:
            return None
        kept = inspection.selection.kept[row]
        if role == Role.ToolTipRole:
            return as_tip(inspection.selection.remark(row) or self._cells(row)[index.column()])
        if role == Role.ForegroundRole and (index.column() == 0 or not kept):
            return theme.colour("muted")
        if role == Role.DecorationRole and index.column() == 0 and inspection.doubtful[row]:
            return theme.icon("warning", "warning") if kept else theme.icon("x-circle", "error")
        return None

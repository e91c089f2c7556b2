"""The table of rows above the example of the current one, and which rows are listed."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QCheckBox, QLineEdit, QSplitter

from studio.data.provenance import Provenance
from studio.events import Monitor
from studio.gui.inspector.example import ExampleView
from studio.gui.inspector.table import RowsTable
from studio.gui.worker import Lane, Task, Worker

if TYPE_CHECKING:
    from studio.data.inspection import Inspection
    from studio.jobs.inspection import TokenView


class RowsBrowser(QSplitter):
    """Its owner places `search` and `only_problems`."""

    selected = Signal()  # The selection has changed, or what its rows hold.
    failed = Signal(object)  # a StudioError

    def __init__(self, worker: Worker) -> None:
        super().__init__(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=8)
        self._worker = worker
        self._tasks: dict[str, Task] = {}
        self._view: TokenView | None = None
        self._wanted: np.ndarray | None = None
        self._found: np.ndarray | None = None
        self._has_labels = False
        self.inspection: Inspection | None = None
        self.table = RowsTable()
        self.rows = self.table.rows
        self.example = ExampleView()
        self.addWidget(self.table)
        self.addWidget(self.example)
        self.setSizes([1000, 1000])
        self.table.selectionModel().currentRowChanged.connect(self._show_example)
        self.table.selectionModel().selectionChanged.connect(self.selected)
        self.search = QLineEdit(placeholderText="Search", clearButtonEnabled=True)
        self.search.setAccessibleName("Search")
        self.search.setFixedWidth(150)
        self._typing = QTimer(self, singleShot=True, interval=200)
        self._typing.timeout.connect(self._search)
        self.search.textChanged.connect(lambda: self._typing.start())
        self.only_problems = QCheckBox("Problems only")
        self.only_problems.toggled.connect(lambda: self._list())

    def show_cells(self, names: list[str], cells: list[list[str]]) -> None:
        """A table as it was read, while its columns are still to be chosen."""
        self.inspection = None
        self._drop("search", "example")
        self.table.show_cells(names, cells)
        self._offer()
        self.selected.emit()

    def show_rows(
        self, inspection: "Inspection", view: "TokenView | None", wanted: np.ndarray | None
    ) -> None:
        """`wanted` marks the only rows to list."""
        before = self.inspection
        self.inspection = inspection
        self._view = view
        self._wanted = wanted
        self._offer()
        has_labels = bool(inspection.report.labels)
        if has_labels != self._has_labels:  # A label's example is short, which leaves more room for rows.
            self._has_labels = has_labels
            self.setSizes([1180, 820] if has_labels else [1000, 1000])
        if before and before.dataset.folder == inspection.dataset.folder and "search" not in self._tasks:
            # The search is not run again, so that a row does not vanish as it is mended.
            is_added = len(inspection.dataset) > len(before.dataset)
            self._list(len(inspection.dataset) - 1 if is_added else None)
        else:
            self._found = None
            self._search()
            self.table.select_current()  # The other selected lines may now hold other rows.

    def show_only(self, wanted: np.ndarray | None) -> None:
        self._wanted = wanted
        self._list()

    def reveal(self, row: int) -> None:
        self._list(row)

    def reveal_change(self, before: "Inspection") -> None:
        """Goes to the first row whose edit is no longer as it was `before`."""
        if self.inspection:
            old = before.dataset.applied
            new = self.inspection.dataset.applied
            rows = [row for row in old.keys() | new.keys() if old.get(row) != new.get(row)]
            if rows and min(rows) < len(self.inspection.dataset):
                self._list(min(rows))

    def _offer(self) -> None:
        for part in (self.example, self.search, self.only_problems):
            part.setVisible(self.inspection is not None)

    def _search(self) -> None:
        text = self.search.text().strip()
        if self.inspection and text:
            self._ask("search", partial(self.inspection.search, text), self._searched)
        else:
            self._searched(None)

    def _searched(self, found: np.ndarray | None) -> None:
        self._drop("search")
        self._found = found
        self._list()

    def _list(self, current: int | None = None) -> None:
        if not (inspection := self.inspection):
            return
        shown = inspection.doubtful | (not self.only_problems.isChecked())
        for mask in (self._wanted, self._found):
            if mask is not None:
                shown[: len(mask)] &= mask[: len(shown)]
        if current is not None:
            shown[current] = True
        self.table.show_rows(inspection, np.flatnonzero(shown).astype(np.uint32), current)
        self._show_example()
        self.selected.emit()

    def _show_example(self) -> None:
        if not (inspection := self.rows.inspection):
            return
        if (number := self.table.current_row()) is None:
            self._drop("example")
            self.example.set_heading("No rows match")
            self.example.show_turns({})
            self.example.show_source(Provenance(), "")
            return
        view = self._view
        selection = inspection.selection
        state = inspection.state(number)
        remark = "" if state == "left out" else selection.remark(number)
        self.example.set_heading(inspection.title(number), remark, bool(selection.kept[number]), state)
        self.example.show_source(inspection.provenance(number), inspection.summary(number)[1])
        if view and selection.lengths is not None and selection.lengths[number]:
            show = partial(self.example.show_tokens, side_by_side=inspection.report.kind == "pairs")
            self._ask("example", lambda _: view.render(inspection, number), show)
        else:
            self._ask("example", lambda _: inspection.turns(number), self.example.show_turns)

    def _ask(self, name: str, job: Callable[[Monitor], Any], on_done: Callable[[Any], None]) -> None:
        """Starts a small job in place of the last one of that name."""
        self._drop(name)
        self._tasks[name] = self._worker.submit(
            job, on_done=on_done, on_error=self.failed.emit, lane=Lane.QUICK
        )

    def _drop(self, *names: str) -> None:
        for name in self._tasks.keys() & names:
            self._tasks.pop(name).abandon()

"""What to test: the rows with their columns, and the options."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QHeaderView, QMenu, QPlainTextEdit, QWidget

from studio.config import DataConfig, EvaluateConfig
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui import theme
from studio.gui.inspector.mapping import MappingBar
from studio.gui.test.preview import Preview, preview
from studio.gui.widgets import (
    Banner,
    Card,
    EmptyState,
    Form,
    ProgressPanel,
    SourcePicker,
    Table,
    choose_file,
    column,
    row,
    scrolling,
)
from studio.gui.widgets.pickers import MENU_LENGTH
from studio.gui.worker import Lane, Worker
from studio.runs.catalog import recent_models

OPTIONS_WIDTH = 412
_OPTIONS = (
    "against",
    "instruction",
    "tell",
    "judge",
    "documents",
    "answers",
    "limit",
    "target_accuracy",
    "device",
    "base_bits",
    "trust_remote_code",
)


class RowsPicker(SourcePicker):
    """A file, or a run for its held-out rows. Empty is the model's own run."""

    def __init__(self) -> None:
        super().__init__("Its held-out rows")

    def name_of(self, value: str) -> str | None:
        return super().name_of(value) or (Path(value).name if Path(value).is_absolute() else None)

    def menu(self) -> QMenu:
        menu = QMenu(self)
        menu.addAction("A file…", lambda: self.choose(choose_file(self, "Choose the rows to test on")))
        menu.addAction("Its held-out rows", self._clear)
        if runs := recent_models(MENU_LENGTH):
            menu.addSeparator()
            menu.addAction("The held-out rows of").setEnabled(False)
        for path, name in runs.items():
            menu.addAction(name.replace("&", "&&"), partial(self.choose, path))
        return menu

    def _clear(self) -> None:
        self.set_value(None)
        self.changed.emit()


class _Prompt(QPlainTextEdit):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__(placeholderText="Auto", tabChangesFocus=True)
        self.setFixedHeight(84)
        self.textChanged.connect(self.changed)

    def value(self) -> str:
        return self.toPlainText().strip() or "auto"

    def set_value(self, text: str) -> None:
        self.setPlainText("" if text == "auto" else text)


class Setup(QWidget):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.data: DataConfig | None = None
        self._source = ""
        editors = {"against": SourcePicker("None"), "instruction": _Prompt(), "judge": SourcePicker("None")}
        self.form = Form(EvaluateConfig, _OPTIONS, editors=editors)
        self._options = scrolling(column(Card(self.form), None))
        self._options.setFixedWidth(OPTIONS_WIDTH)
        self.mapping = MappingBar()
        self.mapping.changed.connect(self._remap)
        self.banner = Banner()
        self.progress = ProgressPanel(worker)
        self.table = Table()
        self.table.setAccessibleName("The first rows")
        self.empty = EmptyState("target", "")
        rows = column(self.banner, (self.table, 1), (self.empty, 1), self.progress)
        column(self.mapping, (row((rows, 1), self._options, gap=theme.GAP), 1), on=self)

    def show_no_file(self, title: str, text: str) -> None:
        self.progress.abandon()
        self.data = None
        self.banner.clear()
        self.mapping.show_reading({})
        self.table.hide()
        self.empty.title.setText(title)
        self.empty.text.setText(text)
        self.empty.show()

    def show_file(self, data: DataConfig, source: str) -> None:
        if not self.data or data.path != self.data.path:
            self.mapping.show_reading({})
        self.data = data
        self._source = source
        self.banner.clear()
        self.empty.hide()
        self.table.show()
        self.table.set_rows([])

        def read(monitor: Monitor) -> Preview:
            return preview(data, source, monitor)

        self.progress.run(
            read, "Reading", on_done=self._was_read, on_error=self.banner.show_error, lane=Lane.SLOW
        )

    def show_error(self, error: StudioError) -> bool:
        """Beside its field, if it has one here."""
        if not self.form.show_error(error):
            return False
        self._options.ensureWidgetVisible(self.form.rows[str(error.field)])
        return True

    def _remap(self, changes: Mapping[str, Any]) -> None:
        assert self.data
        self.show_file(self.data.changed(changes), self._source)

    def _was_read(self, found: Preview) -> None:
        self.mapping.show_reading(found.about)
        self.banner.show_message(found.problem)
        self.table.setColumnCount(len(found.headings))
        self.table.setHorizontalHeaderLabels(found.headings)
        self.table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.table.set_rows(found.rows)

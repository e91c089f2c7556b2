"""The Predict tab: a sheet without answers goes in, and the same sheet with them comes out."""

import itertools
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QFormLayout, QPlainTextEdit, QStackedWidget, QWidget

from studio import paths
from studio.config import PredictConfig
from studio.data.writers import SUFFIXES
from studio.errors import StudioError
from studio.events import Event, Log
from studio.gui import theme
from studio.gui.tools.tool import SETTINGS_WIDTH
from studio.gui.widgets import (
    Banner,
    Button,
    Card,
    Combo,
    EmptyState,
    Form,
    Label,
    PathPicker,
    ProgressPanel,
    SourcePicker,
    Table,
    ask,
    choose_save,
    column,
    reveal,
    row,
    scrolling,
)
from studio.gui.widgets.dialogs import TABLE_KINDS
from studio.gui.worker import Lane, Task, Worker
from studio.jobs import sheets
from studio.jobs.job import Job
from studio.results.predictions import PredictedRow, PredictResult, SheetPreview

_ORDER = ("source", "data", "columns", "out")
_READING = ("source", "data", "columns", "system", "unfold", "header", "encoding", "trust_remote_code")
_SHOWN_CHARS = 4000
_SHOWN_LABELS = 8


class ColumnChoices(QWidget):
    """For each column that the prompt needs, one of the sheet's. Its value has only what the user chose."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.combos: dict[str, Combo] = {}
        self._chosen: dict[str, str] = {}
        self._lines = QFormLayout(self)
        self._lines.setContentsMargins(0, 0, 0, 0)

    def value(self) -> dict[str, str]:
        return dict(self._chosen)

    def set_value(self, value: dict[str, str] | None) -> None:
        self._chosen = dict(value or {})

    def show_preview(self, preview: SheetPreview) -> None:
        if list(self.combos) != list(preview.fields):
            while self._lines.rowCount():
                self._lines.removeRow(0)
            self.combos = {field: Combo() for field in preview.fields}
            for field, combo in self.combos.items():
                combo.setAccessibleName(f"Column for {field}")
                combo.changed.connect(partial(self._choose, field))
                self._lines.addRow(Label(field[:24], "muted"), combo)
        for field, found in preview.fields.items():
            choices: dict[str | None, str] = {None: "Choose a column"} if found is None else {}
            choices |= {name: name for name in (*preview.columns, found) if name}
            if len(preview.fields) > 1:
                choices[""] = "Go without"
            self.combos[field].set_choices(choices)
            self.combos[field].set_value(found)

    def _choose(self, field: str, *_: object) -> None:
        if (name := self.combos[field].value()) is not None:
            self._chosen[field] = name
            self.changed.emit()


class _SavePicker(PathPicker):
    def _browse(self) -> None:
        self.choose(choose_save(self, "Save the answers as", self.value() or "", TABLE_KINDS))


class PredictTool(QWidget):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._looking: Task | None = None
        self._previewed: dict[str, object] = {}
        self._suggested: str | None = None
        self._warnings: list[str] = []
        self.result: PredictResult | None = None
        self.source = SourcePicker()
        self.data = PathPicker("Drop a file here")
        self.choices = ColumnChoices()
        self.out = _SavePicker("Beside the sheet")
        editors = {"source": self.source, "data": self.data, "columns": self.choices, "out": self.out}
        names = [*_ORDER, *(name for name in PredictConfig.model_fields if name not in _ORDER)]
        self.form = Form(PredictConfig, names, exclude=["overwrite"], editors=editors)
        self.form.offer("columns", False)
        self.form.changed.connect(self._look)
        self.start_button = Button("Answer every row", self.start, role="primary")
        self.progress = ProgressPanel(worker)
        self.progress.running_changed.connect(self._set_running)
        self._settings = scrolling(column(Card(self.form), None))
        left = QWidget()
        left.setFixedWidth(SETTINGS_WIDTH)
        column((self._settings, 1), self.start_button, self.progress, on=left)

        self.banner = Banner()
        self.prompt = QPlainTextEdit(readOnly=True, tabChangesFocus=True)
        self.prompt.setAccessibleName("The first row's prompt")
        self.summary = Label(role="strong", wrap=True)
        self.counts = Label(role="small", wrap=True)
        self.table = Table(["Prompt", "Prediction", "Confidence"])
        self.saved = Label(role="small", elide=True)
        self.open_button = Button("Open", lambda: self._reveal(whole_folder=False), icon="arrow-square-out")
        folder = Button(
            "", lambda: self._reveal(whole_folder=True), icon="folder-open", tip="Show the folder"
        )
        self._empty = EmptyState(
            "table",
            "Answer a whole sheet",
            "Every row is asked as in training, and saved with its answer. Labels come with a confidence, so you "
            "can sort by it and check the doubtful rows yourself.",
        )
        self._preview = Card((self.prompt, 1), title="The first row will be asked like this")
        self._report = Card(
            self.summary, self.counts, (self.table, 1), row((self.saved, 1), folder, self.open_button)
        )
        self._pages = QStackedWidget()
        for page in (self._empty, self._preview, self._report):
            self._pages.addWidget(page)
        layout = row(left, (column(self.banner, (self._pages, 1)), 1), gap=theme.PAD, on=self)
        layout.setContentsMargins(0, theme.GAP, 0, 0)

    def open_source(self, source: str) -> None:
        if self.progress.task:
            self.banner.show_message("Wait for this sheet, or cancel it, before choosing another model.")
            return
        if source != self.source.value():
            # Trust was given to another model, and its box may be out of sight.
            self.form.set_values({"trust_remote_code": False})
        self.source.choose(source)
        self.data.setFocus()

    def start(self, overwrite: bool = False) -> None:
        self._suggest_name()
        for picker, name in ((self.source, "source"), (self.data, "data")):
            if not picker.value():
                self._failed(StudioError("Choose one first.", field=name))
                return
        if config := self.form.parse(overwrite=overwrite):
            self._warnings = []
            self.banner.clear()
            self.progress.run(
                Job("predict", config),
                "Waiting to answer",
                on_event=self._note,
                on_done=self._done,
                on_error=self._failed,
                on_cancel=lambda: self.banner.show_message("Cancelled before any row was answered."),
            )

    def _look(self) -> None:
        files = {"source": self.source.value(), "data": self.data.value()}
        if any(self._previewed.get(name) != value for name, value in files.items()):
            self.choices.set_value({})
            self.form.offer("columns", False)
            self._pages.setCurrentWidget(self._empty)
            self._suggest_name()
        values = {name: self.form.editor(name).value() for name in _READING}
        if values == self._previewed:
            return
        self._previewed = values
        if self._looking:
            self._looking.abandon()
        if all(files.values()):
            self._looking = self._worker.submit(
                lambda monitor: sheets.preview(PredictConfig.parse(values | {"out": "-"}), monitor),
                on_done=self._show_preview,
                on_error=self._failed,
                lane=Lane.SLOW,
            )

    def _suggest_name(self) -> None:
        """Unless the user has chosen one: a name beside the sheet that is not taken."""
        if self.out.value() in (None, self._suggested) and (data := self.data.value()):
            sheet = paths.expand(data)
            folder = sheet.parent if sheet.exists() else Path.home()
            suffix = sheet.suffix.lower() if sheet.suffix.lower() in SUFFIXES else ".csv"
            names = (f"{sheet.stem}-answered{f'-{n}' * (n > 1)}{suffix}" for n in itertools.count(1))
            self._suggested = str(next(folder / name for name in names if not (folder / name).exists()))
            self.out.set_value(self._suggested)

    def _show_preview(self, preview: SheetPreview) -> None:
        self.choices.show_preview(preview)
        self.form.offer("columns", True)
        if None in preview.fields.values():
            self._failed(StudioError("", field="columns"))
        turns = (f"{role.capitalize()}\n{text[:_SHOWN_CHARS]}" for role, text in preview.prompt)
        self.prompt.setPlainText("\n\n".join(turns))
        self._pages.setCurrentWidget(self._preview if preview.prompt else self._empty)

    def _note(self, event: Event) -> None:
        if isinstance(event, Log) and event.level == "warning":
            self._warnings.append(event.text)
            self.banner.show_message("\n".join(self._warnings), "warning")

    def _done(self, result: PredictResult) -> None:
        self.result = result
        self.summary.setText(result.summary)
        counts = [f"{label[:40]} {rows:,}" for label, rows in result.labels.items()]
        self.counts.setText(" · ".join(counts[:_SHOWN_LABELS] + ["…"] * (len(counts) > _SHOWN_LABELS)))
        self.counts.setVisible(bool(counts))
        self.table.set_rows(list(map(_cells, result.first)))
        self.table.setColumnHidden(2, not counts)
        self.table.horizontalHeader().setMaximumSectionSize(230)
        shown = f"The first {len(result.first):,} rows. " if len(result.first) < result.rows else ""
        self.saved.setText(f"{shown}Saved as {result.path.name}")
        self._pages.setCurrentWidget(self._report)

    def _failed(self, error: StudioError) -> None:
        if error.field == "columns":  # Its own remedy is a flag.
            error = StudioError(
                "The sheet names its columns differently.", "Choose which to use.", field="columns"
            )
        if error.field == "overwrite":
            if ask(self, "Replace the file?", error.cause, "Replace", danger=True):
                self.start(overwrite=True)
        elif self.form.show_error(error):
            self._settings.ensureWidgetVisible(self.form.rows[str(error.field)])
        else:
            self.banner.show_message("\n".join([str(error), *self._warnings]), "error")

    def _reveal(self, *, whole_folder: bool) -> None:
        if self.result:
            reveal(self.result.path.parent if whole_folder else self.result.path)

    def _set_running(self, running: bool) -> None:
        self.start_button.setVisible(not running)
        self.form.setEnabled(not running)


def _cells(row: PredictedRow) -> tuple[str, str, str]:
    confidence = "" if row.confidence is None else f"{row.confidence:.1%}"
    return " ".join(row.prompt.split()), " ".join((row.note or row.prediction).split()), confidence

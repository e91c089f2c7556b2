"""The inspector. It shows the first rows at once, then their tokens, then all of the data."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QHBoxLayout, QMenu, QWidget

from studio import paths
from studio.config import DataConfig
from studio.config.address import Address
from studio.config.run import EDITS_SUFFIX
from studio.data.edits import last_draft
from studio.data.rows import counted
from studio.errors import StudioError
from studio.files import format_bytes
from studio.gui.inspector import jobs
from studio.gui.inspector.actions import RowActions
from studio.gui.inspector.browser import RowsBrowser
from studio.gui.inspector.edit_list import EditList
from studio.gui.inspector.encoding import EncodingPicker
from studio.gui.inspector.exam import ExamDialog
from studio.gui.inspector.findings import FindingsList
from studio.gui.inspector.lengths import LengthsCard
from studio.gui.inspector.mapping import MappingBar
from studio.gui.inspector.mender import Mender
from studio.gui.inspector.side import Side
from studio.gui.inspector.watcher import Watcher
from studio.gui.widgets import (
    Badge,
    Banner,
    Button,
    Label,
    ProgressPanel,
    ask,
    choose_file,
    choose_save,
    column,
    row,
)
from studio.gui.worker import Lane, Task, Worker
from studio.results.data import DataReport, Finding

if TYPE_CHECKING:
    from studio.data.inspection import Inspection
    from studio.jobs.inspection import TokenView

PREVIEW_ROWS = 1000
_SHAPES = {"sharegpt": "ShareGPT", "prompt_completion": "Prompt and answer", "preference": "Preference pairs"}
_EARLIER = "You edited this data"


class DataInspector(QWidget):
    changed = Signal(object)  # a new DataConfig, from the column mapping, a remedy or an edit
    inspected = Signal(object)  # a DataReport, without its list of problems
    _shown = Signal(object)  # an Inspection

    def __init__(self, worker: Worker, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self._worker = worker
        self._data = DataConfig(path=".")
        self._objective = "sft"
        self._model: tuple[str, str | None, bool] | None = None
        self._view: TokenView | None = None
        self._applying: Task | None = None
        self._held: Callable[[], None] | None = None  # a result that waits while a cell is typed in
        self._earlier: Path | None = None  # edits that are on offer
        self.edit_list: EditList | None = None
        self.exam: ExamDialog | None = None
        self.mapping = MappingBar()
        self.encoding = EncodingPicker()
        self.encoding.setMinimumWidth(264)
        self.findings = FindingsList()
        self.lengths = LengthsCard()
        self.banner = Banner()
        self.progress = ProgressPanel(worker)
        self.browser = RowsBrowser(worker)
        self.rows = self.browser.rows
        self.mender = Mender(worker, self)
        self.editing = RowActions(self, self.browser, self.mender)
        self._watcher = Watcher(self)
        self.mapping.changed.connect(self._change)
        self.encoding.changed.connect(self._change)
        self.findings.remedy_chosen.connect(self._change)
        self.findings.rows_chosen.connect(lambda: self.browser.show_only(self.findings.rows))
        self.lengths.limit_chosen.connect(lambda limit: self._change({"max_length": limit}))
        self.browser.failed.connect(self.banner.show_error)
        self.browser.table.typing_ended.connect(self._release)
        self.mender.failed.connect(self.banner.show_error)
        self.mender.saved.connect(self._edited)
        self._watcher.changed.connect(self._changed_on_disk)
        self._side = Side(column(self.findings, self.lengths, None, gap=6))
        body = column(self._build_tools(), (row((self.browser, 1), self._side, gap=12), 1), gap=6)
        column(self.mapping, self.banner, (body, 1), self.progress, gap=10, on=self)

    def _build_tools(self) -> QHBoxLayout:
        self.shape = Badge()
        self.counts = Label(role="muted", elide=True)
        self.more = Button(
            role="quiet", icon="dots-three-outline", tip="Reading options, your edits, and saving"
        )
        self.menu = QMenu(self)
        self.menu.aboutToShow.connect(self._fill_menu)
        self.more.setMenu(self.menu)
        finding = (self.browser.only_problems, self.browser.search)
        self.exam_button = Button(
            "Exam",
            self.open_exam,
            role="quiet",
            icon="clipboard-text",
            tip="See the exam, and add questions of your own",
        )
        self.exam_button.hide()
        editing = row(self.exam_button, *self.editing.toolbar, self.more, gap=0)
        return row(self.shape, (self.counts, 1), self.encoding, *finding, editing)

    def _fill_menu(self) -> None:
        def add(text: str, changes: dict[str, Any], checked: bool) -> None:
            action = self.menu.addAction(text, partial(self._change, changes))
            action.setCheckable(True)
            action.setChecked(checked)

        data = self._data
        inspection = self.browser.inspection
        self.menu.clear()
        is_detected = not data.columns and data.unfold is None and data.where is None
        add("Detect the columns", {"columns": {}, "unfold": None, "where": None}, is_detected)
        add("The table has a header row", {"header": not data.header, "columns": {}}, data.header)
        if data.roles:
            self.menu.addAction("Forget the chosen roles", partial(self._change, {"roles": {}}))
        self.menu.addSeparator()
        self.menu.addAction("Your edits…", self.list_edits).setEnabled(bool(inspection and self.mender.edits))
        self.menu.addAction("Use the edits in a file…", self._choose_edits)
        report = inspection.report if inspection else None
        ready = bool(
            report and report.complete and report.usable and not (self.progress.task or self._applying)
        )
        self.menu.addAction("Save as a new file…", self.save).setEnabled(ready)

    def show_data(
        self,
        data: DataConfig,
        model: str | None,
        objective_kind: str,
        tokenizer: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        wanted = (model, tokenizer, trust_remote_code) if model else None
        if wanted != self._model:
            self._model = wanted
            self._view = None
        is_other = (data.path, data.edits) != (self._data.path, self._data.edits)
        if is_other:
            self.mender.start_over(data)
            self._earlier = None if data.edits else last_draft(data)
            self._clear()
            self.mapping.show_reading({})
            self.encoding.show_encoding((), data.encoding)
            self.browser.search.clear()
        self._data = data
        self._objective = objective_kind
        self._start()

    def save(self) -> None:
        title = "Save the usable examples, with your edits"
        if (inspection := self.browser.inspection) and (
            path := choose_save(self, title, "examples.jsonl", "JSON Lines (*.jsonl)")
        ):
            if Path(path).suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet"):
                self.banner.show_message("Examples are saved as JSON Lines. End the name in .jsonl.", "error")
                return
            done = f"Saved {counted(inspection.report.usable, 'example')} in {path}."
            self.progress.run(
                partial(inspection.save, Path(path)),
                "Saving",
                on_done=lambda _: self.banner.show_message(done, "success"),
                on_error=self.banner.show_error,
                lane=Lane.SLOW,
            )

    def _change(self, changes: Mapping[str, Any]) -> None:
        self._data = self._data.changed(changes)
        if "edits" in changes:
            self._withdraw_offer()
            self.mender.start_over(self._data)
        self.changed.emit(self._data)
        self._start()

    # Reading

    def _start(self) -> None:
        self.banner.clear()
        self._held = None
        self._watcher.clear()
        named = map(Address.parse, filter(None, (*self._data.paths, self._data.validation_path)))
        self._watcher.watch(paths.expand(address.root) for address in named if not address.on_hub)
        if self._data.edits and not self.mender.wrote(self._data.edits):
            self._watcher.watch([paths.expand(self._data.edits)])
        self._read(PREVIEW_ROWS)

    def _changed_on_disk(self) -> None:
        self._start()
        self.banner.show_message("The data has changed on the disk, so it was read again.")

    def _read(self, first: int | None) -> None:
        job = partial(jobs.inspect, self._data, self._view, self._objective, first)
        self._run(job, "Reading the data", self._was_read, self._failed)

    def _run(self, job: Any, label: str, on_done: Any, on_error: Any) -> None:
        done = partial(self._after_typing, on_done)
        failed = partial(self._after_typing, on_error)
        self.progress.run(
            job, label, on_done=done, on_error=failed, on_cancel=self._cancelled, lane=Lane.SLOW
        )

    def _after_typing(self, show: Callable[[Any], None], result: Any) -> None:
        """Other rows under an open cell would take what is typed there, or drop it."""
        self._held = partial(show, result)
        if not self.browser.table.is_typed_in:
            self._release()

    def _release(self) -> None:
        held = self._held
        self._held = None
        if held:
            held()

    def _was_read(self, result: "Inspection | jobs.RawTable") -> None:
        if isinstance(result, jobs.RawTable):
            self._failed(StudioError(result.reason, "Choose the columns above."), "info")
            self.mapping.show_reading(result.about)
            self.encoding.show_encoding(result.about["encodings"], self._data.encoding)
            self.browser.show_cells(result.names, result.cells)
            return
        self._watcher.watch(result.local_files())
        self._show(result)
        self._offer_earlier()
        if count := len(result.dataset.unmatched):
            text = f"Your file has changed under {counted(count, 'edit')}, which can no longer be applied."
            self.banner.show_message(text, "warning", [("See your edits", self._see_unmatched)])
        if self._model and not self._view:
            self._run(
                partial(jobs.load_view, *self._model),
                "Loading the tokenizer",
                self._view_loaded,
                self._view_failed,
            )
        else:
            self._read_the_rest()

    def _read_the_rest(self) -> None:
        inspection = self.browser.inspection
        if inspection and (size := inspection.large_download()):
            text = f"This is a preview. All of the data is a download of {format_bytes(size)}."
            self.banner.show_message(text, "info", [("Download and check it all", self._download)])
        elif inspection and not inspection.report.complete:
            self._read(None)

    def _download(self) -> None:
        self.banner.clear()
        self._read(None)

    def _view_loaded(self, view: "TokenView") -> None:
        self._view = view
        self._read(PREVIEW_ROWS)

    def _view_failed(self, error: StudioError) -> None:
        self._model = None
        self.banner.show_message(f"Tokens cannot be shown. {error}", "warning")
        if inspection := self.browser.inspection:
            self._was_read(inspection)

    def _cancelled(self) -> None:
        self.banner.show_message(
            "The check was stopped before its end.", "info", [("Check again", self._start)]
        )

    def _failed(self, error: StudioError, tone: str = "error") -> None:
        self._clear()
        without_edits = ("Go on without the edits", partial(self._change, {"edits": None}))
        self.banner.show_message(str(error), tone, [without_edits] if error.field == "data.edits" else [])
        finding = Finding("unreadable", "error", str(error))
        self.inspected.emit(DataReport("", "", 0, 0, True, (), {}, (finding,)))

    # Editing

    def list_edits(self) -> None:
        if inspection := self.browser.inspection:
            self.edit_list = EditList(self, inspection)
            self.edit_list.reverted.connect(self.mender.revert)
            self.edit_list.row_chosen.connect(self.browser.reveal)
            self._shown.connect(self.edit_list.show_edits)
            self.edit_list.open()

    def open_exam(self) -> None:
        self.exam = ExamDialog(self, self._worker, self._data)
        self.exam.changed.connect(self._start)
        self.exam.open()

    def _see_unmatched(self) -> None:
        self.banner.clear()
        self.list_edits()

    def _choose_edits(self) -> None:
        path = choose_file(self, "Choose the edits of a run or a run file", f"Edits (*{EDITS_SUFFIX})")
        text = "The edits in that file take the place of those that you see now."
        if path and (not self._data.edits or ask(self, "Replace your edits?", text, "Replace")):
            self._change({"edits": path})

    def _offer_earlier(self) -> None:
        """After each reading until it is answered, since the columns may have to be chosen first."""
        if self._earlier and self._earlier.exists() and not self.banner.text():
            moment = datetime.fromtimestamp(self._earlier.stat().st_mtime)
            use = partial(self._use_earlier, self._earlier)
            text = f"{_EARLIER} on {moment:%d %B %Y at %H:%M}."
            self.banner.show_message(
                text, "info", [("Use those edits", use), ("Not now", self._withdraw_offer)]
            )

    def _use_earlier(self, file: Path) -> None:
        if self.mender.edits:
            self._withdraw_offer()
            self.mender.take_in(file)
        else:
            self._change({"edits": str(file)})

    def _withdraw_offer(self) -> None:
        self._earlier = None
        if self.banner.text().startswith(_EARLIER):
            self.banner.clear()

    def _edited(self, file: str | None, is_step: bool) -> None:
        if self._data.edits:
            self._watcher.forget(paths.expand(self._data.edits))
        self._data = self._data.changed({"edits": file})
        self.changed.emit(self._data)
        if inspection := self.browser.inspection:
            self._apply_edits(inspection, reveal=is_step)

    def _apply_edits(self, inspection: "Inspection", *, reveal: bool = False) -> None:
        """Beside any reading that is under way, which an edit must not start over."""

        def show(result: "Inspection") -> None:
            self._show(result)
            if reveal:
                self.browser.reveal_change(inspection)

        def done(result: "Inspection") -> None:
            if not self._held:  # What is held gets the newest edits when it is shown.
                self._after_typing(show, result)

        def failed(error: StudioError) -> None:
            self._applying = None
            self.banner.show_error(error)

        self._stop_applying()
        view = self._view if inspection.selection.tokens else None
        job = partial(jobs.inspect_edited, inspection, self.mender.edits, self._data.edits, view)
        self._applying = self._worker.submit(job, on_done=done, on_error=failed, lane=Lane.SLOW)

    def _stop_applying(self) -> None:
        if self._applying:
            self._applying.abandon()
        self._applying = None

    # Showing

    def _clear(self) -> None:
        self._stop_applying()
        self.browser.show_cells([], [])
        self.shape.set("")
        self.counts.clear()
        self.exam_button.hide()
        self._side.hide()

    def _show(self, inspection: "Inspection") -> None:
        self._stop_applying()
        if self.mender.is_ahead_of(inspection.dataset):
            self._apply_edits(inspection)
        report = inspection.report
        self._side.show()
        self.exam_button.setVisible(inspection.has_exam)
        self.shape.set(_SHAPES.get(report.shape, report.shape.replace("_", " ").capitalize()), "info")
        rows = f"{report.rows:,}" if report.complete else f"the first {report.rows:,}"
        self.counts.setText(f"{report.usable:,} of {rows} usable")
        self.mapping.show_reading(inspection.dataset.about)
        # Whetstone wrote such rows in UTF-8, and the exam's button needs the room.
        encodings = () if inspection.has_exam else inspection.dataset.about["encodings"]
        self.encoding.show_encoding(encodings, self._data.encoding)
        checked = report.complete and (bool(self._view) or not self._model)
        self.findings.show_findings(report.findings, checked, inspection.selection)
        self.lengths.show_lengths(report.lengths, cuts=report.kind != "text")
        self.browser.show_rows(inspection, self._view, self.findings.rows)
        self._shown.emit(inspection)
        self.inspected.emit(report)

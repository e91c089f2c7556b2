"""Step 2: the data, and what the model will make of it."""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PySide6.QtGui import QDragEnterEvent, QDragLeaveEvent, QDropEvent
from PySide6.QtWidgets import QFrame, QWidget

from studio.config import DataConfig
from studio.config.address import HUB_DATASET, Address, from_pasted
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.inspector.view import DataInspector
from studio.gui.widgets import (
    Button,
    EmptyState,
    Icon,
    Label,
    ProgressPanel,
    ask,
    choose_folder,
    column,
    restyle,
    row,
)
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.dialogs import ask_text, choose_files
from studio.gui.widgets.pickers import dropped_paths
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.splits import SplitPicker
from studio.gui.wizard.step import WizardStep
from studio.gui.worker import Lane, Worker
from studio.results.data import DataReport

if TYPE_CHECKING:
    from studio.data.sources.contents import Contents

_WANTED = {
    "example": "One prompt and its answer in each row, or whole conversations.",
    "preference": "A prompt, the chosen answer and the rejected one in each row.",
    "text": "Documents, or a table with a column of text.",
    "distill": "Prompts with answers, conversations or plain text: whatever the student should be good at.",
}
_FORMATS = "JSONL, JSON, CSV, TSV, spreadsheets, Parquet, Arrow, PDF, Word, HTML, Markdown or text. Your files are never changed."
_HUB_NAME = re.compile(rf"{HUB_DATASET}[\w.-]+/[\w.-]+([@/:].*)?")


def _hub_name(typed: str) -> str:
    return HUB_DATASET + from_pasted(typed).removeprefix(HUB_DATASET).strip("/")


def _name_problem(typed: str) -> str:
    is_fine = not typed or _HUB_NAME.fullmatch(_hub_name(typed))
    return "" if is_fine else "Write it as in openai/gsm8k, or paste the address of the dataset's page."


def _look_into(name: str, monitor: Monitor) -> "Contents":
    from studio.data.sources.contents import Contents

    return Contents(name, monitor)


class DataStep(WizardStep):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.setAcceptDrops(True)
        self._shown: object = None
        self._written: object = None
        self._report: DataReport | None = None
        self._listed: object = None  # the path whose subsets and splits the picker has
        self.choose_button = Button("Choose files…", self._choose_files, icon="file-text")
        self.hub_button = Button("From the Hub…", self._choose_dataset, icon="cloud-arrow-down")
        others = Button("Choose a folder…", self._choose_folder, icon="folder-open"), self.hub_button
        self._invitation = EmptyState("upload-simple", "Drop your data here", "", self.choose_button, *others)
        self._zone = QFrame()
        self._zone.setProperty("role", "drop")
        column(self._invitation, on=self._zone)

        self._name = Label(role="strong", elide=True)
        self._place = Label(role="small", elide=True)
        change = Button("Change", lambda: self.use([]), role="quiet", icon="arrows-left-right")
        self.inspector = DataInspector(worker, self)
        self.inspector.changed.connect(self._changed)
        self.inspector.inspected.connect(self._inspected)
        self._loaded = QWidget()
        self.picker = SplitPicker()
        self.picker.chosen.connect(self._use_split)
        self.picker.validation_chosen.connect(self._use_validation)
        self.lookup = ProgressPanel(worker)
        self._icon = Icon("file-text", "accent")
        header = row(self._icon, self._name, (self._place, 1), self.picker, change)
        body = column(header, self.lookup, (self.inspector, 1), gap=6, on=self._loaded)
        body.addStretch(0)
        column(self.banner, (self._zone, 1), (self._loaded, 1), on=self)

    def enter(self) -> None:
        path = self.draft["data.path"]
        self._zone.setVisible(not path)
        self._loaded.setVisible(bool(path))
        self._invitation.text.setText(f"{_WANTED[self.draft.goal]}\n{_FORMATS}")
        self.lookup.abandon()
        if not path:
            self.inspector.progress.abandon()
            return
        self._show_name()
        if path == self._listed:
            self._inspect()
        elif isinstance(path, str) and not os.path.isfile(path):  # noqa: PTH113 (Path raises on a long name)
            self._look_up(path)
        else:
            self._looked_up(None)

    def leave(self) -> None:
        self.lookup.abandon()

    def _show_name(self) -> None:
        path = self.draft["data.path"]
        files = [path] if isinstance(path, str) else path
        address = Address.parse(files[0])
        name = address.root if address.on_hub else Path(address.root).name
        self._name.setText(name + (f" and {len(files) - 1} more" if files[1:] else ""))
        if address.on_hub:
            inner = address.inner if self.picker.subset.count() < 2 else ""
            self._place.setText(f"{inner} {address.revision[:12]}".strip())
        else:
            self._place.setText(short_path(address.root).removesuffix(name))
        self._icon.set("cloud" if address.on_hub else "file-text", "accent")

    def _look_up(self, name: str) -> None:
        """If that fails, so will the inspector, which says why."""
        self._shown = None
        self._report = None
        self.picker.hide()
        self.inspector.progress.abandon()
        self.inspector.hide()
        self.lookup.run(
            partial(_look_into, name),
            "Looking for subsets and splits",
            on_done=self._looked_up,
            on_error=lambda _: self._looked_up(None),
            on_cancel=lambda: self.use([]),
            lane=Lane.SLOW,
        )

    def _looked_up(self, contents: "Contents | None") -> None:
        self._listed = contents and self.draft["data.path"]
        self.picker.show_contents(contents)
        self._inspect()

    def _use_split(self, name: str) -> None:
        if name != self.draft["data.path"] and self._may_change([name]):
            self.draft.set_files([name])
            self._listed = name
            self.banner.clear()
            self._inspect()
        elif name != self.draft["data.path"]:
            self._listed = None  # The picker must show the old choice again.
            self.enter()

    def _use_validation(self, name: str | None) -> None:
        self.draft.update({"data.validation_path": name})
        self._inspect()

    def _may_change(self, files: list[str]) -> bool:
        text = (
            "The changes that you made in the inspector belong to the present data. "
            "If that has only moved, choose “Use the edits in a file” in the inspector's menu."
        )
        is_lost = self.draft["data.edits"] and self.draft.is_other_data(files)
        return not is_lost or ask(self, "Leave your edits behind?", text, "Change the data")

    def _inspect(self) -> None:
        self._show_name()
        self.inspector.show()
        self.picker.show_validation(self.draft["data.validation_path"])
        try:
            view = self._view()
        except StudioError as error:
            self.show_error(error)
            return
        written = (
            self.draft.writing and self.draft.writing.config
        )  # Written again, its files have the same names.
        if view != self._shown or written != self._written:
            self._written = written
            self._shown = view
            self._report = None
            self.inspector.show_data(*view)

    def use(self, files: list[str]) -> None:
        if not self._may_change(files):
            return
        self.draft.set_files(files)
        self._shown = None
        self._listed = None
        self.banner.clear()
        self.enter()

    def check(self) -> None:
        if not self.draft["data.path"]:
            raise StudioError(
                "There is no data yet.", "Choose a file, or go back and try a sample.", field="data.path"
            )
        if self._report and not self._report.trainable and self._shown == self._view():
            raise StudioError(
                "This data cannot be trained on yet.", "The reason is below.", field="data.path"
            )

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dropped_paths(event.mimeData())))
        restyle(self._zone, active=event.isAccepted())

    def dragLeaveEvent(self, event: QDragLeaveEvent) -> None:
        restyle(self._zone, active=False)

    def dropEvent(self, event: QDropEvent) -> None:
        restyle(self._zone, active=False)
        self.use(dropped_paths(event.mimeData()))

    def _view(self) -> tuple[DataConfig, str | None, str, str | None, bool]:
        draft = self.draft
        model = draft["objective.teacher"] if draft.is_new_model else draft["model"]
        return draft.data(), model, draft["objective.kind"], draft["tokenizer"], draft["trust_remote_code"]

    def _changed(self, data: DataConfig) -> None:
        self.draft.set_data(data)
        self.picker.show_validation(data.validation_path)
        self._shown = self._view()
        self._report = None
        self.banner.clear()

    def _inspected(self, report: DataReport) -> None:
        self._report = report
        known = report.lengths and report.complete and report.kind != "text"
        self.draft.longest = report.lengths.longest if report.lengths and known else None

    def _choose_files(self) -> None:
        if files := choose_files(self, "Choose your data"):
            self.use(files)

    def _choose_folder(self) -> None:
        if folder := choose_folder(self, "Choose a folder of data"):
            self.use([folder])

    def _choose_dataset(self) -> None:
        text = "Its name, as in owner/name, or its address. You see a preview before any large download."
        if name := ask_text(self, "A dataset from the Hub", text, "Open", problem=_name_problem):
            self.use([_hub_name(name)])

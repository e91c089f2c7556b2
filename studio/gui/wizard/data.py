"""Step 2: the data, and what the model will make of it."""

from pathlib import Path

from PySide6.QtGui import QDragEnterEvent, QDragLeaveEvent, QDropEvent
from PySide6.QtWidgets import QFrame, QWidget

from studio.config import DataConfig
from studio.config.data import HUB_DATASET
from studio.errors import StudioError
from studio.gui.inspector.view import DataInspector
from studio.gui.widgets import Button, EmptyState, Icon, Label, choose_folder, column, restyle, row
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.dialogs import ask_text, choose_files
from studio.gui.widgets.pickers import dropped_paths
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.step import WizardStep
from studio.gui.worker import Worker
from studio.results.data import DataReport

_WANTED = {
    "example": "One prompt and its answer in each row, or whole conversations.",
    "preference": "A prompt, the chosen answer and the rejected one in each row.",
    "text": "Documents, or a table with a column of text.",
    "distill": "Prompts with answers, conversations or plain text: whatever the student should be good at.",
}
_FORMATS = "JSONL, JSON, CSV, TSV, Excel, Parquet, text or Markdown. Your files are never changed."


class DataStep(WizardStep):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.setAcceptDrops(True)
        self._shown: object = None
        self._report: DataReport | None = None
        self.choose_button = Button("Choose files…", self._choose_files, icon="file-text")
        others = (
            Button("Choose a folder…", self._choose_folder, icon="folder-open"),
            Button("From the Hub…", self._choose_dataset, icon="cloud-arrow-down"),
        )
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
        header = row(Icon("file-text", "accent"), self._name, (self._place, 1), change)
        column(header, (self.inspector, 1), gap=6, on=self._loaded)
        column(self.banner, (self._zone, 1), (self._loaded, 1), on=self)

    def enter(self) -> None:
        path = self.draft["data.path"]
        self._zone.setVisible(not path)
        self._loaded.setVisible(bool(path))
        self._invitation.text.setText(f"{_WANTED[self.draft.goal]}\n{_FORMATS}")
        if not path:
            return
        files = [path] if isinstance(path, str) else path
        self._name.setText(Path(files[0]).name + (f" and {len(files) - 1} more" if files[1:] else ""))
        self._place.setText(short_path(files[0]).removesuffix(Path(files[0]).name))
        try:
            view = self._view()
        except StudioError as error:
            self.show_error(error)
            return
        if view != self._shown:
            self._shown = view
            self._report = None
            self.inspector.show_data(*view)

    def use(self, files: list[str]) -> None:
        self.draft.set_files(files)
        self._shown = None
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
        self._shown = self._view()
        self._report = None
        self.banner.clear()

    def _inspected(self, report: DataReport) -> None:
        self._report = report
        known = report.lengths and report.complete and report.kind != "text"
        self.draft.longest = report.lengths.longest if report.lengths and known else None
        self.draft.suit_batch(report.usable if report.complete and report.kind != "text" else 0)

    def _choose_files(self) -> None:
        if files := choose_files(self, "Choose your data"):
            self.use(files)

    def _choose_folder(self) -> None:
        if folder := choose_folder(self, "Choose a folder of data"):
            self.use([folder])

    def _choose_dataset(self) -> None:
        if name := ask_text(
            self, "A dataset from the Hub", "Its name, as in owner/name, or its address.", "Open"
        ):
            self.use([HUB_DATASET + name.rpartition("/datasets/")[2].strip("/")])

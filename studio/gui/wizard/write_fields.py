"""The Write step's own editors: its files, its teacher and that teacher's key."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit, QMenu, QPlainTextEdit, QWidget

from studio.config.synthesize import Endpoint
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.widgets import Button, Label, SourcePicker, choose_folder, column, restyle, row
from studio.gui.widgets.dialogs import choose_files
from studio.gui.widgets.wording import for_window
from studio.gui.worker import Lane, Task, Worker
from studio.synthesis import keys

_ADDRESSES = {
    "Ollama on this computer": "http://127.0.0.1:11434/v1",
    "llama.cpp on this computer": "http://127.0.0.1:8080/v1",
    "OpenAI": "https://api.openai.com/v1",
}


class FilesPicker(QWidget):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._files: list[str] = []
        self.names = Label(elide=True)
        self.files_button = Button("Files…", lambda: self.choose(choose_files(self, "Choose your files")))
        folder = Button("", self._choose_folder, icon="folder-open", tip="Choose a folder")
        row((self.names, 1), self.files_button, folder, on=self)
        self.setFocusProxy(self.files_button)

    def value(self) -> list[str]:
        return self._files

    def set_value(self, files: list[str] | None) -> None:
        self._files = list(files or ())
        self.names.setText(", ".join(Path(name).name for name in self._files) or "Drop them here, or choose")
        restyle(self.names, role="body" if self._files else "muted")

    def choose(self, files: list[str]) -> None:
        if any(files):
            self.set_value(files)
            self.changed.emit()

    def _choose_folder(self) -> None:
        self.choose([choose_folder(self, "Choose a folder")])


class TeacherPicker(SourcePicker):
    def __init__(self) -> None:
        super().__init__("A model, or an address")

    def menu(self) -> QMenu:
        menu = super().menu()
        menu.addSeparator()
        menu.addAction("Behind an address").setEnabled(False)
        for name, address in _ADDRESSES.items():
            menu.addAction(name).triggered.connect(lambda _=False, address=address: self.choose(address))
        return menu


class InstructionEdit(QPlainTextEdit):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__(placeholderText="Such as: Pick the team that should handle this ticket.")
        self.setTabChangesFocus(True)
        self.setFixedHeight(62)
        self.textChanged.connect(self.changed)

    def value(self) -> str:
        return self.toPlainText().strip()

    def set_value(self, text: str) -> None:
        self.blockSignals(True)
        self.setPlainText(text)
        self.blockSignals(False)


class PromptColumn(QLineEdit):
    def __init__(self) -> None:
        super().__init__(placeholderText="Such as body, or {subject}: {body}")
        self.changed = self.textEdited

    def value(self) -> dict[str, str]:
        return {"prompt": self.text().strip()} if self.text().strip() else {}

    def set_value(self, columns: dict[str, str]) -> None:
        self.setText(columns.get("prompt", ""))


class KeyField(QWidget):
    """A key goes from here to the system's keyring, and is never shown again."""

    saved = Signal()

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._task: Task | None = None
        self._endpoint: Endpoint | None = None
        self.status = Label(role="small", wrap=True)
        self.field = QLineEdit(placeholderText="Only if the service needs one")
        self.field.setEchoMode(QLineEdit.EchoMode.Password)
        self.field.setAccessibleName("Key")
        self.field.editingFinished.connect(self._save)
        self.save_button = Button("Save", self._save)
        self.forget_button = Button("Forget", lambda: self._change(None))
        entry = row((self.field, 1), self.save_button, self.forget_button)
        column(column(Label("Key", "strong"), self.status, gap=1), entry, gap=6, on=self)

    def show_endpoint(self, endpoint: Endpoint | None) -> None:
        self.setVisible(bool(endpoint))
        if endpoint != self._endpoint:
            self._endpoint = endpoint
            self.field.clear()
            self._show(False)
            if endpoint:
                self._run(lambda _: bool(keys.saved_key(endpoint)), self._show)

    def _save(self) -> None:
        if key := self.field.text().strip():
            self.field.clear()
            self._change(key)

    def _change(self, key: str | None) -> None:
        assert self._endpoint
        self._run(partial(_store, self._endpoint, key), self._stored)

    def _run(self, job: Callable[[Monitor], bool], on_done: Callable[[bool], None]) -> None:
        """A keyring may wait for the user to unlock it."""
        if self._task:
            self._task.abandon()
        self._task = self._worker.submit(job, on_done=on_done, on_error=self._failed, lane=Lane.QUICK)

    def _stored(self, is_saved: bool) -> None:
        self._show(is_saved)
        self.saved.emit()

    def _show(self, is_saved: bool) -> None:
        host = self._endpoint.host if self._endpoint else ""
        start = "One is" if is_saved else "It is"
        self.status.setText(f"{start} kept in your system's keyring, and sent only to {host}.")
        restyle(self.status, role="small")
        self.field.setPlaceholderText("Saved" if is_saved else "Only if the service needs one")
        self.forget_button.setVisible(is_saved)

    def _failed(self, error: StudioError) -> None:
        self.status.setText(for_window(str(error)))
        restyle(self.status, role="error")


def _store(endpoint: Endpoint, key: str | None, monitor: Monitor) -> bool:
    keys.save_key(endpoint, key)
    return bool(key)

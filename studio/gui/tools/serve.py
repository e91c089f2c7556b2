"""The Serve tab: the switch for the OpenAI API, and what a client needs to know.

The server has a process of its own, so that it neither waits for training and chat nor holds them up.
"""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QApplication, QLineEdit, QStackedWidget, QWidget

from studio import paths
from studio.config import ServeConfig
from studio.config.serve import KEY_VARIABLE
from studio.data.unanswered import snippets
from studio.errors import StudioError
from studio.events import Event, Listening, Log, Monitor, Progress, Traffic
from studio.gui import theme
from studio.gui.export.snippet import SnippetBox
from studio.gui.tools.sources import Sources
from studio.gui.tools.tool import SETTINGS_WIDTH
from studio.gui.widgets import (
    Badge,
    Banner,
    Button,
    Card,
    Combo,
    EmptyState,
    Form,
    Label,
    Stat,
    column,
    row,
    rule,
    scrolling,
)
from studio.gui.widgets.panels import ProgressBar, describe
from studio.gui.worker import Lane, Task, Worker
from studio.jobs.job import Job
from studio.jobs.launch import run_apart
from studio.models.lineage import known_of
from studio.serving import keys

_LABEL_WIDTH = 64


class _Detail(QWidget):
    """Something that a client needs, with a button that copies it."""

    def __init__(self, name: str, field: QLineEdit | Combo) -> None:
        super().__init__()
        self._field = field
        field.setAccessibleName(name)
        label = Label(name, "strong")
        label.setFixedWidth(_LABEL_WIDTH)
        self.copy_button = Button("", self._copy, role="quiet", icon="copy", tip=f"Copy the {name.lower()}")
        row(label, (field, 1), self.copy_button, on=self)

    def _copy(self) -> None:
        field = self._field
        QApplication.clipboard().setText(field.currentText() if isinstance(field, Combo) else field.text())


class ServerPanel(Card):
    """A server that is on."""

    def __init__(self) -> None:
        super().__init__()
        self._programs: dict[str, str] = {}
        self.reach = Label(role="muted", elide=True)
        self.url = QLineEdit(readOnly=True)
        self.models = Combo()
        self.models.changed.connect(self._show_program)
        self.key = QLineEdit(readOnly=True, echoMode=QLineEdit.EchoMode.Password)
        fields: dict[str, QLineEdit | Combo] = {"Base URL": self.url, "Model": self.models, "Key": self.key}
        self.details = {name: _Detail(name, field) for name, field in fields.items()}
        self.running = Stat("Answering")
        self.waiting = Stat("Waiting")
        self.answers = Stat("Answered")
        self.tokens = Stat("Tokens written")
        self.snippet = SnippetBox()
        content = column(
            row(Badge("Serving", "success"), (self.reach, 1), gap=10),
            column(*self.details.values(), gap=6),
            row(self.running, self.waiting, self.answers, self.tokens, None, gap=32),
            rule(),
            self.snippet,
            None,
        )
        self.body.addLayout(content)

    def show_server(self, listening: Listening, key: str | None, is_open: bool) -> None:
        who = "Other computers can use it, with the key." if is_open else "Only this computer can use it."
        self.reach.setText(f"{who} It stops with the window.")
        self.url.setText(listening.url)
        self.models.set_choices({name: name for name in listening.models})
        self.key.setText(key or "")
        self.key.setCursorPosition(0)
        self.details["Key"].setVisible(bool(key))
        self.show_traffic(Traffic(0, 0, 0, 0))
        self.show_programs({})

    def show_programs(self, programs: dict[str, str]) -> None:
        self._programs = programs
        self._show_program()

    def show_traffic(self, traffic: Traffic) -> None:
        self.running.set(f"{traffic.running:,}")
        self.waiting.set(f"{traffic.waiting:,}")
        self.answers.set(f"{traffic.answers:,}")
        self.tokens.set(f"{traffic.tokens:,}")

    def _show_program(self) -> None:
        title = "Call it from Python" + f", with the key in {KEY_VARIABLE}" * bool(self.key.text())
        self.snippet.show_code(title, self._programs.get(self.models.value(), ""))


class ServeTool(QWidget):
    serving_changed = Signal(str)  # the server's address, or nothing once it has stopped
    failed_unseen = Signal(object)  # a StudioError

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self.task: Task | None = None
        # One for as long as the window is open, so clients outlast a restart.
        self._new_key = keys.generate()
        self.sources = Sources(1)
        self.form = Form(ServeConfig, editors={"sources": self.sources})
        self.start_button = Button("Start serving", self.start, role="primary", icon="play")
        self.stop_button = Button("Stop serving", self.stop, icon="stop")
        self.status = Label(role="muted", elide=True)
        self._bar = ProgressBar()
        self._progress = QWidget()
        column(self.status, self._bar, gap=6, on=self._progress)
        self._settings = scrolling(column(Card(self.form), None))
        left = QWidget()
        left.setFixedWidth(SETTINGS_WIDTH)
        column((self._settings, 1), self._progress, self.start_button, self.stop_button, on=left)

        self.banner = Banner()
        self.panel = ServerPanel()
        self._pages = QStackedWidget()
        self._pages.addWidget(
            EmptyState(
                "broadcast",
                "Use your models from other programs",
                "Anything that speaks the OpenAI API can call them: your own code, an editor, an agent. Each is "
                "asked as it was trained, and you can go on training and chatting meanwhile.",
            )
        )
        self._pages.addWidget(scrolling(column(self.panel, None)))
        layout = row(left, (column(self.banner, (self._pages, 1)), 1), gap=theme.PAD, on=self)
        layout.setContentsMargins(0, theme.GAP, 0, 0)
        self._show_state()

    def open_source(self, source: str) -> None:
        if self.task:
            if source not in self.sources.value():
                self.banner.show_message("Stop the server before choosing another model.")
            return
        if [source] != self.sources.value():
            # Trust and names were given to other models, and their rows may be out of sight.
            self.form.set_values({"sources": [source], "names": [], "trust_remote_code": False})
        self.start_button.setFocus()

    def start(self) -> None:
        self.banner.clear()
        if not self.sources.value():
            self._show_error(StudioError("Choose one first.", field="sources"))
            return
        config = self.form.parse(sources=list(map(_from_anywhere, self.sources.value())))
        if not config:
            return
        key = keys.given() or (self._new_key if config.needs_key else None)
        self.task = self._worker.submit(
            partial(run_apart, Job("serve", config), {KEY_VARIABLE: key or ""}),
            on_event=partial(self._note, config, key),
            on_error=self._failed,
            on_cancel=self._ended,
            lane=Lane.SERVER,
        )
        self._show_state()
        self._show_progress(Progress("Starting"))
        self.stop_button.setFocus()

    def stop(self) -> None:
        if self.task:
            self.task.cancel()
            self.stop_button.setEnabled(False)
            self._show_progress(Progress("Stopping"))

    def _note(self, config: ServeConfig, key: str | None, event: Event) -> None:
        if not self.task or self.task.monitor.cancelled:
            return
        match event:
            case Progress():
                self._show_progress(event)
            case Log(level="warning"):
                self.banner.show_message(event.text, "warning")
            case Traffic():
                self.panel.show_traffic(event)
            case Listening():
                self._progress.hide()
                self.panel.show_server(event, key, config.needs_key)
                self._pages.setCurrentIndex(1)
                self.serving_changed.emit(event.url)
                job = partial(_programs, config, event, bool(key))
                self._worker.submit(job, on_done=self.panel.show_programs, lane=Lane.QUICK)

    def _show_progress(self, progress: Progress) -> None:
        self.status.setText(describe(progress))
        self._bar.set(progress.done, progress.total)
        self._progress.show()

    def _show_state(self) -> None:
        is_on = self.task is not None
        self.form.setEnabled(not is_on)
        self.start_button.setVisible(not is_on)
        self.stop_button.setVisible(is_on)
        self.stop_button.setEnabled(True)
        self._progress.hide()
        self._pages.setCurrentIndex(0)

    def _ended(self) -> None:
        self.task = None
        self.banner.clear()
        self._show_state()
        self.serving_changed.emit("")

    def _failed(self, error: StudioError) -> None:
        self._ended()
        self._show_error(error)
        if not self.isVisible():
            self.failed_unseen.emit(error)

    def _show_error(self, error: StudioError) -> None:
        if error.field == "model":  # The look-up names a run file's setting.
            error = StudioError(error.cause, error.remedy, field="sources")
        if self.form.show_error(error):
            self._settings.ensureWidgetVisible(self.form.rows[str(error.field)])
        else:
            self.banner.show_error(error)


def _from_anywhere(source: str) -> str:
    """The server's process starts in another folder."""
    path = paths.expand(source)
    return str(path.absolute()) if path.exists() else source


def _programs(config: ServeConfig, listening: Listening, has_key: bool, monitor: Monitor) -> dict[str, str]:
    return {
        name: snippets.for_openai(known_of(source), name, listening.url, has_key=has_key)
        for name, source in zip(listening.models, config.sources, strict=True)
    }

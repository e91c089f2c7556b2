"""The main window: builds each screen when it is first needed, and joins the screens up."""

import gc
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QCloseEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QGridLayout, QWidget

from studio import paths, staging
from studio.config import ResumeConfig, RunConfig
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui import focus, theme
from studio.gui.actions.condition import is_removed
from studio.gui.actions.next_run import NextRun
from studio.gui.actions.run_actions import RunActions
from studio.gui.notices import Notices
from studio.gui.screens import Screen, Screens
from studio.gui.sidebar import PLACES, Sidebar
from studio.gui.trainer import Trainer, occupied
from studio.gui.widgets import ProgressPanel, ask, column, row
from studio.gui.worker import Lane, Worker
from studio.jobs import queue
from studio.jobs.job import import_engine
from studio.runs.history import RunHistory

NOTICE_LIFT = 72  # clear of the buttons along the bottom of a page


def _load_engine(monitor: Monitor) -> None:
    """Imports torch while the user is still choosing."""
    import_engine()
    gc.freeze()  # Its objects live for ever, and walking them would stall the window.


class Window(QWidget):
    closed = Signal()

    def __init__(self, worker: Worker | None = None) -> None:
        super().__init__()
        problem = None
        try:
            theme.apply(Settings.load().theme)
        except StudioError as error:
            theme.apply()
            problem = StudioError(error.cause, "Change any setting to write it afresh.")
        self.setWindowTitle("Whetstone")
        self.setMinimumSize(1100, 640)
        self.resize(QSize(1280, 800).boundedTo(self.screen().availableSize()))
        self.worker = worker or Worker(self)
        self.trainer = Trainer(self.worker, self)
        self.run_actions = RunActions(self.worker, self.trainer, self)
        self.sidebar = Sidebar(self.trainer)
        self.notices = Notices(self.worker, self.trainer, self._is_showing, self)
        self.screens = Screens(self.worker, self.trainer, self.run_actions)
        self._leaving = False
        floating = column(None, row(None, self.notices, None), gap=0)
        floating.setContentsMargins(0, 0, 0, NOTICE_LIFT)
        layers = QGridLayout()
        layers.addWidget(self.screens, 0, 0)
        layers.addLayout(floating, 0, 0)
        row(self.sidebar, (layers, 1), gap=0, on=self)
        self._connect()
        QShortcut(QKeySequence.StandardKey.Quit, self, self.close)
        self.go(self.screens.wizard)
        self.screens.setFocus()
        if problem:
            self.show_error(problem)

    def _connect(self) -> None:
        self.sidebar.chosen.connect(self.visit)
        self.worker.idle.connect(self._close_if_leaving)

        screens = self.screens
        screens.start_requested.connect(self.start)
        screens.queue_requested.connect(self.enqueue)
        screens.edit_requested.connect(self.edit)
        screens.fix_requested.connect(self.edit)
        screens.new_requested.connect(lambda: self.go(screens.wizard))
        screens.left_behind.connect(self._mark)
        screens.open_requested.connect(self.open_run)
        screens.chat_requested.connect(self.chat)
        screens.export_requested.connect(self.export)
        screens.serving_changed.connect(self.sidebar.show_serving)
        screens.failed.connect(self.show_error)

        actions = self.run_actions
        actions.failed.connect(self.show_error)
        actions.trashed.connect(self._trashed)
        actions.resume_requested.connect(self.resume)
        actions.follow_requested.connect(self.follow)
        actions.chat_requested.connect(self.chat)
        actions.export_requested.connect(self.export)
        actions.test_requested.connect(self.test)
        actions.predict_requested.connect(self.predict)
        actions.serve_requested.connect(self.serve)
        actions.next_run_requested.connect(self.prepare)
        actions.clone_requested.connect(lambda config: self.go(screens.wizard).clone(config))
        actions.continue_requested.connect(lambda config: self.go(screens.wizard).build_on(config))
        actions.compare_requested.connect(lambda folders: self.go(screens.compare).show_runs(folders))

        self.notices.resume_requested.connect(actions.resume)
        self.notices.follow_requested.connect(self.follow)
        self.notices.open_requested.connect(self.open_run)
        self.notices.queue_requested.connect(lambda: self.go(screens.queue))

    @property
    def current(self) -> str:
        """The name of the screen that is showing."""
        screen = self.screens.currentWidget()
        return screen.objectName() if screen else ""

    def go(self, screen: Screen) -> Screen:
        self.screens.setCurrentWidget(screen)
        self._mark()
        return screen

    def visit(self, place: str) -> None:
        """Goes to a place in the sidebar."""
        if place == "live":
            self.show_live()
        elif place == "serve":
            self.serve()
        else:
            self.go(self.screens.named(place))

    def warm_up(self) -> None:
        """What can wait until the window has been painted."""
        self.notices.offer_recovery()
        self._prepare()

    def start_demo(self) -> None:
        self._prepare()
        self.start(RunConfig.load(paths.samples_dir() / "sft.toml"))

    def start(self, config: RunConfig) -> None:
        if self._leaving:  # The wizard may have been waiting for its estimate.
            return
        if self.trainer.task:
            self.enqueue(config, {}, True)
        else:
            self.trainer.start(config)
            self.show_live()

    def resume(self, request: ResumeConfig) -> None:
        if self.trainer.task:
            self.show_error(occupied())
        else:
            self.trainer.resume(request)
            self.show_live()

    def follow(self, path: Path) -> None:
        if self.trainer.task:
            self.show_error(occupied())
        else:
            self.trainer.follow(path)
            self.show_live()

    def enqueue(self, config: RunConfig, sweep: dict[str, list[Any]], start: bool) -> None:
        def added(_: object) -> None:
            if (start or self.trainer.task) and not self._leaving:
                self.trainer.start_queue()
            self.go(self.screens.queue).refresh()

        def refused(error: StudioError) -> None:
            if start:  # The wizard has been cleared for the next run.
                self.edit(config)
            self.go(self.screens.wizard).show_error(error)

        self.worker.submit(
            lambda _: queue.add(config, sweep), on_done=added, on_error=refused, lane=Lane.QUICK
        )

    def show_live(self) -> None:
        self.go(self.screens.run).show_live()
        self.sidebar.mark("live")

    def open_run(self, path: Path) -> None:
        self.go(self.screens.run).show_run(path)

    def edit(self, config: RunConfig, error: StudioError | None = None) -> None:
        self.go(self.screens.wizard).load(config)
        if error:
            self.screens.wizard.show_error(error)

    def prepare(self, run: NextRun) -> None:
        wizard = self.go(self.screens.wizard)
        wizard.clone(run.config)
        wizard.draft.update(run.changes)
        if run.model:
            wizard.draft.set_model(run.model)
        wizard.go(run.step)
        if wizard.current == run.step:  # Otherwise an earlier step has something to say.
            wizard.step(run.step).banner.show_message(run.note)

    def test(self, source: str, mistakes: bool = False) -> None:
        self.screens.test.open_source(source, mistakes)
        self.go(self.screens.test)

    def predict(self, source: str) -> None:
        self.go(self.screens.tools).open_predict(source)

    def serve(self, source: str | None = None) -> None:
        self.go(self.screens.tools).open_serve(source)

    def chat(self, source: str) -> None:
        self.go(self.screens.chat).open_source(source)

    def export(self, source: str) -> None:
        self.go(self.screens.export).open_source(source)

    def show_error(self, error: StudioError) -> None:
        self.notices.show_error(error)

    def leave(self) -> None:
        """Closes without asking, once the run in progress has saved its checkpoint. One on another machine goes on."""
        self._leaving = True
        if self.trainer.task and not self.trainer.handed_over:
            self.notices.post("Saving a checkpoint. Whetstone will close by itself.", dismissible=False)
            self.setEnabled(False)
        else:
            self.hide()
        self.trainer.detach()
        self.worker.cancel_all()
        self._close_if_leaving()

    def focusNextPrevChild(self, forward: bool) -> bool:
        focus.order_tabs(self)
        held = self.focusWidget()
        moved = super().focusNextPrevChild(forward)
        if held and not (held.isVisible() and held.isEnabled()):  # Qt has moved the focus, and not the user.
            self._leave_sidebar()
        return moved

    def closeEvent(self, event: QCloseEvent) -> None:
        if not self.worker.pending:
            self.closed.emit()
            return
        event.ignore()
        if not self._leaving and self._may_leave():
            self.leave()

    def _mark(self) -> None:
        self.sidebar.mark(self.current if self.current in PLACES else "runs")
        if self.focusWidget() is not self.sidebar.buttons.get(self.current):
            self._leave_sidebar()

    def _leave_sidebar(self) -> None:
        """A focus ring around another place than the one that is showing would look like a second choice."""
        if self.sidebar.isAncestorOf(self.focusWidget()):
            self.screens.setFocus(Qt.FocusReason.OtherFocusReason)

    def _prepare(self) -> None:
        self.worker.submit(_load_engine)
        self.worker.submit(lambda _: staging.sweep(), lane=Lane.SLOW)

    def _may_leave(self) -> bool:
        if self.trainer.task and self.trainer.handed_over:
            machine = self.trainer.handed_over.machine
            if self.trainer.task.monitor.paused:
                text = f"It stays paused on {machine} until you continue it. A rented machine is billed meanwhile."
                return ask(self, "Quit, and leave the run paused?", text, "Quit")
            text = (
                f"It keeps training on {machine}, and Whetstone catches up when you open it again. Until then, no "
                "checkpoint is copied here and the queue waits."
            )
            return ask(self, "Quit, and leave the run training?", text, "Quit")
        if self.trainer.task:
            text = "A checkpoint is saved first, so that you can resume it from Runs."
            return ask(self, "Stop the run and quit?", text, "Save and quit")
        if self.sidebar.serving.isVisible():
            text = "Programs that use it get no more answers, and any other work in progress is cancelled."
            return ask(self, "Stop the server and quit?", text, "Quit")
        views = [view for name, view in self.screens.built.items() if name in ("test", "export", "tools")]
        if any(panel.task for view in views for panel in view.findChildren(ProgressPanel)):
            return ask(
                self, "Cancel the work in progress and quit?", "Nothing half-written is left behind.", "Quit"
            )
        return True

    def _close_if_leaving(self) -> None:
        if self._leaving and not self.worker.pending:
            self.hide()
            self.closed.emit()

    def _is_showing(self, history: RunHistory) -> bool:
        return self.current == "run" and self.screens.run.history is history

    def _trashed(self) -> None:
        history = self.trainer.history
        if history and history.path and is_removed(history.path):
            self.sidebar.live.hide()
        if self.current == "run":
            self.go(self.screens.runs)

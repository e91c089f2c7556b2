"""The main window: builds each screen when it is first needed, and joins the screens up."""

import gc
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from PySide6.QtCore import QSize, Signal
from PySide6.QtGui import QCloseEvent, QKeySequence, QShortcut
from PySide6.QtWidgets import QStackedWidget, QWidget

from studio import paths
from studio.config import RunConfig
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui import focus, screens, theme
from studio.gui.notices import Notices
from studio.gui.sidebar import PLACES, Sidebar
from studio.gui.trainer import Trainer
from studio.gui.views.actions import RunActions
from studio.gui.widgets import ProgressPanel, ask, column, row
from studio.gui.worker import Worker
from studio.jobs import queue


def _load_engine(monitor: Monitor) -> None:
    """Imports torch while the user is still choosing."""
    import_module("studio.jobs.training")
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
        self.run_actions = RunActions(self.worker, self)
        self.sidebar = Sidebar(self.trainer)
        self.notices = Notices(self)
        self.current = ""
        self._views: dict[str, Any] = {}
        self._leaving = False
        self._stack = QStackedWidget()
        row(self.sidebar, (column(self.notices, (self._stack, 1), gap=0), 1), gap=0, on=self)

        self.sidebar.chosen.connect(self._navigate)
        self.trainer.starting.connect(self._make_room)
        self.worker.idle.connect(self._close_if_leaving)
        actions = self.run_actions
        actions.failed.connect(self.show_error)
        actions.trashed.connect(self._trashed)
        actions.resume_requested.connect(self.resume)
        actions.chat_requested.connect(self.chat)
        actions.export_requested.connect(self.export)
        actions.clone_requested.connect(lambda config: self.go("wizard").clone(config))
        actions.continue_requested.connect(lambda config: self.go("wizard").build_on(config))
        actions.compare_requested.connect(lambda folders: self.go("compare").show_runs(folders))
        QShortcut(QKeySequence.StandardKey.Quit, self, self.close)
        self.go("wizard")
        self._stack.setFocus()
        if problem:
            self.show_error(problem)

    def view(self, name: str) -> Any:
        if name not in self._views:
            self._views[name] = screens.build(name, self)
            self._stack.addWidget(self._views[name])
        return self._views[name]

    def go(self, name: str) -> Any:
        self.current = name
        self._stack.setCurrentWidget(self.view(name))
        self.sidebar.mark(name if name in PLACES else "runs")
        return self.view(name)

    def warm_up(self) -> None:
        """What can wait until the window has been painted."""
        self.notices.offer_recovery()
        self.worker.submit(_load_engine)

    def start_demo(self) -> None:
        self.worker.submit(_load_engine)
        self.start(RunConfig.load(paths.samples_dir() / "sft.toml"))

    def start(self, config: RunConfig) -> None:
        if self.trainer.task:
            self.enqueue(config, {}, True)
        else:
            self.trainer.start(config)
            self.show_live()

    def resume(self, path: Path) -> None:
        if self.trainer.task:
            self.show_error(StudioError("Another run is training.", "Wait for it to end, or stop it first."))
        else:
            self.trainer.resume(path)
            self.show_live()

    def enqueue(self, config: RunConfig, sweep: dict[str, list[Any]], start: bool) -> None:
        def added(_: object) -> None:
            if start or self.trainer.task:
                self.trainer.start_queue()
            self.go("queue").refresh()

        def refused(error: StudioError) -> None:
            if start:  # The wizard has been cleared for the next run.
                self.edit(config)
            self.go("wizard").show_error(error)

        self.worker.submit(lambda _: queue.add(config, sweep), on_done=added, on_error=refused, light=True)

    def show_live(self) -> None:
        self.go("run").show_live()
        self.sidebar.mark("live")

    def open_run(self, path: Path) -> None:
        self.go("run").show_run(path)

    def edit(self, config: RunConfig, error: StudioError | None = None) -> None:
        self.go("wizard").load(config)
        if error:
            self.view("wizard").show_error(error)

    def chat(self, source: str) -> None:
        self.go("chat").open_source(source)

    def export(self, source: str) -> None:
        self.go("export").open_source(source)

    def show_error(self, error: StudioError) -> None:
        self.notices.post(str(error), "error")

    def leave(self) -> None:
        """Closes without asking, once the run in progress has saved its checkpoint."""
        self._leaving = True
        if self.trainer.task:
            self.notices.post("Saving a checkpoint. Whetstone will close by itself.", dismissible=False)
            self.setEnabled(False)
        else:
            self.hide()
        self.trainer.stop()
        self.worker.cancel_all()
        self._close_if_leaving()

    def focusNextPrevChild(self, forward: bool) -> bool:
        focus.order_tabs(self)
        return super().focusNextPrevChild(forward)

    def closeEvent(self, event: QCloseEvent) -> None:
        if not self.worker.pending:
            self.closed.emit()
            return
        event.ignore()
        if not self._leaving and self._may_leave():
            self.leave()

    def _may_leave(self) -> bool:
        if self.trainer.task:
            text = "A checkpoint is saved first, so that you can resume it from Runs."
            return ask(self, "Stop the run and quit?", text, "Save and quit")
        views = [self._views[name] for name in ("export", "tools") if name in self._views]
        if any(panel.task for view in views for panel in view.findChildren(ProgressPanel)):
            return ask(
                self, "Cancel the work in progress and quit?", "Nothing half-written is left behind.", "Quit"
            )
        return True

    def _close_if_leaving(self) -> None:
        if self._leaving and not self.worker.pending:
            self.hide()
            self.closed.emit()

    def _navigate(self, place: str) -> None:
        (self.show_live if place == "live" else partial(self.go, place))()

    def _make_room(self) -> None:
        if "chat" in self._views:
            self._views["chat"].release()

    def _trashed(self) -> None:
        record = self.trainer.record
        if record and record.path and not record.path.exists():
            self.sidebar.live.hide()
        if self.current == "run":
            self.go("runs")

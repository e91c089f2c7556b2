"""Every screen, built when it is first needed. The imports wait too, so that the window opens quickly."""

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QStackedWidget

from studio.gui.actions.run_actions import RunActions
from studio.gui.trainer import Trainer
from studio.gui.widgets import Page
from studio.gui.worker import Worker

if TYPE_CHECKING:
    from studio.gui.chat.view import ChatView
    from studio.gui.compare.view import CompareView
    from studio.gui.export.view import ExportView
    from studio.gui.queue.view import QueueView
    from studio.gui.run.view import RunView
    from studio.gui.runs.view import RunsView
    from studio.gui.settings.view import SettingsView
    from studio.gui.test.view import TestView
    from studio.gui.tools.view import ToolsView
    from studio.gui.wizard.wizard import Wizard

Screen = TypeVar("Screen", bound=Page)


class Screens(QStackedWidget):
    """The signals pass on what a screen asks of the window."""

    start_requested = Signal(object)  # a RunConfig
    queue_requested = Signal(object, object, bool)  # a RunConfig, a sweep's values, and whether to start
    edit_requested = Signal(object)  # a RunConfig to open in the wizard
    fix_requested = Signal(object, object)  # the same, and the error that it gave
    new_requested = Signal()
    left_behind = Signal()  # The run on show is no longer the latest.
    open_requested = Signal(object)  # a run folder
    chat_requested = Signal(str)
    export_requested = Signal(str)
    serving_changed = Signal(str)  # the server's address, or nothing once it has stopped
    failed = Signal(object)  # an error on a screen that is not showing

    def __init__(self, worker: Worker, trainer: Trainer, actions: RunActions) -> None:
        super().__init__()
        self._worker = worker
        self._trainer = trainer
        self._actions = actions
        self.built: dict[str, Page] = {}

    def named(self, name: str) -> Page:
        return getattr(self, name)

    @cached_property
    def wizard(self) -> "Wizard":
        from studio.gui.wizard.wizard import Wizard

        wizard = Wizard(self._worker)
        wizard.start_requested.connect(self.start_requested)
        wizard.queue_requested.connect(self.queue_requested)
        self._trainer.changed.connect(lambda: wizard.set_training(self._trainer.task is not None))
        return self._add("wizard", wizard)

    @cached_property
    def run(self) -> "RunView":
        from studio.gui.run.view import RunView

        view = RunView(self._worker, self._trainer, self._actions)
        view.fix_requested.connect(self.fix_requested)
        view.left_behind.connect(self.left_behind)
        return self._add("run", view)

    @cached_property
    def runs(self) -> "RunsView":
        from studio.gui.runs.view import RunsView

        view = RunsView(self._worker, self._actions)
        view.open_requested.connect(self.open_requested)
        view.new_requested.connect(self.new_requested)
        return self._add("runs", view)

    @cached_property
    def queue(self) -> "QueueView":
        from studio.gui.queue.view import QueueView

        view = QueueView(self._worker, self._trainer, self._actions)
        view.open_requested.connect(self.open_requested)
        view.new_requested.connect(self.new_requested)
        view.edit_requested.connect(self.edit_requested)
        return self._add("queue", view)

    @cached_property
    def compare(self) -> "CompareView":
        from studio.gui.compare.view import CompareView

        return self._add("compare", CompareView(self._worker))

    @cached_property
    def test(self) -> "TestView":
        from studio.gui.test.view import TestView

        view = TestView(self._worker)
        view.predict_requested.connect(self._actions.predict_requested)
        view.next_run_requested.connect(self._actions.train_on_corrections)
        return self._add("test", view)

    @cached_property
    def chat(self) -> "ChatView":
        from studio.gui.chat.view import ChatView

        view = ChatView(self._worker, self)
        view.train_requested.connect(self.edit_requested)
        self._trainer.starting.connect(view.release)
        return self._add("chat", view)

    @cached_property
    def export(self) -> "ExportView":
        from studio.gui.export.view import ExportView

        view = ExportView(self._worker, self)
        view.result_panel.serve_requested.connect(self._actions.serve_requested)
        return self._add("export", view)

    @cached_property
    def tools(self) -> "ToolsView":
        from studio.gui.tools.view import ToolsView

        view = ToolsView(self._worker, self)
        view.train_requested.connect(self.edit_requested)
        view.start_requested.connect(self.start_requested)
        view.export_requested.connect(self.export_requested)
        view.chat_requested.connect(self.chat_requested)
        view.serve.serving_changed.connect(self.serving_changed)
        view.serve.failed_unseen.connect(self.failed)
        return self._add("tools", view)

    @cached_property
    def settings(self) -> "SettingsView":
        from studio.gui.settings.view import SettingsView

        return self._add("settings", SettingsView(self._worker))

    def _add(self, name: str, screen: Screen) -> Screen:
        screen.setObjectName(name)
        self.built[name] = screen
        self.addWidget(screen)
        return screen

"""Builds each screen and connects it to the window. The imports wait, so that the window opens quickly."""

from typing import TYPE_CHECKING, Any

from PySide6.QtWidgets import QWidget

if TYPE_CHECKING:
    from studio.gui.window import Window


def build(name: str, window: "Window") -> QWidget:
    worker, trainer, actions = window.worker, window.trainer, window.run_actions
    view: Any
    match name:
        case "wizard":
            from studio.gui.wizard.wizard import Wizard

            view = Wizard(worker)
            view.start_requested.connect(window.start)
            view.queue_requested.connect(window.enqueue)
        case "run":
            from studio.gui.views.run import RunView

            view = RunView(worker, trainer, actions)
            view.fix_requested.connect(window.edit)
        case "runs" | "queue":
            from studio.gui.views.queue import QueueView
            from studio.gui.views.runs import RunsView

            view = RunsView(worker, actions) if name == "runs" else QueueView(worker, trainer, actions)
            view.open_requested.connect(window.open_run)
            view.new_requested.connect(lambda: window.go("wizard"))
            if name == "queue":
                view.edit_requested.connect(window.edit)
        case "compare":
            from studio.gui.views.compare import CompareView

            view = CompareView(worker)
        case "chat":
            from studio.gui.chat import ChatView

            view = ChatView(worker, window)
            view.train_requested.connect(window.edit)
        case "export":
            from studio.gui.export import ExportView

            view = ExportView(worker, window)
        case "tools":
            from studio.gui.tools import ToolsView

            view = ToolsView(worker, window)
            view.train_requested.connect(window.edit)
            view.start_requested.connect(window.start)
            view.export_requested.connect(window.export)
            view.chat_requested.connect(window.chat)
        case "settings":
            from studio.gui.views.settings import SettingsView

            view = SettingsView(worker)
    return view

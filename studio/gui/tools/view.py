"""The tabs of the Tools screen."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QTabWidget, QWidget

from studio.gui.tools.merge import MergeTool
from studio.gui.tools.predict import PredictTool
from studio.gui.tools.prune import PruneTool
from studio.gui.tools.serve import ServeTool
from studio.gui.widgets import Page
from studio.gui.worker import Worker


class ToolsView(Page):
    start_requested = Signal(object)  # a RunConfig to run at once
    train_requested = Signal(object)  # a RunConfig to open in the wizard
    export_requested = Signal(str)
    chat_requested = Signal(str)

    def __init__(self, worker: Worker, parent: QWidget | None = None) -> None:
        subtitle = "Answer a sheet, serve models to other programs, prune one, or merge several."
        super().__init__("Tools", subtitle, parent)
        self.predict = PredictTool(worker)
        self.serve = ServeTool(worker)
        self.prune = PruneTool(worker)
        self.merge = MergeTool(worker)
        self.prune.start_requested.connect(self.start_requested)
        self.prune.train_requested.connect(self.train_requested)
        self.tabs = QTabWidget()
        self.tabs.addTab(self.predict, "Predict")
        self.tabs.addTab(self.serve, "Serve")
        for tool, title in ((self.prune, "Prune"), (self.merge, "Merge")):
            tool.export_requested.connect(self.export_requested)
            tool.chat_requested.connect(self.chat_requested)
            self.tabs.addTab(tool, title)
        self.body.addWidget(self.tabs, 1)

    def open_predict(self, source: str) -> None:
        self.tabs.setCurrentWidget(self.predict)
        self.predict.open_source(source)

    def open_serve(self, source: str | None = None) -> None:
        self.tabs.setCurrentWidget(self.serve)
        if source:
            self.serve.open_source(source)

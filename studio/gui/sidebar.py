"""The way to each screen, the run in progress, and the server while it is on."""

from functools import partial
from urllib.parse import urlsplit

from PySide6.QtCore import Signal
from PySide6.QtGui import QIcon, QKeySequence
from PySide6.QtWidgets import QFrame

from studio import paths
from studio.gui.trainer import Trainer
from studio.gui.widgets import Button, Choice, Label, column, row, set_tip
from studio.gui.widgets.panels import ProgressBar

PLACES = {
    "wizard": ("New run", "plus-circle"),
    "runs": ("Runs", "list-bullets"),
    "queue": ("Queue", "queue"),
    "test": ("Test", "target"),
    "chat": ("Chat", "chats-circle"),
    "export": ("Export", "export"),
    "tools": ("Tools", "wrench"),
    "settings": ("Settings", "gear"),
}


class Sidebar(QFrame):
    chosen = Signal(str)  # one of PLACES, "live" or "serve"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self.setProperty("role", "sidebar")
        self.setFixedWidth(188)
        logo = Label()
        logo.setPixmap(QIcon(str(paths.resource("icon.svg"))).pixmap(28, 28))
        brand = row(logo, Label("Whetstone", "heading"), None, gap=9)
        brand.setContentsMargins(7, 12, 0, 18)
        self.buttons = {}
        for number, (place, (text, icon)) in enumerate(PLACES.items(), 1):
            button = Button(f" {text}", partial(self.chosen.emit, place), role="nav", icon=icon)
            button.setCheckable(True)
            button.setShortcut(QKeySequence(f"Ctrl+{number}"))
            set_tip(button, button.shortcut().toString(QKeySequence.SequenceFormat.NativeText))
            self.buttons[place] = button
        self.live = Choice("", " ")
        self._bar = ProgressBar()
        self.live.setAccessibleName("The latest run")
        self.live.body.addSpacing(4)
        self.live.body.addWidget(self._bar)
        self.live.clicked.connect(partial(self.chosen.emit, "live"))
        self.serving = Choice("Serving", " ")
        self.serving.badge.set("On", "success")
        self.serving.clicked.connect(partial(self.chosen.emit, "serve"))
        *upper, settings = self.buttons.values()
        layout = column(brand, *upper, None, self.serving, self.live, gap=2, margin=12, on=self)
        layout.addSpacing(8)
        layout.addWidget(settings)
        self.live.hide()
        self.serving.hide()
        trainer.changed.connect(self._show_run)

    def mark(self, place: str) -> None:
        for other, button in self.buttons.items():
            button.setChecked(other == place)
        self.live.set_chosen(place == "live")

    def show_serving(self, url: str) -> None:
        self.serving.text.setText(urlsplit(url).netloc)
        self.serving.setVisible(bool(url))

    def _show_run(self) -> None:
        if history := self._trainer.history:
            share = (
                f", {history.step / history.total_steps:.0%}"
                if history.total_steps and self._trainer.task
                else ""
            )
            self.live.title.setText(history.name)
            self.live.text.setText(self._trainer.state.capitalize() + share)
            self._bar.set(history.step, history.total_steps or 1)
            self.live.show()

"""News that must reach the user on any screen: a run has ended, or was cut off by a crash."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from PySide6.QtWidgets import QApplication, QSystemTrayIcon, QWidget

from studio.events import Monitor
from studio.gui import theme
from studio.gui.widgets import Banner, column
from studio.jobs import queue
from studio.runs.catalog import RunSummary, list_runs
from studio.runs.folder import RunFolder
from studio.runs.history import RunHistory

if TYPE_CHECKING:
    from studio.gui.window import Window

Action = tuple[str, Callable[[], Any]]


def _unfinished(monitor: Monitor) -> tuple[list[RunSummary], int]:
    interrupted = [entry for entry in list_runs() if entry.state == "interrupted"]
    return interrupted, sum(item.waiting for item in queue.items())


class Notices(QWidget):
    def __init__(self, window: "Window") -> None:
        super().__init__(window)
        self._window = window
        self._tray: QSystemTrayIcon | None = None
        self.banner = Banner()
        column(self.banner, on=self).setContentsMargins(theme.MARGIN, theme.GAP, theme.MARGIN, 0)
        self.hide()
        window.trainer.ended.connect(self._run_ended)

    def post(
        self, text: str, tone: str = "info", actions: Sequence[Action] = (), dismissible: bool = True
    ) -> None:
        """Any of the buttons also takes the notice away."""
        buttons = [(name, partial(self._act, action)) for name, action in actions]
        self.banner.show_message(text, tone, [*buttons, ("Dismiss", self.hide)] if dismissible else buttons)
        self.show()

    def offer_recovery(self) -> None:
        self._window.worker.submit(
            _unfinished, on_done=self._offer, on_error=self._window.show_error, light=True
        )

    def _act(self, action: Callable[[], Any]) -> None:
        self.hide()
        action()

    def _offer(self, found: tuple[list[RunSummary], int]) -> None:
        interrupted, waiting = found
        if interrupted:
            entry = interrupted[0]
            text = f"“{entry.name}” was cut off while it was training. It can go on from its last checkpoint."
            actions = [
                ("Resume", partial(self._window.resume, entry.path)),
                ("Not now", partial(self._decline, entry)),
            ]
            self.post(text, "warning", actions, dismissible=False)
        elif waiting:
            text = (
                f"{waiting} runs are waiting in the queue."
                if waiting > 1
                else "A run is waiting in the queue."
            )
            self.post(text, "info", [("Show the queue", partial(self._window.go, "queue"))])

    def _decline(self, entry: RunSummary) -> None:
        """It stays resumable under Runs, and is not offered again."""
        self._window.worker.submit(
            lambda _: RunFolder(entry.path).update(state="stopped"),
            on_done=lambda _: self.offer_recovery(),
            on_error=self._window.show_error,
            light=True,
        )

    def _run_ended(self, record: RunHistory) -> None:
        window = self._window
        if record.state not in ("finished", "failed"):
            return
        headline = f"“{record.name}” {record.state}."
        loss = record.latest("eval_loss")
        detail = record.error or ("" if loss is None else f"Its validation loss is {loss:.3f}.")
        watching = window.current == "run" and window.view("run").record is record
        if not watching or (window.trainer.working_queue and record.error):
            actions = [("Open", partial(window.open_run, record.path))] if record.path else []
            self.post(f"{headline} {detail}", "error" if record.error else "success", actions)
        if not window.isActiveWindow():
            self.tell_desktop(headline)

    def tell_desktop(self, headline: str) -> None:
        QApplication.alert(self._window)
        if QSystemTrayIcon.isSystemTrayAvailable():
            self._tray = self._tray or QSystemTrayIcon(self._window.windowIcon(), self)
            self._tray.show()
            # Desktops read a notification's body as markup, so the run's name goes in the title.
            self._tray.showMessage(headline, "Open Whetstone to see how it went.")

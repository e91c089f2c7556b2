"""Says when all of a run is here, so that the machine that trained it can be switched off."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from studio.events import Monitor
from studio.gui.actions.condition import has_damaged_result
from studio.gui.machines.work import MachineWork
from studio.gui.widgets import Banner, column
from studio.gui.worker import Lane, Task, Worker
from studio.jobs import queue
from studio.remote import machines
from studio.remote.machines import Machine
from studio.runs.catalog import summarize
from studio.runs.folder import RunFolder

REFRESH_MS = 2000


def _standing(path: Path, monitor: Monitor) -> tuple[Machine, bool] | None:
    """The run's machine and whether other work needs it, while the run is whole here and Whetstone is still there."""
    folder = RunFolder(path)
    entry = summarize(path)
    machine = machines.find(entry.machine)
    if not (machine and machine.devices) or folder.link.exists() or has_damaged_result(folder, entry.state):
        return None
    return machine, queue.needs(machine)


class Homecoming(QWidget):
    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self._worker = worker
        self._looking: Task | None = None
        self._path: Path | None = None
        self._was_needed: bool | None = None
        self._timer = QTimer(self, singleShot=True, interval=REFRESH_MS)  # Work there may begin or end.
        self._timer.timeout.connect(self._look)
        self.banner = Banner()
        self.work = MachineWork(worker)
        self.work.progress.running_changed.connect(self._clear_banner)
        self.work.ended.connect(self._look)
        column(self.banner, self.work, gap=8, on=self)
        self.hide()

    def show_run(self, path: Path | None) -> None:
        """`path` is that of a run which has ended, and is not waiting for anything."""
        self._path = path
        self._was_needed = None
        if not self.work.progress.task:
            self.work.clear()
            self.hide()
        self._look()

    def showEvent(self, event: QShowEvent) -> None:
        self._look()

    def _clear_banner(self, *_: object) -> None:
        self._was_needed = None
        self.banner.clear()

    def _look(self) -> None:
        if self._looking:
            self._looking.abandon()
        if self._path and not self.work.progress.task:
            look = partial(_standing, self._path)
            self._looking = self._worker.submit(look, on_done=self._show, lane=Lane.QUICK)

    def _show(self, standing: tuple[Machine, bool] | None) -> None:
        if self.isVisible():
            self._timer.start()
        if not standing:
            self._clear_banner()
        if not standing or standing[1] == self._was_needed:
            return
        machine, self._was_needed = standing
        if self._was_needed:
            self.banner.show_message(
                f"All of this run is safely here. Other work still needs {machine.name}."
            )
        else:
            text = f"Everything is safely here, so {machine.name} can be switched off."
            self.banner.show_message(
                text, "success", [("Remove Whetstone from it…", partial(self.work.remove, machine))]
            )
        self.show()

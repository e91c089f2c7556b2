"""Setting a machine up, and removing Whetstone from it, with the questions that those need."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from studio.errors import StudioError
from studio.events import Event, Log, Monitor
from studio.gui.machines.adding import WIDTH
from studio.gui.widgets import Banner, Label, ProgressPanel, ask, column
from studio.gui.widgets.dialogs import QuestionDialog
from studio.gui.worker import Lane, Worker
from studio.remote import machines, ssh
from studio.remote.machines import Machine


def _set_up(machine: Machine, monitor: Monitor) -> Machine | ssh.HostKey:
    from studio.remote import installation

    try:
        return installation.set_up(machine, monitor)
    except ssh.UnknownHost:
        return ssh.offered_key(machine, monitor.check)


def _remove(machine: Machine, monitor: Monitor) -> Machine:
    from studio.remote import installation

    return installation.remove(machine, monitor)


def _accepts(parent: QWidget, machine: Machine, key: ssh.HostKey) -> bool:
    text = f"This computer has not met it before. Accept its {key.kind} host key if its owner shows the same."
    question = QuestionDialog(parent, f"Is this {machine.name}?", text, "Accept the key")
    question.setFixedWidth(WIDTH)
    question.extra.addWidget(Label(key.fingerprint, "mono", selectable=True))
    question.fit()
    agreed = bool(question.exec())
    question.deleteLater()
    return agreed


class MachineWork(QWidget):
    """Shows the progress and the outcome. It is hidden while there is neither."""

    ended = Signal()
    ready = Signal(object)  # the Machine that has been set up

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.progress = ProgressPanel(worker)
        self.banner = Banner()
        self._told: list[Log] = []
        column(self.banner, self.progress, gap=8, on=self)
        self.hide()

    def set_up(self, machine: Machine) -> None:
        self._run(_set_up, machine, partial(self._set_up_ended, machine))

    def remove(self, machine: Machine) -> None:
        text = (
            f"What it put in {machine.folder} is deleted: the program, and its copies of your data, models and "
            "runs. Everything on this computer stays."
        )
        if ask(self, f"Remove Whetstone from {machine.name}?", text, "Remove", danger=True):
            done = f"Whetstone has left nothing on {machine.name}."
            self._run(_remove, machine, lambda _: self._end(done, "success"))

    def clear(self) -> None:
        if not self.progress.task:
            self.hide()

    def _run(
        self, job: Callable[[Machine, Monitor], object], machine: Machine, then: Callable[..., None]
    ) -> None:
        self._told = []
        self.banner.clear()
        self.show()
        self.progress.run(
            partial(job, machine),
            f"Connecting to {machine.name}",
            on_event=self._event,
            on_done=then,
            on_error=self._failed,
            on_cancel=partial(self._end, "Cancelled. Trying again goes on from here.", "info"),
            lane=Lane.SLOW,
        )

    def _event(self, event: Event) -> None:
        if isinstance(event, Log):
            self._told.append(event)
            self.banner.show_message("\n".join(line.text for line in self._told))

    def _set_up_ended(self, machine: Machine, result: Machine | ssh.HostKey) -> None:
        if isinstance(result, Machine):
            warnings = [line.text for line in self._told if line.level == "warning"]
            text = " ".join([f"{machine.name} is ready: it has passed a training step.", *warnings])
            self._end(text, "warning" if warnings else "success")
            self.ready.emit(result)
            return
        if _accepts(self, machine, result):
            result.accept(machine)
            self.set_up(machine)
        else:
            machines.forget_if_untouched(machine)
            self._end("The key was not accepted, so nothing was sent.", "info")

    def _failed(self, error: StudioError) -> None:
        self._end(str(error), "error")

    def _end(self, text: str, tone: str) -> None:
        self.banner.show_message(text, tone)
        self.ended.emit()

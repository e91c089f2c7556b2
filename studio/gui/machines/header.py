"""The line above a machine's devices: its name, how it stands, and its menu."""

from functools import partial

from PySide6.QtCore import QPoint, Signal
from PySide6.QtWidgets import QMenu, QWidget

from studio.errors import StudioError
from studio.gui.machines.adding import TOKEN_NOTE, address_problem
from studio.gui.machines.work import MachineWork
from studio.gui.widgets import Button, Icon, Label, ask, column, row
from studio.gui.widgets.dialogs import ask_text
from studio.gui.widgets.wording import for_window
from studio.remote import machines
from studio.remote.link import runs_on
from studio.remote.machines import Machine


class MachineHeader(QWidget):
    changed = Signal()

    def __init__(self, machine: Machine, problem: StudioError | None, work: MachineWork) -> None:
        """`problem` is why it could not be looked at just now."""
        super().__init__()
        self._machine = machine
        self._work = work
        self.set_up_button = Button("Set up", partial(work.set_up, machine))
        self.more_button = Button(
            "", self._more, role="quiet", icon="dots-three-bold", tip=f"More for {machine.name}"
        )
        self.problem = Label(for_window(str(problem or "")), "warning", wrap=True)
        address = Label(str(machine.address), "muted", elide=True)
        line = row(
            Icon("hard-drives"),
            Label(machine.name, "strong"),
            (address, 1),
            self.set_up_button,
            self.more_button,
        )
        column(line, self.problem, gap=2, on=self)
        self.problem.setVisible(bool(problem))
        self.set_up_button.setVisible(not machine.devices or bool(problem and "set-up" in problem.remedy))
        self.setEnabled(not work.progress.task)

    def menu(self) -> QMenu:
        machine = self._machine
        menu = QMenu(self)
        menu.addAction("Set up again", partial(self._work.set_up, machine))
        menu.addAction("Change its address…", self._readdress)
        token = menu.addAction("Send my Hub token with each job", self._toggle_token)
        token.setCheckable(True)
        token.setChecked(machine.sends_token)
        menu.addSeparator()
        menu.addAction("Remove Whetstone from it…", partial(self._work.remove, machine))
        menu.addAction("Forget it…", self._forget)
        return menu

    def _more(self) -> None:
        menu = self.menu()
        button = self.more_button
        menu.popup(button.mapToGlobal(QPoint(button.width() - menu.sizeHint().width(), button.height() + 4)))

    def _readdress(self) -> None:
        machine = self._machine
        title = f"How is {machine.name} reached now?"
        text = "Paste its ssh command. Its runs stay its own, and its host key is checked anew."
        command = ask_text(self, title, text, "Change", str(machine.address), problem=address_problem)
        if command:
            self._work.set_up(machines.readdress(machine, command))

    def _toggle_token(self) -> None:
        machine = self._machine
        if machine.sends_token or ask(self, f"Send your Hub token to {machine.name}?", TOKEN_NOTE, "Send it"):
            machines.update(machine, sends_token=not machine.sends_token)
            self.changed.emit()

    def _forget(self) -> None:
        machine = self._machine
        text = "It leaves this list, with the host key that you accepted. Nothing changes on the machine."
        if runs_on(machine.name):
            text += " A run is still there: it is not stopped, and can resume only from what has come here."
        if ask(self, f"Forget {machine.name}?", text, "Forget", danger=True):
            machines.forget(machine)
            self.changed.emit()

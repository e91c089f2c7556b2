"""Asks how to reach a machine."""

from PySide6.QtWidgets import QCheckBox, QLineEdit, QWidget

from studio.errors import StudioError
from studio.gui.widgets import Combo, Label, column
from studio.gui.widgets.dialogs import QuestionDialog
from studio.remote import machines
from studio.remote.address import SshAddress, configured_hosts
from studio.remote.machines import Machine

WIDTH = 540
TOKEN_NOTE = "It is never stored there, but whoever runs the machine could read it from memory."
_TEXT = (
    "Any Linux machine that your ssh key opens. Whetstone installs itself there in a folder of its own, "
    "opens no port and stores no secret."
)


class AddMachineDialog(QuestionDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, "Add a machine", _TEXT, "Add and set up")
        self.setFixedWidth(WIDTH)
        self.field.setPlaceholderText("ssh -p 2222 me@workstation")
        self.field.setAccessibleName("Its ssh command")
        self.field.show()
        self.field.setFocus()
        self.field.textChanged.connect(self._check)
        self.hosts = Combo({"": "Or pick from your ssh config"} | {host: host for host in configured_hosts()})
        self.hosts.setAccessibleName("Hosts of your ssh config")
        self.hosts.changed.connect(lambda: self.field.setText(self.hosts.value()))
        self.name = QLineEdit(placeholderText="Its host's name")
        self.name.setAccessibleName("What to call it")
        self.folder = QLineEdit(placeholderText=f"~/{machines.DEFAULT_FOLDER}")
        self.folder.setAccessibleName("Folder there")
        self.token = QCheckBox("Send my Hub token with each job, for gated and private models")
        self.extra.addWidget(self.hosts)
        self.extra.addLayout(column(Label("What to call it", "small"), self.name, gap=4))
        self.extra.addLayout(
            column(Label("Folder there, for the program, models and runs", "small"), self.folder, gap=4)
        )
        self.extra.addLayout(column(self.token, Label(TOKEN_NOTE, "small", wrap=True), gap=2))
        self.hosts.setVisible(self.hosts.count() > 1)
        self._check()

    def _check(self) -> None:
        typed = self.field.text().strip()
        problem = address_problem(typed) if typed else ""
        self.show_problem(problem)
        self.yes.setEnabled(bool(typed) and not problem)


def address_problem(command: str) -> str:
    try:
        SshAddress.parse(command)
    except StudioError as error:
        return error.cause
    return ""


def add_machine(parent: QWidget) -> Machine | None:
    dialog = AddMachineDialog(parent)
    try:
        if not dialog.exec():
            return None
        machine = machines.add(dialog.field.text(), dialog.name.text().strip(), dialog.folder.text())
        return machines.update(machine, sends_token=dialog.token.isChecked())
    finally:
        dialog.deleteLater()

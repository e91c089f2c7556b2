"""Questions and file choosers. Tests answer them through the `dialogs` fixture."""

from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices
from PySide6.QtWidgets import QDialog, QFileDialog, QLineEdit, QWidget

from studio.gui.widgets.basics import Button, Label, column, row


class Question(QDialog):
    def __init__(self, parent: QWidget, title: str, text: str, action: str, danger: bool = False) -> None:
        super().__init__(parent)
        self.setWindowTitle("Whetstone")
        self.setWindowModality(Qt.WindowModality.WindowModal)
        self.setFixedWidth(440)
        self.title = title
        self.field = QLineEdit(self)
        self.field.hide()
        yes = Button(action, self.accept, role="danger" if danger else "primary")
        no = Button("Cancel", self.reject)
        (no if danger else yes).setDefault(True)
        texts = Label(title, "heading", wrap=True), Label(text, "muted", wrap=True)
        column(*texts, self.field, row(None, no, yes), margin=22, gap=14, on=self)


def ask(parent: QWidget, title: str, text: str, action: str, *, danger: bool = False) -> bool:
    """Whether the user chose `action` rather than Cancel."""
    question = Question(parent, title, text, action, danger)
    agreed = bool(question.exec())
    question.deleteLater()
    return agreed


def ask_text(parent: QWidget, title: str, text: str, action: str, value: str = "") -> str | None:
    question = Question(parent, title, text, action)
    question.field.setText(value)
    question.field.selectAll()
    question.field.show()
    question.field.setFocus()
    answer = question.field.text().strip() if question.exec() else None
    question.deleteLater()
    return answer


def choose_file(parent: QWidget, title: str, kinds: str = "") -> str:
    return QFileDialog.getOpenFileName(parent, title, "", kinds)[0]


def choose_files(parent: QWidget, title: str) -> list[str]:
    return QFileDialog.getOpenFileNames(parent, title)[0]


def choose_folder(parent: QWidget, title: str) -> str:
    return QFileDialog.getExistingDirectory(parent, title)


def choose_save(parent: QWidget, title: str, name: str, kinds: str = "") -> str:
    return QFileDialog.getSaveFileName(parent, title, name, kinds)[0]


def reveal(path: str | Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))

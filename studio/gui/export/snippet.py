"""A short program to copy."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication, QTextEdit, QWidget

from studio.gui.widgets import Button, Label, column, row

_PADDING = 16  # the frame and its margins


class SnippetBox(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.title = Label(role="strong")
        self.code = QTextEdit(readOnly=True, tabChangesFocus=True)
        self.code.setProperty("role", "mono")
        self.code.setAccessibleName("Python snippet")
        self.code.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.code.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.copy_button = Button("Copy", self._copy, role="quiet", icon="copy")
        column(row(self.title, None, self.copy_button), self.code, gap=4, on=self)

    def show_code(self, title: str, code: str) -> None:
        self.title.setText(title)
        self.code.setPlainText(code.rstrip())
        self.setVisible(bool(code))

    def _fit(self) -> None:
        """Long lines wrap, so the height follows the width."""
        self.code.setFixedHeight(int(self.code.document().size().height()) + _PADDING)

    def _copy(self) -> None:
        QApplication.clipboard().setText(self.code.toPlainText() + "\n")

"""Boxes for a model's words and for the user's. Neither ever reads its text as HTML."""

from PySide6.QtCore import QSize, QSizeF, Qt, Signal
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit, QTextEdit


class TextBox(QTextEdit):
    """Selectable text that is as tall as it needs. Unlike a label, it breaks a word longer than a line."""

    def __init__(self, text: str = "") -> None:
        super().__init__(acceptRichText=False, tabChangesFocus=True)
        self._padding = 0
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.document().setDocumentMargin(0)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.setPlainText(text)
        self.set_editable(False)

    def text(self) -> str:
        return self.document().toRawText().replace("\u2029", "\n")  # toPlainText changes no-break spaces.

    def extend(self, text: str) -> None:
        cursor = QTextCursor(self.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.insertText(text)

    def set_editable(self, editable: bool) -> None:
        self._padding = 16 if editable else 2
        self.setReadOnly(not editable)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus if editable else Qt.FocusPolicy.ClickFocus)
        self.setStyleSheet(
            "" if editable else "QTextEdit { border: none; padding: 0; background: transparent; }"
        )
        self._fit(self.document().size())

    def minimumSizeHint(self) -> QSize:
        return QSize(40, 0)

    def _fit(self, size: QSizeF) -> None:
        self.setFixedHeight(max(int(size.height()), self.fontMetrics().height()) + self._padding)


class Composer(QPlainTextEdit):
    """Enter sends, and Shift+Enter starts a new line."""

    submitted = Signal()

    def __init__(self) -> None:
        super().__init__(
            placeholderText="Write a message. Shift+Enter starts a new line.", tabChangesFocus=True
        )
        self.setAccessibleName("Message")
        self.setFixedHeight(58)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        enter = event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter)
        if enter and not event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.submitted.emit()
        else:
            super().keyPressEvent(event)

"""The passage that a question is about, with the line of the answer picked out."""

import re

from PySide6.QtCore import QTimer
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QScrollArea, QTextEdit, QWidget

from studio.gui import theme
from studio.gui.chat.text import TextBox
from studio.gui.widgets.basics import Icon, Label, column, row, set_tip

_SHOWN_CHARS = 4000
_MARGIN = 24
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?= [^a-z])|[。！？]|$)", re.MULTILINE)
_WORD = re.compile(r"\w+")


class SourceView(QWidget):
    """It is hidden while there is no passage."""

    def __init__(self) -> None:
        super().__init__()
        self.place = Label(role="small", elide=True)
        self.text = TextBox()
        self.text.setAccessibleName("The passage")
        self._about = ""
        column(row(Icon("book-open", "muted", 14), (self.place, 1), gap=4), self.text, gap=4, on=self)
        theme.changed.connect(self._pick_out)
        self.hide()

    def show_passage(self, source: str, text: str, about: str) -> None:
        """The sentence that shares most words with `about` is picked out."""
        self.setVisible(bool(text))
        self.place.setText(source or "The passage")
        set_tip(self.place, source)
        self.text.setPlainText(text[:_SHOWN_CHARS])
        self._about = about
        self._pick_out()

    def scroll_in(self, area: QScrollArea) -> None:
        """To the sentence that is picked out, once the passage has been laid out."""

        def scroll() -> None:
            area.verticalScrollBar().setValue(0)
            for selection in self.text.extraSelections():
                end = self.text.mapTo(self, self.text.cursorRect(selection.cursor).bottomLeft())
                area.ensureVisible(0, end.y(), 0, _MARGIN)

        QTimer.singleShot(0, self, scroll)

    def _pick_out(self) -> None:
        text = self.text.text()
        words = set(_WORD.findall(self._about.casefold()))

        def shared(sentence: re.Match[str]) -> int:
            return sum(map(len, words.intersection(_WORD.findall(sentence[0].casefold()))))

        best = max(_SENTENCE.finditer(text), key=shared, default=None)
        if not best or not shared(best):
            self.text.setExtraSelections([])
            return
        cursor = QTextCursor(self.text.document())
        start, end = (
            len(text[:place].encode("utf-16-le", "replace")) // 2 for place in best.span()
        )  # as Qt counts
        cursor.setPosition(start)
        cursor.setPosition(end, QTextCursor.MoveMode.KeepAnchor)
        fill = theme.colour("accent")
        fill.setAlpha(50)
        selection = QTextEdit.ExtraSelection()
        selection.cursor = cursor
        selection.format.setBackground(fill)
        self.text.setExtraSelections([selection])

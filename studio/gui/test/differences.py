"""Marks where two JSON values or calls differ, which is hard to see in two lines that are nearly the same."""

import re
from difflib import SequenceMatcher

from PySide6.QtGui import QTextCharFormat, QTextCursor
from PySide6.QtWidgets import QTextEdit

from studio.gui import theme
from studio.gui.chat.text import TextBox

_VALUE = re.compile(r'"(?:[^"\\]|\\.)*+"|[\w.+-]+')  # Spacing and brackets are no difference worth a mark.
_MOST_VALUES = 500  # Comparing takes time with the square of their number.
_OPACITY = 0.22


def mark_differences(answer: TextBox, expected: TextBox) -> None:
    given, wanted = (list(_VALUE.finditer(box.toPlainText())) for box in (answer, expected))
    if max(len(given), len(wanted)) > _MOST_VALUES:
        return
    matcher = SequenceMatcher(None, [one[0] for one in given], [one[0] for one in wanted], autojunk=False)
    changes = [code for code in matcher.get_opcodes() if code[0] != "equal"]
    _mark(answer, [one for _, start, end, _, _ in changes for one in given[start:end]], "error")
    _mark(expected, [one for *_, start, end in changes for one in wanted[start:end]], "success")


def _mark(box: TextBox, values: list[re.Match[str]], tint: str) -> None:
    colour = theme.colour(tint)
    colour.setAlphaF(_OPACITY)
    look = QTextCharFormat()
    look.setBackground(colour)
    marks = []
    for value in values:
        cursor = QTextCursor(box.document())
        cursor.setPosition(_position(value.string, value.start()))
        cursor.setPosition(_position(value.string, value.end()), QTextCursor.MoveMode.KeepAnchor)
        mark = QTextEdit.ExtraSelection()
        mark.cursor = cursor
        mark.format = look
        marks.append(mark)
    box.setExtraSelections(marks)


def _position(text: str, characters: int) -> int:
    """Qt counts an emoji as two."""
    return len(text[:characters].encode("utf-16-le", "surrogatepass")) // 2

"""Editors for what a cell can hold: text, an object, or a list such as the turns of a chat."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QGridLayout, QPlainTextEdit, QWidget

from studio.gui.inspector.label_box import NEW_LABEL, LabelBox
from studio.gui.widgets import Button, Combo, Label, column, row

_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_TEXT_KEYS = ("content", "value", "text")
_MOST_VALUES = 400  # More would hold up the window.
_MOST_CHARS = 100_000
_MOST_LINES = 10
_LABEL_CHARS = 200
_NAME_WIDTH = 112
_INDENT = 16
_TOP = Qt.AlignmentFlag.AlignTop


@dataclass(frozen=True)
class _Labelled:
    text: str
    labels: Sequence[str]


class Field(QWidget):
    """This one only says that the value is too large to edit."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value = value

    def value(self) -> Any:
        return self._value


class TextField(Field):
    """It grows with its text. A number, true or false stays one if it is typed as one."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self.box = QPlainTextEdit(tabChangesFocus=True)
        self.box.setAccessibleName(name)
        self.box.setPlainText(value if isinstance(value, str) else "" if value is None else json.dumps(value))
        self.box.document().setDocumentMargin(1)
        self.box.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._shown = self.text()
        self.box.setMinimumWidth(40)
        row(self.box, on=self)
        self._fit()

    def text(self) -> str:
        # `toPlainText` would turn no-break spaces into plain ones.
        return self.box.document().toRawText().replace("\u2029", "\n").replace("\u2028", "\n")

    def value(self) -> Any:
        text = self.text()
        if text == self._shown:
            return self._value
        if isinstance(self._value, int | float):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                return text
        return text

    def start(self) -> None:
        self.box.setFocus()
        self.box.moveCursor(QTextCursor.MoveOperation.End)

    def _fit(self) -> None:
        lines = max(int(self.box.document().size().height()), 1)
        bars = Qt.ScrollBarPolicy
        self.box.setVerticalScrollBarPolicy(
            bars.ScrollBarAsNeeded if lines > _MOST_LINES else bars.ScrollBarAlwaysOff
        )
        lines = min(lines, _MOST_LINES)
        self.box.setFixedHeight(lines * self.box.fontMetrics().lineSpacing() + 17)


class LabelField(Field):
    def __init__(self, value: _Labelled, name: str) -> None:
        super().__init__(value.text)
        self.box = LabelBox(value.labels)
        self.box.setAccessibleName(name)
        self.box.setPlaceholderText("Type or choose a label")
        self.note = Label(role="small")
        self.box.textChanged.connect(lambda: self.note.setText(NEW_LABEL if self.box.is_new else ""))
        self.box.setText(value.text)
        column(self.box, self.note, gap=2, on=self)

    def text(self) -> str:
        return self.box.text()

    def value(self) -> str:
        return self.text()

    def start(self) -> None:
        self.box.setFocus()


class ObjectField(Field):
    """A name beside each value. In a turn of a chat, the speaker stands beside the text."""

    def __init__(self, value: dict[str, Any], speakers: list[str], *, is_row: bool = False) -> None:
        super().__init__(value)
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setSpacing(8)
        grid.setColumnStretch(1, 1)
        self._speaker_key = None if is_row else _speaker_key(value)
        # Parquet gives every turn every key, most of them empty.
        shown = [key for key in value if is_row or value[key] is not None or key in _TEXT_KEYS]
        self.fields = {key: field_for(value[key], key) for key in shown if key != self._speaker_key}
        self.speaker: Combo | None = None
        if self._speaker_key:
            self.speaker = _speaker_box(value[self._speaker_key], speakers)
            grid.addWidget(self.speaker, 0, 0, _TOP)
        for number, (key, field) in enumerate(self.fields.items(), bool(self.speaker)):
            if self.speaker and number == 1 and key in (*_TEXT_KEYS, "parts"):
                grid.addWidget(field, 0, 1)
            elif isinstance(field, ListField | ObjectField):
                field.setContentsMargins(0 if is_row and isinstance(field, ListField) else _INDENT, 0, 0, 0)
                grid.addLayout(column(Label(key, "muted", elide=True), field, gap=6), number, 0, 1, 2)
            else:
                name = Label(key, "muted", elide=True)
                name.setFixedSize(_NAME_WIDTH, 32)
                grid.addWidget(name, number, 0, _TOP)
                grid.addWidget(field, number, 1)

    def value(self) -> dict[str, Any]:
        speaker = {self._speaker_key: self.speaker.currentText()} if self.speaker else {}
        return self._value | {key: field.value() for key, field in self.fields.items()} | speaker


class ListField(Field):
    def __init__(self, value: list[Any], name: str) -> None:
        super().__init__(value)
        self._name = name
        self._speakers = [item[key] for item in value if (key := _speaker_key(item))]
        self.items: list[Field] = []
        self.removers: list[Button] = []
        self._lines = column(gap=8)
        self.more = Button(
            "Add a turn" if self._speakers else "Add an item", self._add, role="quiet", icon="plus"
        )
        column(self._lines, row(self.more, None), gap=2, on=self)
        for item in value:
            self._append(item)

    def value(self) -> list[Any]:
        return [item.value() for item in self.items]

    def _append(self, value: Any) -> None:
        field = field_for(value, self._name, self._speakers)
        line = QWidget()
        remove = Button(role="quiet", icon="x", tip="Remove", on_click=partial(self._remove, line, field))
        row((field, 1), remove, gap=2, on=line).setAlignment(remove, _TOP)
        self._lines.addWidget(line)
        self.items.append(field)
        self.removers.append(remove)

    def _remove(self, line: QWidget, field: Field) -> None:
        self.more.setFocus()
        del self.removers[self.items.index(field)]
        self.items.remove(field)
        line.hide()
        line.deleteLater()

    def _add(self) -> None:
        """Speakers take turns, so the new item is like the one before the last."""
        like = (self.value() or self._value or [""])[-2:][0]
        self._append(blank(like))
        if box := self.items[-1].findChild(QPlainTextEdit):
            box.setFocus()


def field_for(value: Any, name: str, speakers: list[str] | None = None) -> Field:
    if _size(value) > _MOST_VALUES:
        field = Field(value)
        row(Label("Too large to edit here.", "muted"), on=field)
        return field
    if isinstance(value, _Labelled):
        return LabelField(value, name)
    if isinstance(value, dict):
        return ObjectField(value, speakers or [])
    return ListField(value, name) if isinstance(value, list) else TextField(value, name)


def offering(value: Any, labels: Sequence[str]) -> Any:
    """Marks the answer in a cell, which is all of it or a chat's last turn, for a field that offers `labels`."""
    if isinstance(value, list) and value and _speaker_key(value[-1]) and _size(value) < _MOST_VALUES:
        *earlier, last = value
        return [*earlier, last | {key: offering(last[key], labels) for key in _TEXT_KEYS if key in last}]
    is_line = isinstance(value, str) and len(value) <= _LABEL_CHARS and value.isprintable()
    return _Labelled(value, labels) if is_line else value


def blank(value: Any) -> Any:
    """The same structure without its text. Of a chat, the system prompt and one exchange remain."""
    if isinstance(value, dict):
        kept = (_speaker_key(value), "type")
        return {key: inner if key in kept else blank(inner) for key, inner in value.items()}
    if isinstance(value, list) and value and (key := _speaker_key(value[0])):
        system = value[:1] if value[0][key].lower() == "system" else []
        return system + [blank(turn) for turn in value[len(system) :][:2]]
    if isinstance(value, list):
        return [blank(item) for item in value[:10]]
    return "" if isinstance(value, str | _Labelled) else value


def _speaker_key(value: Any) -> str | None:
    keys = _SPEAKER_KEYS if isinstance(value, dict) else ()
    return next((key for key in keys if isinstance(value.get(key), str)), None)


def _speaker_box(speaker: str, others: list[str]) -> Combo:
    usual = ["system", "user", "assistant"] if {"user", "assistant"} & {*others} else []
    box = Combo({name: name for name in (*usual, *others, speaker)})
    box.setEditable(True)
    box.setEditText(speaker)
    box.setAccessibleName("Speaker")
    box.setFixedWidth(_NAME_WIDTH)
    return box


def _size(value: Any) -> float:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1 + (_MOST_VALUES * len(value) / _MOST_CHARS if isinstance(value, str) else 0)

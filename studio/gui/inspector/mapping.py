"""Choosing what each column is: a drop-down for each part of an example, which also takes a template."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from studio.gui.widgets import Combo, Label, column, row, set_tip

# The parts that a shape needs, and the others that are offered.
_SHAPES = {
    "Prompts and answers": (("prompt", "response"), ("input", "reasoning", "system")),
    "Conversations": (("messages",), ("system", "tools")),
    "Preference pairs": (("chosen", "rejected"), ("prompt", "system")),
    "Plain text": (("text",), ()),
}
_TITLES = {
    "messages": "Messages",
    "text": "Text",
    "prompt": "Prompt",
    "input": "Added to the prompt",
    "reasoning": "Reasoning",
    "response": "Answer",
    "chosen": "Chosen",
    "rejected": "Rejected",
    "system": "System prompt",
    "tools": "Tools",
}
_TIP = "Choose a column, or type a template with columns in braces, such as: Classify: {text}"


class MappingBar(QWidget):
    chosen = Signal(object)  # the new `DataConfig.columns`

    def __init__(self) -> None:
        super().__init__()
        self._mapping: dict[str, str] = {}
        self._shape = next(iter(_SHAPES))
        self.shape = Combo({name: name for name in _SHAPES})
        self.shape.changed.connect(self._apply)
        self.editors = {part: self._editor() for part in _TITLES}
        self._fields = {part: _field(_TITLES[part], editor) for part, editor in self.editors.items()}
        self.shape.setSizeAdjustPolicy(Combo.SizeAdjustPolicy.AdjustToContents)
        row(_field("Read as", self.shape), *((field, 1) for field in self._fields.values()), on=self)
        self._offer()
        self.hide()

    def _editor(self) -> Combo:
        editor = Combo()
        editor.setEditable(True)
        editor.setMinimumContentsLength(4)
        editor.setInsertPolicy(Combo.InsertPolicy.NoInsert)
        editor.setCompleter(None)  # type: ignore[arg-type]
        set_tip(editor, _TIP)
        editor.changed.connect(self._apply)
        if line := editor.lineEdit():
            line.editingFinished.connect(self._apply)
        return editor

    def show_mapping(self, columns: Sequence[str], mapping: Mapping[str, str]) -> None:
        self.setVisible(bool(columns))
        items = ["", *columns]
        if (
            mapping == self._mapping
            and [self.editors["text"].itemText(n) for n in range(len(items))] == items
        ):
            return  # The user may be typing.
        self._mapping = dict(mapping)
        fitting = [name for name, (needs, _) in _SHAPES.items() if all(part in mapping for part in needs)]
        self._shape = fitting[-1] if fitting else next(iter(_SHAPES))
        self.shape.set_value(self._shape)
        for part, editor in self.editors.items():
            editor.set_choices({name: name for name in items})
            editor.setEditText(mapping.get(part, ""))
        self._offer()

    def _offer(self) -> None:
        needs, others = _SHAPES[self.shape.value()]
        for part, field in self._fields.items():
            field.setVisible(part in needs + others)
            if line := self.editors[part].lineEdit():
                line.setPlaceholderText("Choose a column" if part in needs else "None")

    def _apply(self) -> None:
        self._offer()
        needs, others = _SHAPES[self.shape.value()]
        unseen = self._mapping if self.shape.value() == self._shape else {}  # such as a detected history
        mapping = {**unseen, **{part: self.editors[part].currentText() for part in needs + others}}
        mapping = {part: choice for part, choice in mapping.items() if choice.strip()}
        if all(part in mapping for part in needs) and mapping != self._mapping:
            self._mapping, self._shape = mapping, self.shape.value()
            self.chosen.emit(mapping)


def _field(title: str, editor: QWidget) -> QWidget:
    field = QWidget()
    editor.setAccessibleName(title)
    column(Label(title, "small", elide=True), editor, gap=2, on=field)
    return field

"""An editor for a list of models."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from studio.gui.widgets import Button, SourcePicker, column, row


class Sources(QWidget):
    """The `fewest` pickers, and as many more as are added."""

    changed = Signal()

    def __init__(self, fewest: int) -> None:
        super().__init__()
        self._fewest = fewest
        self.pickers: list[SourcePicker] = []
        self.remove_buttons: dict[SourcePicker, Button] = {}
        self._lines = column(gap=6)
        self.add_button = Button("Add a model", self.add, role="quiet", icon="plus")
        column(self._lines, row(self.add_button, None), gap=4, on=self)

    def value(self) -> list[str]:
        return [value for picker in self.pickers if (value := picker.value())]

    def set_value(self, values: list[str] | None) -> None:
        values = values or []
        while len(self.pickers) < max(self._fewest, len(values)):
            self.add()
        for number, picker in enumerate(self.pickers):
            picker.set_value(values[number] if number < len(values) else None)

    def add(self) -> None:
        picker = SourcePicker()
        line = QWidget()
        picker.changed.connect(self.changed)
        remove = Button("", lambda: self._remove(picker, line), role="quiet", icon="x", tip="Remove")
        row((picker, 1), remove, gap=4, on=line)
        self.pickers.append(picker)
        self.remove_buttons[picker] = remove
        self._lines.addWidget(line)
        self._offer_removal()

    def _remove(self, picker: SourcePicker, line: QWidget) -> None:
        self.pickers.remove(picker)
        del self.remove_buttons[picker]
        line.hide()
        line.deleteLater()
        self._offer_removal()
        self.changed.emit()

    def _offer_removal(self) -> None:
        for button in self.remove_buttons.values():
            button.setVisible(len(self.pickers) > self._fewest)

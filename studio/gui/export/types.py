"""The list of GGUF types to tick, each with its size."""

from collections.abc import Mapping, Sequence

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QCheckBox, QGridLayout, QWidget

from studio.config.export import QUANTS
from studio.files import format_bytes
from studio.gui.widgets import Label, rule

_HINTS = {
    "Q4_0": "Smallest, with the most loss",
    "Q4_K_M": "Small and good: the usual choice",
    "Q5_K_M": "A little larger, and closer",
    "Q6_K": "Very close to the trained model",
    "Q8_0": "Next to no loss",
    "F16": "Not quantized",
    "BF16": "Not quantized, with a wider range",
}


class TypeList(QWidget):
    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.boxes: dict[str, QCheckBox] = {quant: QCheckBox(quant) for quant in QUANTS}
        self.sizes = {quant: Label() for quant in self.boxes}
        grid = QGridLayout(self)
        grid.setContentsMargins(0, 0, 0, 0)
        grid.setHorizontalSpacing(16)
        grid.setVerticalSpacing(4)
        grid.setColumnStretch(1, 1)
        for line, (quant, box) in enumerate(self.boxes.items()):
            box.setAccessibleDescription(_HINTS[quant])
            box.clicked.connect(self.changed)
            grid.addWidget(box, line, 0)
            grid.addWidget(Label(_HINTS[quant], "small", elide=True), line, 1)
            grid.addWidget(self.sizes[quant], line, 2, Qt.AlignmentFlag.AlignRight)
        grid.setRowMinimumHeight(len(QUANTS), 8)
        grid.addWidget(rule(), len(QUANTS) + 1, 0, 1, 3)

    def value(self) -> tuple[str, ...]:
        return tuple(quant for quant, box in self.boxes.items() if box.isChecked())

    def set_value(self, quants: Sequence[str]) -> None:
        for quant, box in self.boxes.items():
            box.setChecked(quant in quants)

    def show_sizes(self, sizes: Mapping[str, int]) -> None:
        for quant, label in self.sizes.items():
            label.setText(format_bytes(sizes[quant]) if quant in sizes else "")

"""The findings, each with a button for every remedy."""

from collections.abc import Sequence
from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QFrame, QWidget

from studio.gui.widgets import Button, Icon, Label, column, row
from studio.results.data import Finding

_ICONS = {
    "error": ("warning-circle", "error"),
    "warning": ("warning", "warning"),
    "info": ("info", "accent"),
    "success": ("check-circle", "success"),
}


class FindingsList(QWidget):
    remedy_chosen = Signal(object)  # changes to the data settings

    def __init__(self) -> None:
        super().__init__()
        self.buttons: list[Button] = []
        self._cards: list[QFrame] = []
        self._column = column(gap=6, on=self)

    def show_findings(self, findings: Sequence[Finding], checked: bool) -> None:
        """`checked` says that every row has been looked at, so that no findings is good news."""
        for card in self._cards:
            card.hide()
            card.deleteLater()
        self._cards = []
        self.buttons = []
        if checked and all(finding.level == "info" for finding in findings):
            self._add("success", "No problems found.", [])
        for finding in findings:
            buttons = [Button(r.label, partial(self.remedy_chosen.emit, r.changes)) for r in finding.remedies]
            self._add(finding.level, finding.text, buttons)

    def _add(self, tone: str, text: str, buttons: list[Button]) -> None:
        card = QFrame(self)
        card.setProperty("role", "banner")
        card.setProperty("tone", tone)
        body = column(
            Label(text, wrap=True, selectable=True), *(row(button, None) for button in buttons), gap=6
        )
        icon = Icon(*_ICONS[tone], 18)
        row(icon, (body, 1), margin=10, on=card).setAlignment(icon, Qt.AlignmentFlag.AlignTop)
        self._column.addWidget(card)
        self._cards.append(card)
        self.buttons += buttons

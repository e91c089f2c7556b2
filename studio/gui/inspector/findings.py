"""The findings, each with a button for every remedy."""

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QSizePolicy, QStyle, QStyleOptionButton, QWidget

from studio.gui.widgets import Button, Icon, Label, column, row
from studio.results.data import Finding

_ICONS = {
    "error": ("warning-circle", "error"),
    "warning": ("warning", "warning"),
    "info": ("info", "accent"),
    "success": ("check-circle", "success"),
}


class _Remedy(Button):
    """Its label can quote a column's name, and is shortened where it would widen the list."""

    def __init__(self, text: str, on_click: Callable[[], None]) -> None:
        super().__init__(text, on_click, tip=text)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)

    def minimumSizeHint(self) -> QSize:
        return QSize(40, super().minimumSizeHint().height())

    def paintEvent(self, event: QPaintEvent) -> None:
        option = QStyleOptionButton()
        self.initStyleOption(option)
        lacking = self.sizeHint().width() - self.width()
        if lacking > 0:
            room = self.fontMetrics().horizontalAdvance(self.text()) - lacking
            option.text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideMiddle, room)
        with QPainter(self) as painter:
            self.style().drawControl(QStyle.ControlElement.CE_PushButton, option, painter, self)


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
            buttons: list[Button] = [
                _Remedy(r.label, partial(self.remedy_chosen.emit, r.changes)) for r in finding.remedies
            ]
            self._add(finding.level, finding.text, buttons)

    def _add(self, tone: str, text: str, buttons: list[Button]) -> None:
        card = QFrame(self)
        card.setProperty("role", "banner")
        card.setProperty("tone", tone)
        icon = Icon(*_ICONS[tone], 18)
        message = row(icon, (Label(text, wrap=True, selectable=True), 1))
        message.setAlignment(icon, Qt.AlignmentFlag.AlignTop)
        column(message, *(row(None, button) for button in buttons), gap=6, margin=10, on=card)
        self._column.addWidget(card)
        self._cards.append(card)
        self.buttons += buttons

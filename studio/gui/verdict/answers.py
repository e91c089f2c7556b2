"""A prompt with several answers to it, side by side."""

from collections.abc import Sequence

from PySide6.QtWidgets import QLayout

from studio.gui.chat.text import TextBox
from studio.gui.widgets.basics import Label, column, row, rule
from studio.gui.widgets.panels import Card

MAX_CHARACTERS = 600


def shortened(text: str) -> str:
    """The start and the end of a long text: a question is as often last as first."""
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


class AnswersCard(Card):
    def __init__(self, prompt: str, answers: Sequence[tuple[str, str]]) -> None:
        self.prompt = TextBox(shortened(prompt))
        font = self.prompt.font()
        font.setWeight(font.Weight.DemiBold)
        self.prompt.setFont(font)
        self.headings = [Label(heading, "small") for heading, _ in answers]
        self.boxes = [TextBox(shortened(text)) for _, text in answers]
        sides = [(column(*side, None, gap=4), 1) for side in zip(self.headings, self.boxes, strict=True)]
        super().__init__(self.prompt, rule(), row(*sides, gap=24), gap=8)
        self.body.setContentsMargins(16, 12, 16, 12)


def empty(layout: QLayout) -> None:
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()

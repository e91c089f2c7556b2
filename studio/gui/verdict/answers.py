"""A prompt with several answers to it, side by side."""

from collections.abc import Sequence
from itertools import chain, repeat

from PySide6.QtWidgets import QLayout

from studio.gui.chat.text import TextBox
from studio.gui.source import SourceView
from studio.gui.widgets.basics import Icon, Label, column, row, rule
from studio.gui.widgets.panels import Card
from studio.results.scores import TaskReport

MAX_CHARACTERS = 600
MARKS = {
    True: ("check-circle", "success", "Right"),
    False: ("x-circle", "error", "Wrong"),
    None: ("chat-text", "faint", ""),
}


def shortened(text: str) -> str:
    """The start and the end of a long text: a question is as often last as first."""
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


class AnswersCard(Card):
    def __init__(
        self, prompt: str, answers: Sequence[tuple[str, str]], marks: Sequence[bool | None] = ()
    ) -> None:
        self.prompt = TextBox(shortened(prompt))
        font = self.prompt.font()
        font.setWeight(font.Weight.DemiBold)
        self.prompt.setFont(font)
        self.headings = [Label(heading, "small") for heading, _ in answers]
        self.boxes = [TextBox(shortened(text)) for _, text in answers]
        sides = [
            (column(row(*_marked(mark), (heading, 1), gap=4), box, None, gap=4), 1)
            for heading, box, mark in zip(self.headings, self.boxes, chain(marks, repeat(None)), strict=False)
        ]
        super().__init__(self.prompt, rule(), row(*sides, gap=24), gap=8)
        self.body.setContentsMargins(16, 12, 16, 12)


def _marked(right: bool | None) -> list[Icon]:
    if right is None:
        return []
    picture, tint, word = MARKS[right]
    icon = Icon(picture, tint, 14)
    icon.setAccessibleName(word)
    return [icon]


def exam_card(report: TaskReport, place: int) -> AnswersCard:
    """A question with each answer to it and its mark, above the passage that it is about."""
    one = report.rows[place]
    rivals = [rival for rival in report.baselines if place < len(rival.answers)]
    answers = [(rival.name, rival.answers[place]) for rival in rivals]
    answers += [("This model", one.answer), ("Expected", one.expected)]
    card = AnswersCard(one.prompt, answers, [*(rival.marks[place] for rival in rivals), one.right])
    source = SourceView()
    card.body.addWidget(source)
    source.show_passage(one.source, one.passage, one.expected)
    return card


def empty(layout: QLayout) -> None:
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()

"""The pinned prompts' answers as training goes: the first beside those of any later step."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSlider, QWidget

from studio.events import Samples
from studio.gui import theme
from studio.gui.verdict.answers import AnswersCard, empty, shortened
from studio.gui.widgets.basics import Label, column, row
from studio.gui.widgets.panels import EmptyState, scrolling


def _when(step: int) -> str:
    return f"After step {step:,}" if step else "Before training"


class SamplesView(QWidget):
    def __init__(self, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self.rounds: list[Samples] = []
        self.cards: list[AnswersCard] = []
        self._prompts: tuple[str, ...] = ()
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setPageStep(1)
        self.slider.setAccessibleName("Step")
        self.slider.setFixedWidth(240)
        self.slider.valueChanged.connect(self._show)
        self.position = Label(role="strong")
        self._list = column()
        self._empty = EmptyState(
            "chats-circle",
            "No samples yet",
            "A few prompts are answered at each validation, and appear here.",
        )
        self._content = QWidget()
        hint = Label("The same prompts, answered at each validation.", "muted", elide=True)
        bar = row((hint, 1), self.position, self.slider, gap=12)
        column(bar, (scrolling(column(self._list, None)), 1), on=self._content)
        column(self._empty, self._content, on=self).setContentsMargins(0, theme.GAP, 0, 0)
        self._show()

    def add(self, samples: Samples) -> None:
        """Shows the new answers, unless the user has gone back to earlier ones."""
        following = self.slider.value() == self.slider.maximum()
        # A resumed run takes the steps after its checkpoint again.
        self.rounds = [*(earlier for earlier in self.rounds if earlier.step < samples.step), samples]
        self.slider.setMaximum(len(self.rounds) - 1)
        if following:
            self.slider.setValue(self.slider.maximum())
        self._show()

    def clear(self) -> None:
        self.rounds = []
        self.slider.setMaximum(0)
        self._show()

    def _show(self) -> None:
        self._empty.setVisible(not self.rounds)
        self._content.setVisible(bool(self.rounds))
        if not self.rounds:
            return
        first = self.rounds[0]
        shown = self.rounds[self.slider.value()]
        if shown.prompts != self._prompts:
            empty(self._list)
            self._prompts = shown.prompts
            self.cards = [AnswersCard(prompt, [("", ""), ("", "")]) for prompt in shown.prompts]
            for card in self.cards:
                self._list.addWidget(card)
        self.position.setText(_when(shown.step))
        self.slider.setVisible(len(self.rounds) > 1)
        for side, samples in enumerate((first, shown)):
            answers = dict(zip(samples.prompts, samples.answers, strict=False))
            waiting = side == 1 and len(self.rounds) == 1
            for card, prompt in zip(self.cards, shown.prompts, strict=True):
                card.headings[side].setText("At the next validation" if waiting else _when(samples.step))
                card.boxes[side].setPlainText("" if waiting else shortened(answers.get(prompt, "")))

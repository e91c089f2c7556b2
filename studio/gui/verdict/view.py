"""A run's verdict: what happened, the figures behind it, and answers before and after."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QGridLayout, QWidget

from studio.config.evaluation import VerdictConfig
from studio.errors import StudioError, explain
from studio.gui import theme, trust
from studio.gui.verdict.answers import AnswersCard, empty
from studio.gui.widgets.basics import Button, Icon, Label, column, row, set_tip
from studio.gui.widgets.panels import Banner, Card, EmptyState, ProgressPanel, scrolling
from studio.gui.worker import Worker
from studio.jobs.job import Job
from studio.results.evaluation import Verdict
from studio.runs.folder import RunFolder

_LOOKS = {
    "improved": ("check-circle", "success"),
    "overfitted": ("warning", "warning"),
    "worse": ("warning-circle", "error"),
    "unchanged": ("minus-circle", "muted"),
    "unknown": ("question", "muted"),
}
_CHANGES = {1: ("check", "success", "Better"), -1: ("warning", "warning", "Worse")}


class VerdictView(QWidget):
    # Each carries the checkpoint that an overfitted run's verdict recommends.
    chat_requested = Signal(str)
    export_requested = Signal(str)

    def __init__(self, worker: Worker, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self._run_dir = self._measuring = Path()
        self._is_training = False
        self.verdict: Verdict | None = None
        self.cards: list[AnswersCard] = []
        self.banner = Banner()
        self.progress = ProgressPanel(worker)
        self.progress.running_changed.connect(self._arrange)
        self.measure_button = Button("Measure now", self.measure, role="primary")
        self.again_button = Button("Measure again", self.measure, role="quiet", icon="arrow-clockwise")
        self.empty = EmptyState("scales", "No verdict yet", "", self.measure_button)

        self._icon = Icon("question", size=26)
        self.headline = Label(role="figure", wrap=True)
        self.sentences = Label(wrap=True, selectable=True)
        self.chat_button = Button("", lambda: self.chat_requested.emit(self._best()), icon="chats-circle")
        self.export_button = Button("", lambda: self.export_requested.emit(self._best()), icon="export")
        self.basis = Label(role="small", wrap=True)
        self._figures = QGridLayout()
        self._figures.setHorizontalSpacing(14)
        self._figures.setVerticalSpacing(9)
        self._figures.setColumnStretch(0, 1)
        summary = Card(
            row(self._icon, (self.headline, 1), gap=10),
            self.sentences,
            row(self.chat_button, self.export_button, None),
            None,
            row((self.basis, 1), self.again_button),
        )
        self._answers = column()
        top = row((summary, 3), (Card(self._figures, None, gap=0), 2), gap=theme.GAP)
        self._content = scrolling(column(top, self._answers, None))
        column(self.banner, self.progress, (self.empty, 1), (self._content, 1), on=self)
        self.setContentsMargins(0, theme.GAP, 0, 0)
        self._measurable = False
        self._arrange()

    def show_run(self, run_dir: str | Path, *, is_training: bool = False) -> None:
        """Shows the verdict that the run folder holds. Call it again whenever the run's state changes."""
        self._run_dir = Path(run_dir)
        self._is_training = is_training
        self.banner.clear()
        self.verdict = None
        self._measurable = False
        try:
            folder = RunFolder(self._run_dir)
            is_idle = not is_training and folder.status().state != "running"
            self._measurable = is_idle and (folder.final.exists() or bool(folder.checkpoints()))
            self.verdict = Verdict.load(self._run_dir)
        except (StudioError, OSError) as error:
            self.banner.show_message(str(explain(error) or error), "error")
        if self.verdict:
            self._fill(self.verdict)
        self._arrange()

    def measure(self, trusted: bool = False) -> None:
        self.banner.clear()
        self._measuring = self._run_dir
        config = VerdictConfig(run_dir=str(self._run_dir), trust_remote_code=trusted)
        self.progress.run(Job("judge", config), "Measuring", on_done=self._measured, on_error=self._failed)

    def _measured(self, verdict: Verdict) -> None:
        if self._measuring == self._run_dir:
            self.show_run(self._run_dir, is_training=self._is_training)

    def _failed(self, error: StudioError) -> None:
        # Trust must not be offered on the page of another run than the one that asked for it.
        if error.field == trust.SETTING and self._measuring == self._run_dir:
            trust.offer_trust(self.banner, error, partial(self.measure, trusted=True))
        else:
            self.banner.show_error(error)

    def _best(self) -> str:
        assert self.verdict and self.verdict.use_step
        return str(RunFolder(self._run_dir).checkpoint(self.verdict.use_step))

    def _fill(self, verdict: Verdict) -> None:
        self._icon.set(*_LOOKS[verdict.outcome])
        self.headline.setText(verdict.headline)
        self.sentences.setText(" ".join(verdict.sentences))
        self.basis.setText(verdict.basis)
        self.chat_button.set(f"Chat with step {verdict.use_step}", "chats-circle")
        self.export_button.set(f"Export step {verdict.use_step}", "export")
        for button in (self.chat_button, self.export_button):
            button.setVisible(bool(verdict.use_step))

        empty(self._figures)
        right = Qt.AlignmentFlag.AlignRight
        self._figures.addWidget(Label("Base" if verdict.base else "", "small"), 0, 1, right)
        self._figures.addWidget(Label("Tuned", "small"), 0, 2, right)
        for line, figure in enumerate(verdict.figures(), 1):
            name = Label(figure.label)
            set_tip(name, figure.help)
            self._figures.addWidget(name, line, 0)
            self._figures.addWidget(Label(figure.base, "muted"), line, 1, right)
            self._figures.addWidget(Label(figure.value, "strong"), line, 2, right)
            if figure.change:
                picture, tint, word = _CHANGES[figure.change]
                mark = Icon(picture, tint, 16)
                mark.setAccessibleName(word)
                set_tip(mark, word)
                self._figures.addWidget(mark, line, 3)

        empty(self._answers)
        self.cards = []
        for sample in verdict.samples:
            base = [] if sample.base_answer is None else [("Base", sample.base_answer)]
            self.cards.append(
                AnswersCard(sample.prompt, [*base, ("Tuned", sample.answer), ("Expected", sample.expected)])
            )
            self._answers.addWidget(self.cards[-1])

    def _arrange(self) -> None:
        self._content.setVisible(bool(self.verdict))
        self.empty.setVisible(not self.verdict)
        self.empty.text.setText(
            "Compare the tuned model with its base, on examples that it was not trained on."
            if self._measurable
            else "When the run ends, the tuned model is compared with its base here."
        )
        for button in (self.measure_button, self.again_button):
            button.setVisible(self._measurable)
            button.setEnabled(not self.progress.task)

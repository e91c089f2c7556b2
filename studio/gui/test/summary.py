"""The top of a test's result: the score, the baselines, and how far the model can be left alone."""

import math

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QSlider, QWidget

from studio.data.rows import counted
from studio.gui import theme
from studio.gui.test import filters
from studio.gui.verdict.bars import ScoreBars
from studio.gui.verdict.headline import Headline
from studio.gui.widgets import Button, Card, Icon, Label, column, row, set_tip
from studio.results.evaluation import Verdict
from studio.results.scores import TaskReport, TaskScores, percent

WANTED_ACCURACY = (50, 95, 100)  # in per cent: the least, the first and the most
_AIM = "To get {}% right"
_UNCHECKED = "of rows may skip review"


def _card(*items: QWidget) -> Card:
    card = Card(*items, None, gap=0)
    card.body.setContentsMargins(16, 11, 16, 11)
    return card


def _mark_name(report: TaskReport) -> str:
    if report.is_agreement:
        return "agreement"
    if report.judge:
        return "judged right"
    return "right" if report.task.kind == "labels" or report.marks_facts else "wholly right"


class BigFigure(QWidget):
    """A large figure, with two small lines beside it."""

    def __init__(self) -> None:
        super().__init__()
        self.value = Label(role="score")
        self.name = Label(role="strong", elide=True)
        self.note = Label(role="small", elide=True)
        row(self.value, (column(None, self.name, self.note, None, gap=0), 1), gap=10, on=self)

    def set(self, value: str, name: str, note: str) -> None:
        self.value.setText(value)
        self.name.setText(name)
        self.note.setText(note)
        self.note.setVisible(bool(note))


class Coverage(QWidget):
    """How many rows the model is sure enough of, for the accuracy that the user asks of them."""

    focused = Signal(object)  # a Focus

    def __init__(self) -> None:
        super().__init__()
        self._scores = TaskScores(rows=0)
        self._least = math.inf
        self.figure = BigFigure()
        self.wanted = Label(role="small")
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setAccessibleName("Accuracy that you need, in per cent")
        least, first, most = WANTED_ACCURACY
        self.slider.setRange(least, most)
        self.slider.setValue(first)
        self.slider.valueChanged.connect(self._show)
        self.rest_button = Button(
            "", lambda: self.focused.emit(filters.less_sure_than(self._least)), role="link"
        )
        self.expected = Label(role="small", elide=True)
        self.doubt = Label(role="small", elide=True)
        self._doubt_line = QWidget()
        row(Icon("warning", "warning", 14), (self.doubt, 1), gap=4, on=self._doubt_line)
        self.wanted.ensurePolished()
        self.wanted.setFixedWidth(self.wanted.fontMetrics().horizontalAdvance(_AIM.format(most)) + 4)
        asking = row(self.wanted, (self.slider, 1))
        outcome = row((self.expected, 1), self.rest_button, gap=4)
        column(asking, self.figure, outcome, self._doubt_line, gap=0, on=self)

    def show_scores(self, scores: TaskScores) -> None:
        self._scores = scores
        self._show()

    def _show(self) -> None:
        wanted = self.slider.value()
        cutoff = self._scores.cutoff_for(wanted / 100)
        self._least = cutoff.confidence if cutoff else math.inf
        self.wanted.setText(_AIM.format(wanted))
        self._doubt_line.setVisible(bool(cutoff and cutoff.accuracy.interval[0] < wanted / 100))
        rest = self._scores.rows - (cutoff.taken.count if cutoff else 0)
        self.rest_button.set(f"See the other {rest:,}")
        self.rest_button.setVisible(bool(cutoff and rest))
        if cutoff:
            sure = f"{math.floor(cutoff.confidence * 1000) / 10:g}%"
            rule = f"those at least {sure} sure" if rest else f"all {counted(cutoff.taken.count, 'row')}"
            self.figure.set(str(cutoff.taken), _UNCHECKED, rule)
            low, high = map(percent, cutoff.accuracy.interval)
            self.expected.setText(f"Expect {low} to {high} right")
            self.doubt.setText(f"Tried on {counted(cutoff.taken.count, 'row')}: {wanted}% is not certain")
            tip = (
                f"Of these {counted(cutoff.taken.count, 'row')}, {cutoff.accuracy} are right (95% interval: {low} "
                f"to {high}). The threshold was chosen on the same rows, so expect a little less on new ones."
            )
        else:
            self.figure.set("0%", _UNCHECKED, "Even its surest fall short.")
            self.expected.setText("")
            tip = ""
        set_tip(self, tip)


class Validity(QWidget):
    """How many answers a program could use, be they right or wrong."""

    focused = Signal(object)  # a Focus

    def __init__(self) -> None:
        super().__init__()
        self.figure = BigFigure()
        self.unheld = Label(role="small", wrap=True)
        self.rest_button = Button("", lambda: self.focused.emit(filters.INVALID), role="link")
        column(self.figure, self.unheld, row(self.rest_button, None), gap=3, on=self)

    def show_scores(self, scores: TaskScores) -> None:
        assert scores.valid
        valid = scores.valid
        self.figure.set(str(valid), "valid", f"{valid.count:,} of {counted(valid.total, 'answer')}")
        self.unheld.setText(f"{scores.unheld_valid} when it answers freely")
        self.unheld.setVisible(scores.unheld_valid not in (None, valid))
        self.rest_button.set(f"See the other {valid.total - valid.count:,}")
        self.rest_button.setVisible(valid.count < valid.total)


class Summary(QWidget):
    focused = Signal(object)  # a Focus

    def __init__(self) -> None:
        super().__init__()
        self.score = BigFigure()
        self.headline = Headline("strong", 20)
        self.bars = ScoreBars()
        self.coverage = Coverage()
        self.validity = Validity()
        self.overlap = BigFigure()
        self._third = _card(self.coverage, self.validity, self.overlap)
        self.rivals = Label(role="small", elide=True)
        first = _card(self.score, self.headline, self.rivals)
        first.body.setSpacing(4)
        row((first, 10), (_card(self.bars), 14), (self._third, 10), gap=theme.GAP, on=self)
        for part in (self.coverage, self.validity):
            part.focused.connect(self.focused)

    def show_verdict(self, verdict: Verdict) -> None:
        report = verdict.report
        assert report
        scores = report.scores
        score = report.score
        interval = "95% interval: {} to {}".format(*map(percent, score.interval)) if score.interval else ""
        if scores.accuracy:
            name = f"{_mark_name(report)}, {scores.accuracy.count:,} of {scores.accuracy.total:,}"
        else:
            name = f"overlap, on {counted(score.rows, 'row')}"
        self.score.set(percent(score.value), name, interval)
        self.headline.show_verdict(verdict, beside=percent(score.value))
        rivals = " or the ".join(one.name.lower() for one in report.baselines if one.standing != "worse")
        self.rivals.setText(f"No clear lead over the {rivals}" if rivals else "")
        self.bars.show_report(report)

        third: QWidget | None = None
        if scores.cutoffs and not report.is_agreement:  # Agreeing with a teacher lets no row skip review.
            third = self.coverage
            self.coverage.show_scores(scores)
        elif scores.valid:
            third = self.validity
            self.validity.show_scores(scores)
        elif scores.accuracy and scores.overlap is not None and not report.marks_facts:
            third = self.overlap
            self.overlap.set(percent(scores.overlap), "overlap", "with the expected words")
        for part in (self.coverage, self.validity, self.overlap):
            part.setVisible(part is third)
        self._third.setVisible(third is not None)

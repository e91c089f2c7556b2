"""A model's score on its task, as a bar beside those of the other ways to do it."""

from dataclasses import dataclass

from PySide6.QtCore import QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QGridLayout, QWidget

from studio.data.rows import counted
from studio.gui import theme
from studio.gui.verdict.answers import empty
from studio.gui.widgets import Button, Label, row, set_tip
from studio.gui.widgets.dialogs import ask_passage
from studio.results.scores import Baseline, TaskReport, percent

_THICKNESS = 8
_STANDINGS = {
    "worse": "The model is clearly ahead of it.",
    "level": "These rows cannot tell the two apart.",
    "better": "It is clearly ahead of the model.",
}
_UNHELD = "The same model when nothing holds it to the labels or the schema, as when Ollama is called without a format."
_PROMPT = (
    "A model that was not tuned gets this before each row. If a better prompt does the job, you need no tuning. "
    "Leave it empty for Whetstone's own."
)


@dataclass(frozen=True)
class Line:
    name: str
    value: float
    help: str
    tint: str = "faint"
    interval: tuple[float, float] | None = None


class Bar(QWidget):
    """From 0 to 100%, with a whisker for the interval."""

    def __init__(self, value: float, tint: str, interval: tuple[float, float] | None = None) -> None:
        super().__init__()
        self.value = value
        self.interval = interval
        self._tint = tint
        self.setMinimumSize(60, 18)

    def paintEvent(self, event: QPaintEvent) -> None:
        middle = self.height() / 2
        span = self.width() - 1
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            for share, tint in ((1.0, "hover"), (self.value, self._tint)):
                painter.setBrush(theme.colour(tint))
                painter.drawRoundedRect(QRectF(0, middle - _THICKNESS / 2, share * span, _THICKNESS), 3, 3)
            if self.interval:
                low, high = (max(1.0, end * span) for end in self.interval)
                painter.setPen(QPen(theme.colour("text"), 1.3))
                painter.drawLine(QPointF(low, middle), QPointF(high, middle))
                for x in (low, high):
                    painter.drawLine(QPointF(x, middle - 6), QPointF(x, middle + 6))


def _baseline(baseline: Baseline, rows: int) -> Line:
    name = baseline.name
    notes = [baseline.detail, _STANDINGS[baseline.standing]]
    if baseline.rows < rows:
        name += f" ({counted(baseline.rows, 'row')})"
        notes.append(f"On those rows, the model has {percent(baseline.own_value)}.")
    return Line(name, baseline.value, " ".join(filter(None, notes)))


def lines_of(report: TaskReport) -> list[Line]:
    score = report.score
    interval = " The whisker is its 95% interval." if score.interval else ""
    lines = [
        Line(
            "This model, book closed" if report.marks_facts else "This model",
            score.value,
            f"{score}, on {counted(score.rows, 'row')}.{interval}",
            "accent",
            score.interval,
        )
    ]
    unheld = report.scores.unheld_accuracy
    if unheld and unheld != report.scores.accuracy:
        lines.append(Line("This model, answering freely", unheld.value, _UNHELD, "accent"))
    return lines + [_baseline(baseline, score.rows) for baseline in report.baselines]


def instruction_of(report: TaskReport) -> str:
    """What the base model, or else the measured one, was told."""
    return next((one.instruction for one in report.baselines if one.instruction), report.instruction)


def as_measured(report: TaskReport) -> dict[str, str | None]:
    """The settings with which to measure it the same way again."""
    return {"instruction": instruction_of(report) or "auto", "judge": report.judge}


class ScoreBars(QWidget):
    prompt_edited = Signal(str)  # an `instruction` to measure with

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._instruction = ""
        self.title = Label(role="small", elide=True)
        self.prompt_button = Button("Edit the prompt", self._edit, role="link")
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(0)
        self._grid.addLayout(row((self.title, 1), self.prompt_button), 0, 0)
        self._bars = QGridLayout()
        self._bars.setContentsMargins(0, 5, 0, 0)
        self._bars.setHorizontalSpacing(10)
        self._bars.setVerticalSpacing(4)
        self._bars.setColumnStretch(1, 1)
        self._grid.addLayout(self._bars, 1, 0)

    def show_report(self, report: TaskReport) -> None:
        self.lines = lines_of(report)
        self._instruction = instruction_of(report)
        is_teachers = report.teacher and report.is_all_written
        whose = "the teacher" if is_teachers else "the expected answers"
        metric = report.score.metric
        self.title.setText("Right answers" if metric == "accuracy" else f"{metric.capitalize()} with {whose}")
        self.prompt_button.setVisible(bool(self._instruction))
        empty(self._bars)
        for place, line in enumerate(self.lines):
            role = "muted" if place else "strong"
            value = Label(percent(line.value), role)
            value.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
            parts = Label(line.name, role, elide=True), Bar(line.value, line.tint, line.interval), value
            for side, part in enumerate(parts):
                set_tip(part, line.help)
                self._bars.addWidget(part, place, side)

    def _edit(self) -> None:
        text = ask_passage(
            self, "The prompt that tells the task", _PROMPT, "Measure again", self._instruction
        )
        if text is not None:
            self.prompt_edited.emit(text or "auto")

"""The losses and shares of a verdict, for the model and its base."""

from collections.abc import Sequence

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QGridLayout, QWidget

from studio.files import format_bytes
from studio.gui.verdict.answers import empty
from studio.gui.widgets import Icon, Label, set_tip
from studio.results.evaluation import Figure, Verdict
from studio.results.scores import Footprint

_CHANGES = {1: ("check", "muted", "Better"), -1: ("warning", "warning", "Worse")}


def _footprints(teacher: Footprint, student: Footprint) -> list[Figure]:
    sizes = (format_bytes(one.size_bytes) if one.size_bytes else "" for one in (teacher, student))
    speed = f"The teacher's as it wrote the data, on {teacher.place or 'its device'}. This model's in this test, on {student.place}."
    lines = [
        ("Parameters", "An API may not tell.", teacher.size, student.size),
        ("Size of the weights", "With the adapter, if there is one.", *sizes),
        ("Answers a second", speed, teacher.speed, student.speed),
    ]
    return [Figure(label, help, theirs or "unknown", ours, 0) for label, help, theirs, ours in lines]


class Figures(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setHorizontalSpacing(14)
        self._grid.setVerticalSpacing(6)
        self._grid.setColumnStretch(0, 1)

    def show_verdict(self, verdict: Verdict) -> None:
        empty(self._grid)
        report = verdict.report
        footprints = (
            _footprints(report.teacher, report.footprint)
            if report and report.teacher and report.footprint
            else []
        )
        self._add("Teacher" * bool(footprints), footprints, 0)
        self._add("Base" * bool(verdict.base), verdict.figures(), len(footprints) + 1)

    def _add(self, other: str, figures: Sequence[Figure], top: int) -> None:
        """`other` is the model that this one is compared with, if any."""
        right = Qt.AlignmentFlag.AlignRight
        if other:
            self._grid.addWidget(Label(other, "small"), top, 1, right)
            self._grid.addWidget(Label("This model", "small"), top, 2, right)
        for line, figure in enumerate(figures, top + 1):
            name = Label(figure.label)
            set_tip(name, figure.help)
            self._grid.addWidget(name, line, 0)
            self._grid.addWidget(Label(figure.base, "muted"), line, 1, right)
            self._grid.addWidget(Label(figure.value, "strong"), line, 2, right)
            if figure.change:
                picture, tint, word = _CHANGES[figure.change]
                mark = Icon(picture, tint, 16)
                mark.setAccessibleName(word)
                set_tip(mark, word)
                self._grid.addWidget(mark, line, 3)

"""Where a model goes wrong: by pair of labels, by label or by field. Each figure leads to its rows."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Generic

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QScrollArea, QTabWidget, QWidget

from studio.gui.test import filters
from studio.gui.test.confusion import ConfusionMatrix
from studio.gui.verdict.figures import Figures
from studio.gui.widgets import Card, Label, column, rule, scrolling
from studio.gui.widgets.basics import one_line
from studio.gui.widgets.records import Column, Record, RecordTable
from studio.results.evaluation import Verdict
from studio.results.scores import LabelScore, Share, percent

Field = tuple[str, Share]
_LABELS: tuple[Column[LabelScore], ...] = (
    Column("Label", 0, lambda one: one_line(one.label)),
    Column("Rows", 58, lambda one: f"{one.rows:,}", attrgetter("rows")),
    Column(
        "Precision", 78, lambda one: percent(one.precision) if one.answered else "–", attrgetter("precision")
    ),
    Column("Recall", 62, lambda one: percent(one.recall) if one.rows else "–", attrgetter("recall")),
    Column("F1", 58, lambda one: percent(one.f1), attrgetter("f1")),
)
_FIELDS: tuple[Column[Field], ...] = (
    Column("Field", 0, lambda field: one_line(filters.field_title(field[0]))),
    Column(
        "Wrong", 116, lambda field: f"{_wrong(field):,} of {field[1].total:,}", lambda field: _wrong(field)
    ),
    Column("Right", 76, lambda field: str(field[1]), lambda field: field[1].value),
)


def _wrong(field: Field) -> int:
    return field[1].total - field[1].count


def _about_label(one: LabelScore) -> str:
    return (
        f"{one.label}\nRecall: it found {one.right:,} of the {one.rows:,} rows with this label.\n"
        f"Precision: it was right {one.right:,} of the {one.answered:,} times that it gave it."
    )


class _Ranking(QWidget, Generic[Record]):
    """A table with the weakest first."""

    focused = Signal(object)  # a Focus

    def __init__(
        self,
        name: str,
        columns: Sequence[Column[Record]],
        focus: Callable[[Record], filters.Focus],
        tip: Callable[[Record], str],
    ) -> None:
        super().__init__()
        self._focus = focus
        self.table = RecordTable(columns, id, tip, sort_by=len(columns) - 1)
        self.table.setAccessibleName(name)
        self.table.setProperty("role", "bare")
        self.table.setSelectionMode(RecordTable.SelectionMode.SingleSelection)
        self.table.setTextElideMode(Qt.TextElideMode.ElideRight)
        self.table.verticalHeader().setDefaultSectionSize(30)
        self.table.horizontalHeader().setSortIndicator(len(columns) - 1, Qt.SortOrder.AscendingOrder)
        self.table.selected.connect(self._chosen)
        self.caption = Label(role="small", wrap=True)
        column((self.table, 1), self.caption, gap=6, on=self)

    def let_go(self) -> None:
        self.table.clearSelection()

    def _chosen(self) -> None:
        for record in self.table.chosen():
            self.focused.emit(self._focus(record))


class Breakdown(Card):
    focused = Signal(object)  # a Focus

    def __init__(self) -> None:
        self.tabs = QTabWidget()
        super().__init__((self.tabs, 1))
        self.body.setContentsMargins(14, 4, 14, 8)
        self.confusion = ConfusionMatrix()
        self.labels = _Ranking("Labels", _LABELS, lambda one: filters.of_label(one.label), _about_label)
        self.fields = _Ranking(
            "Fields",
            _FIELDS,
            lambda field: filters.of_field(field[0]),
            lambda field: filters.field_title(field[0]),
        )
        self.fields.caption.setText("Choose one to see the rows that have it wrong.")
        self.sentences = Label(wrap=True, selectable=True)
        self.figures = Figures()
        self.basis = Label(role="small", wrap=True)
        findings = column(self.sentences, rule(), self.figures, self.basis, None)
        findings.setContentsMargins(0, 12, 8, 0)  # clear of the tabs and the scroll bar
        self.findings: QScrollArea = scrolling(findings)
        self.findings.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # so that the keyboard can scroll it
        self._parts = self.confusion, self.labels, self.fields
        self.tabs.addTab(self.confusion, "Confusion")
        self.tabs.addTab(self.labels, "Labels")
        self.tabs.addTab(self.fields, "Fields")
        self.tabs.addTab(self.findings, "Findings")
        for part in self._parts:
            part.focused.connect(self._focused)
        self.confusion.setContentsMargins(0, 6, 0, 0)

    def show_verdict(self, verdict: Verdict) -> None:
        assert verdict.report
        scores = verdict.report.scores
        self.let_go()
        self.confusion.show_scores(scores)
        self.labels.table.set_rows(scores.labels)
        if scores.macro_f1 is not None:
            self.labels.caption.setText(
                f"The mean F1 is {percent(scores.macro_f1)}. Choose a label to see its rows."
            )
        self.fields.table.set_rows(list(scores.fields.items()))
        self.sentences.setText("\n\n".join(verdict.sentences))
        self.figures.show_verdict(verdict)
        self.basis.setText(verdict.basis)
        applies = [bool(scores.labels), bool(scores.labels), bool(scores.fields), True]
        for place, is_shown in enumerate(applies):
            self.tabs.setTabVisible(place, is_shown)
        self.tabs.setCurrentIndex(applies.index(True))

    def let_go(self, but: object = None) -> None:
        for part in self._parts:
            if part is not but:
                part.let_go()

    def _focused(self, focus: filters.Focus) -> None:
        self.let_go(but=self.sender())
        self.focused.emit(focus)

"""Tests any model on held-out rows or on a file, and shows every answer with its mark."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QStackedWidget, QWidget

from studio.config import DataConfig
from studio.config.evaluation import TARGET_ACCURACY
from studio.errors import StudioError
from studio.events import Event, Log, Monitor
from studio.gui import trust
from studio.gui.test.result import Result
from studio.gui.test.setup import RowsPicker, Setup
from studio.gui.verdict.bars import as_measured
from studio.gui.widgets import Banner, Button, Label, Page, ProgressPanel, SourcePicker, ask
from studio.gui.worker import Lane, Task, Worker
from studio.jobs.job import Job
from studio.models.lineage import base_of, known_of
from studio.results.evaluation import Verdict
from studio.runs.catalog import recent_models
from studio.runs.folder import RunFolder

_NO_MODEL = "Choose a model", "A run, a checkpoint, an export or a Hub model can be tested."
_NO_ROWS = (
    "Choose the rows",
    "This model has no run of its own. Choose a file, or a run for its held-out rows.",
)
_HELD_OUT = "Ready to test", "The model answers the rows that the run held out, and each answer is marked."


@dataclass(frozen=True)
class _Known:
    """What can be told of a model without loading it."""

    base: str | None
    has_run: bool
    verdict: Verdict | None
    target_accuracy: float = TARGET_ACCURACY
    is_tuned: bool = True


def _look_up(source: str, monitor: Monitor) -> _Known:
    run = RunFolder.holding(source)
    if not run:
        base = base_of(source)
        return _Known(base, False, None, is_tuned=bool(base or known_of(source).task))
    is_result = RunFolder(source).path in (run.path, run.final)
    verdict = Verdict.load(run.path) if is_result else None
    return _Known(base_of(source), True, verdict, run.config().evaluation.target_accuracy)


class TestView(Page):
    predict_requested = Signal(str)
    next_run_requested = Signal(object)  # a run folder

    def __init__(self, worker: Worker, parent: QWidget | None = None) -> None:
        super().__init__("Test", parent=parent)
        self._worker = worker
        self._looking: Task | None = None
        self._known = _Known(None, False, None)
        self.source = SourcePicker()
        self.source.field.setAccessibleName("Model")
        self.source.changed.connect(self._source_changed)
        self.rows = RowsPicker()
        self.rows.field.setAccessibleName("Rows to test on")
        self.rows.changed.connect(self._rows_changed)
        self.options_button = Button("Options", self._arrange, icon="sliders-horizontal")
        self.options_button.setCheckable(True)
        self.start_button = Button("Test", self.start, role="primary", icon="play")
        self._build_header()

        self.banner = Banner()
        self.progress = ProgressPanel(worker)
        self.progress.running_changed.connect(self._arrange)
        self.setup = Setup(worker)
        self.result = Result(worker)
        self.result.failed.connect(self.banner.show_error)
        self.result.summary.bars.prompt_edited.connect(self._start_with)
        self.result.predict_requested.connect(lambda: self.predict_requested.emit(self.source.value()))
        self.result.next_run_requested.connect(self.next_run_requested)
        self._pages = QStackedWidget()
        for page in (self.setup, self.result):
            self._pages.addWidget(page)
        for part, stretch in ((self.banner, 0), (self.progress, 0), (self._pages, 1)):
            self.body.addWidget(part, stretch)
        QShortcut(QKeySequence("Ctrl+Return"), self, self.start_button.click)
        QShortcut(QKeySequence.StandardKey.Find, self, self.result.rows.search.setFocus)
        self._show_rows()

    def _build_header(self) -> None:
        self.subtitle.hide()
        self.header.setStretch(0, 0)
        self.header.setStretch(1, 1)
        self.header.setSpacing(20)
        self.header.setContentsMargins(0, 0, 0, 0)
        self.body.setContentsMargins(28, 18, 28, 12)
        self.tools.addWidget(self.source, 5)
        self.tools.addWidget(Label("on", "muted"), 0, Qt.AlignmentFlag.AlignVCenter)
        self.tools.addWidget(self.rows, 4)
        self.tools.addSpacing(8)
        for button in (self.options_button, self.start_button):
            self.tools.addWidget(button)

    def open_source(self, source: str, mistakes: bool = False) -> None:
        """A finished run's rows come from its verdict. With `mistakes`, only the wrong ones are listed."""
        text = "What it has measured so far is lost."
        if self.progress.task and not ask(
            self, "Cancel the test in progress?", text, "Cancel it", refusal="Keep it"
        ):
            return
        self.progress.abandon()
        self.source.set_value(source)
        self.rows.set_value(None)
        self._source_changed(mistakes)

    def start(self) -> None:
        self.banner.clear()
        data = self.setup.data
        rows: dict[str, Any] = {"data": data} if data else {"held_out": self.rows.value()}
        config = self.setup.form.parse(source=self.source.value(), corrected=True, **rows)
        if not config:
            self._show_options()
            return

        job = Job("evaluate", config)
        self.progress.run(job, on_event=self._note, on_done=self._tested, on_error=self._failed)

    def showEvent(self, event: QShowEvent) -> None:
        if not self.source.value():
            self._worker.submit(lambda _: recent_models(1), on_done=self._suggest, lane=Lane.QUICK)

    def _suggest(self, latest: dict[str, str]) -> None:
        if latest and not self.source.field.text():
            self.source.choose(next(iter(latest)))

    def _source_changed(self, mistakes: bool = False) -> None:
        if self._looking:
            self._looking.abandon()
        self._looking = None
        self._looked_up(mistakes, _Known(None, False, None))
        if source := self.source.value():
            self._looking = self._worker.submit(
                partial(_look_up, source),
                on_done=partial(self._looked_up, mistakes),
                on_error=partial(self._not_looked_up, source),
                lane=Lane.QUICK,
            )
            self._arrange()

    def _not_looked_up(self, source: str, error: StudioError) -> None:
        """A damaged verdict does not keep the run from being tested."""
        self._looked_up(False, _Known(base_of(source), RunFolder.holding(source) is not None, None))
        self.banner.show_error(error)

    def _looked_up(self, mistakes: bool, known: _Known) -> None:
        self._known = known
        options: dict[str, Any] = {
            "against": known.base,
            "tell": not known.is_tuned,
            "instruction": "auto",
            "documents": [],
            "target_accuracy": known.target_accuracy,
            trust.SETTING: False,
        }
        if known.verdict and known.verdict.report:
            options |= as_measured(known.verdict.report)
        self.setup.form.set_values(options)
        self._show_rows(mistakes)

    def _rows_changed(self) -> None:
        self.setup.data = None
        self._show_rows()

    def _show_rows(self, mistakes: bool = False) -> None:
        self.banner.clear()
        source = self.source.value()
        named = self.rows.value()
        stored = None if named else self._known.verdict
        if named and not RunFolder(named).exists():
            self._show_file(named, source or "")
        else:
            has_rows = named or self._known.has_run
            self.setup.show_no_file(*(_NO_MODEL if not source else _HELD_OUT if has_rows else _NO_ROWS))
        self.show_verdict(stored if stored and stored.report else None, mistakes)

    def _show_file(self, path: str, source: str) -> None:
        try:
            self.setup.show_file(self.setup.data or DataConfig.parse({"path": path}), source)
        except StudioError as error:
            self.setup.show_no_file(*_NO_MODEL)
            self.banner.show_error(error)

    def _start_with(self, instruction: str) -> None:
        self.setup.form.set_values({"instruction": instruction})
        self.start()

    def _start_trusting(self) -> None:
        self.setup.form.set_values({trust.SETTING: True})
        self.start()

    def _note(self, event: Event) -> None:
        if isinstance(event, Log) and event.level == "warning":
            self.banner.show_message(event.text, "warning", [("Dismiss", self.banner.clear)])

    def _tested(self, verdict: Verdict) -> None:
        if verdict.report:
            self.show_verdict(verdict)
        else:
            figures = ", ".join(f"{figure.label.lower()} {figure.value}" for figure in verdict.figures())
            self.banner.show_message(f"There are no answers to mark. Measured: {figures}. {verdict.basis}")

    def _failed(self, error: StudioError) -> None:
        if error.field == trust.SETTING:
            trust.offer_trust(self.banner, error, self._start_trusting)
        elif self.setup.show_error(error):
            self._show_options()
        else:
            self.banner.show_error(error)

    def show_verdict(self, verdict: Verdict | None, mistakes: bool = False) -> None:
        name = Path(self.rows.field.text() or "held-out").stem
        self.result.show_verdict(verdict, name, mistakes)
        self.options_button.setChecked(False)
        self._arrange()

    def _show_options(self) -> None:
        self.options_button.setChecked(True)
        self._arrange()

    def _arrange(self) -> None:
        is_idle = not self.progress.task
        has_result = self.result.verdict is not None
        shows_result = has_result and not self.options_button.isChecked()
        self._pages.setCurrentWidget(self.result if shows_result else self.setup)
        self.options_button.setVisible(has_result)
        has_rows = self.rows.value() or self._known.has_run
        self.start_button.setEnabled(bool(is_idle and self.source.value() and has_rows))
        self.start_button.set("Test again" if has_result else "Test", "play")
        for part in (self.source, self.rows, self.setup, self.result.summary.bars.prompt_button):
            part.setEnabled(is_idle)

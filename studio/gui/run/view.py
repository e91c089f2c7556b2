"""One run: live while it trains, and replayed from its folder afterwards."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PySide6.QtCore import QTimer, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QPlainTextEdit, QTabWidget, QWidget

from studio.config.base import HERE
from studio.errors import StudioError
from studio.gui import theme, trust
from studio.gui.actions.condition import can_resume, has_damaged_result, is_removed, removed
from studio.gui.actions.run_actions import RunActions
from studio.gui.run.charts import Charts
from studio.gui.run.homecoming import Homecoming
from studio.gui.trainer import Trainer
from studio.gui.verdict.samples import SamplesView
from studio.gui.verdict.view import VerdictView
from studio.gui.widgets import Badge, Banner, Button, Card, Label, Page, Stat, column, restyle, row
from studio.gui.widgets.basics import short_path
from studio.gui.widgets.panels import ProgressBar, describe
from studio.gui.widgets.records import state_badge
from studio.gui.worker import Lane, Task, Worker
from studio.runs.catalog import RESUMABLE, method_name, run_name
from studio.runs.folder import RunFolder
from studio.runs.history import RunHistory, format_duration

REDRAW_MS = 100
WATCH_MS = 3000  # for a run that another process is training, or that is removed
_UNREADABLE = ("loading", "damaged", "removed")


class RunView(Page):
    fix_requested = Signal(object, object)  # the settings of a run that could not start, and the error
    left_behind = Signal()  # The queue has gone on to another run than the one that is shown.

    def __init__(self, worker: Worker, trainer: Trainer, actions: RunActions) -> None:
        super().__init__("")
        self._worker = worker
        self._trainer = trainer
        self._actions = actions
        self.history = RunHistory()
        self._live = False
        self._loading: Task | None = None
        self._drawn: object = None
        self._logged = self._sampled = 0
        self._state = ""
        self._result_step: int | None = None

        self.pause_button = Button("Pause", trainer.toggle_pause, icon="pause")
        self.stop_button = Button("Stop", trainer.stop, icon="stop", tip="Saves a checkpoint to resume from.")
        self.resume_button = Button("Resume", self._with_path(actions.resume), role="primary", icon="play")
        tip = "The run goes on there, and this window is free for another."
        self.detach_button = Button("Leave it running", trainer.detach, icon="link-break", tip=tip)
        self.follow_button = Button("Reconnect", self._with_path(actions.follow), role="primary", icon="link")
        self.test_button = Button("Test", self._with_path(actions.test), icon="target")
        self.chat_button = Button("Chat", self._with_path(actions.chat), icon="chats-circle")
        self.export_button = Button("Export", self._with_path(actions.export), role="primary", icon="export")
        self.more_button = Button("", self._more, icon="dots-three-bold", tip="More")
        ending = (
            self.test_button,
            self.chat_button,
            self.export_button,
            self.resume_button,
            self.follow_button,
        )
        for button in (self.detach_button, self.pause_button, self.stop_button, *ending, self.more_button):
            self.tools.addWidget(button)

        self.banner = Banner()
        self.homecoming = Homecoming(worker)
        self.badge = Badge()
        self.bar = ProgressBar()
        self.stage = Label(role="muted", elide=True)
        self.stats = {name: Stat(name) for name in ("Loss", "Validation loss", "Tokens a second", "Time")}
        progress = column(None, row(self.badge, (self.stage, 1)), self.bar, None, gap=8)
        summary = Card(row((progress, 1), *self.stats.values(), gap=32))
        summary.body.setContentsMargins(16, 10, 24, 10)
        self.charts = Charts()
        self.samples = SamplesView()
        self.verdict = VerdictView(worker)
        self.verdict.progress.running_changed.connect(self._show_homecoming)
        self.log = QPlainTextEdit(readOnly=True, maximumBlockCount=5000, tabChangesFocus=True)
        self.log.setProperty("role", "mono")
        log_tab = QWidget()
        column(self.log, on=log_tab).setContentsMargins(0, theme.GAP, 0, 0)
        self.tabs = QTabWidget()
        for name, tab in {
            "Charts": self.charts,
            "Samples": self.samples,
            "Verdict": self.verdict,
            "Log": log_tab,
        }.items():
            self.tabs.addTab(tab, name)
        self.tabs.currentChanged.connect(self._draw)
        for widget in (self.banner, self.homecoming, summary):
            self.body.addWidget(widget)
        self.body.addWidget(self.tabs, 1)

        self._redraw = QTimer(self, singleShot=True, interval=REDRAW_MS)
        self._redraw.timeout.connect(self._draw)
        self._watch = QTimer(self, singleShot=True, interval=WATCH_MS)
        self._watch.timeout.connect(self._look_again)
        trainer.changed.connect(self._trainer_changed)
        actions.changed.connect(self._reload)
        self.verdict.chat_requested.connect(actions.chat_requested)
        self.verdict.export_requested.connect(actions.export_requested)
        self.verdict.test_requested.connect(actions.test_requested)
        self.verdict.predict_requested.connect(actions.predict_requested)
        self.verdict.step_chosen.connect(actions.take_step)

    def show_live(self) -> None:
        assert self._trainer.history
        self._stop_loading()
        self._live = True
        self._adopt(self._trainer.history)

    def show_run(self, path: Path) -> None:
        if self._trainer.task and self._trainer.history and self._trainer.history.path == path:
            self.show_live()
            return
        self._live = False
        blank = RunHistory(path=path)
        blank.name = run_name(str(path)) or path.name
        blank.state = "loading"
        self._adopt(blank)
        self._reload()

    def showEvent(self, event: QShowEvent) -> None:
        self._draw()

    @property
    def _is_active(self) -> bool:
        """Whether the run that is shown is the one that this window is training."""
        return self._live and self._trainer.task is not None

    def _look_again(self) -> None:
        path = self.history.path
        state = self.history.state
        if path and (state == "running" or is_removed(path) != (state == "removed")):
            self._reload()
        elif self.isVisible():
            self._watch.start()

    def _stop_loading(self) -> None:
        self._watch.stop()
        if self._loading:
            self._loading.abandon()

    def _reload(self) -> None:
        path = self.history.path
        if not path or not self.isVisible() or self._is_active:
            return
        self._stop_loading()
        self._live = False
        self._loading = self._worker.submit(
            lambda _: RunHistory.load(path), on_done=self._adopt, on_error=self._damaged, lane=Lane.QUICK
        )

    def _damaged(self, error: StudioError) -> None:
        path = self.history.path
        assert path
        state, error = ("removed", removed(path)) if is_removed(path) else ("damaged", error)
        self.history.state = state
        self.history.error = str(error)
        self._draw()

    def _adopt(self, history: RunHistory) -> None:
        if history is not self.history:
            if not history.path or history.path != self.history.path:
                self.charts.clear()
                self.samples.clear()
                self.tabs.setCurrentWidget(self.charts)
            self.log.clear()
            self.history = history
            self._drawn = None
            self._state = ""
            self._logged = self._sampled = 0
        self._draw()

    def _trainer_changed(self) -> None:
        latest = self._trainer.history
        if not self._live or not latest:
            return
        if latest is self.history:
            self._schedule_drawing()
        elif latest.path and latest.path == self.history.path:  # It is being resumed.
            self.show_live()
        else:
            self._live = False
            self.left_behind.emit()

    def _schedule_drawing(self) -> None:
        if not self._trainer.task:  # Its verdict is drawn before the queue goes on.
            self._draw()
        elif self._trainer.state != self._state:  # However slow the last drawing was.
            self._redraw.start(0)
        elif not self._redraw.isActive():
            self._redraw.start()

    def _draw(self) -> None:
        if not self.isVisible():
            return
        began = time.perf_counter()
        history = self.history
        state = self._trainer.state if self._live else history.state
        if state != self._state:
            self._state = state
            self._show_state(state)
        is_paused = state in ("paused", "pausing")
        self.detach_button.setVisible(self._is_active and bool(self._trainer.handed_over) and not is_paused)
        self._show_progress(state)
        size = (
            sum(len(steps) for steps, _ in history.curves.values()),
            len(history.checkpoints),
            len(history.samples),
        )
        if size != self._drawn and self.charts.isVisible():
            self._drawn = size
            self.charts.draw(history)
        for samples in history.samples[self._sampled :]:
            self.samples.add(samples)
        for line in history.log[self._logged :]:
            self.log.appendPlainText(f"Warning: {line.text}" if line.level == "warning" else line.text)
        self._logged = len(history.log)
        self._sampled = len(history.samples)
        warnings = sum(line.level == "warning" for line in history.log)
        self.tabs.setTabText(3, f"Log ({warnings} warning{'s' * (warnings > 1)})" if warnings else "Log")
        # Drawing takes its time from training, so a long run is redrawn less often.
        self._redraw.setInterval(max(REDRAW_MS, round(30_000 * (time.perf_counter() - began))))
        if not self._is_active and state != "loading":
            self._watch.start()

    def _show_state(self, state: str) -> None:
        history = self.history
        active = self._is_active
        folder = RunFolder(history.path) if history.path and state not in _UNREADABLE else None
        has_weights = bool(folder and not active and (folder.final.exists() or folder.checkpoints()))
        resumable = bool(folder and can_resume(folder, state))
        self._result_step = folder.result_step() if folder and state in ("judging", "finished") else None
        self.badge.set(*state_badge(state))
        self.pause_button.setVisible(active and state != "judging")
        self.pause_button.setEnabled(state not in ("preparing", "stopping"))
        self.pause_button.set(
            *(("Continue", "play") if state in ("paused", "pausing") else ("Pause", "pause"))
        )
        self.stop_button.setVisible(active)
        self.stop_button.setEnabled(state != "stopping")
        self.stop_button.set(
            *(("Skip the verdict", "skip-forward") if state == "judging" else ("Stop", "stop"))
        )
        self.resume_button.setVisible(resumable)
        self.follow_button.setVisible(state == "detached")
        self._show_homecoming()
        for button in (self.test_button, self.chat_button, self.export_button):
            button.setVisible(has_weights)
        restyle(self.export_button, role="normal" if resumable or state == "detached" else "primary")
        self.export_button.set("Export", "export")  # Its icon takes the colour of the role.
        self.more_button.setVisible(bool(history.path) and not active and state != "removed")
        self.tabs.setTabEnabled(2, bool(folder))
        if folder:
            self.verdict.show_run(folder.path, is_training=active)
        self._show_banner(state, folder)
        if state == "preparing":  # A run that is trained further may have been left on its verdict.
            self.tabs.setCurrentWidget(self.charts)
        elif state == "finished" and self._live and not history.error and self.charts.isVisible():
            if history.samples and history.config and history.config.evaluation.prompts:
                self.tabs.setCurrentWidget(self.samples)  # Whoever chose prompts wants to see their answers.
            elif self.verdict.verdict:
                self.tabs.setCurrentWidget(self.verdict)

    def _show_homecoming(self, *_: object) -> None:
        """A verdict that is being measured may need the machine."""
        history = self.history
        is_home = history.config and history.config.machine and self._state in ("finished", *RESUMABLE)
        never_began = self._live and self._trainer.failure and not self._trainer.has_begun
        is_settled = not (self.verdict.progress.task or never_began)
        self.homecoming.show_run(history.path if is_home and is_settled else None)

    def _show_banner(self, state: str, folder: RunFolder | None) -> None:
        history = self.history
        failure = self._trainer.failure if self._live and state != "removed" else None
        request = self._trainer.request
        never_began = self._live and history.config and not history.path
        fix = partial(self.fix_requested.emit, history.config, failure)
        remedies = [("Change settings", fix)] if never_began else []
        if folder and failure and failure.field == "machine" and state in ("detached", *RESUMABLE):
            remedies = [("Resume here", partial(self._actions.resume, folder.path, HERE))]
        if failure and request and failure.field == trust.SETTING:
            allowed = request.changed({trust.SETTING: True})
            trust.offer_trust(self.banner, failure, partial(self._actions.resume_requested.emit, allowed))
        elif failure and state == "finished" and not self._trainer.has_begun:
            self.banner.show_message(f"The run is unchanged. {failure}", "error")
        elif history.error:
            self.banner.show_message(history.error, "error", remedies)
        elif state == "cancelled":
            self.banner.show_message("The run had not begun to train.", "info", remedies)
        elif state == "detached" and history.config:
            text = (
                f"This run was left on {history.config.machine}. Reconnect to catch up, and to bring it home."
            )
            self.banner.show_message(text, "info", remedies)
        elif state == "interrupted":
            text = "Whetstone ended while this run was training. Its checkpoints are safe."
            self.banner.show_message(text, "warning")
        elif folder and has_damaged_result(folder, state):
            remedy = (
                "Resume rebuilds it from a checkpoint." if folder.checkpoints() else "Restore it from a copy."
            )
            self.banner.show_message(f"This run's result is damaged. {remedy}", "warning")
        else:
            self.banner.clear()

    def _show_progress(self, state: str) -> None:
        history = self.history
        config = self.history.config
        self.title.setText(history.name)
        if config:
            method = method_name(config.objective.kind, config.tuning.kind, config.tuning.base_bits)
            parts = [
                method,
                run_name(config.model) or short_path(config.model),
                config.machine and f"on {config.machine}",
            ]
            self.subtitle.setText("  ·  ".join(filter(None, parts)))
        else:
            self.subtitle.setText(str(history.path or ""))
        doing = self._trainer.progress if self._live else None
        epoch = history.latest("epoch")
        place = f"Step {history.step:,} of {history.total_steps:,}" if history.total_steps else ""
        place += f", epoch {epoch:.1f}" if epoch else ""
        if doing and state == "preparing":
            self.stage.setText(describe(doing))
            self.bar.set(doing.done, doing.total)
        else:
            self.stage.setText("  ·  ".join(filter(None, [place, describe(doing) if doing else ""])))
            self.bar.set(history.step, history.total_steps or 1)
        left = history.seconds_left() if state in ("running", "pausing", "paused") else None
        self.stats["Time"].name.setText("Time left" if left else "Training time")
        is_earlier = self._result_step not in (None, history.step)
        kept = f", step {self._result_step:,}" if is_earlier else ""
        self.stats["Validation loss"].name.setText(f"Validation loss{kept}")
        figures: dict[str, tuple[float | None, Callable[[float], str]]] = {
            "Loss": (history.latest("loss"), "{:.3f}".format),
            "Validation loss": (history.validation_loss(self._result_step), "{:.3f}".format),
            "Tokens a second": (history.speed(), "{:,.0f}".format),
            "Time": (left or history.latest("elapsed_s"), format_duration),
        }
        for name, (value, written) in figures.items():
            self.stats[name].set("–" if value is None else written(value))

    def _with_path(self, action: Callable[[Path], Any]) -> Callable[[], Any]:
        return lambda: self.history.path and action(self.history.path)

    def _more(self) -> None:
        if self.history.path:
            self._actions.pop_up(self.history.path, self.more_button)

"""Step 6: what will happen, what it needs, and the same run as a command."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QApplication

from studio import shell
from studio.data.rows import counted
from studio.errors import StudioError
from studio.files import format_bytes
from studio.gui import theme
from studio.gui.widgets import Banner, Button, Card, Label, Stat, column, row, scrolling
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.forecast import Forecast
from studio.gui.wizard.memory import MemoryBar
from studio.gui.wizard.model import look_up
from studio.gui.wizard.step import WizardStep
from studio.gui.wizard.summary import ReasonsCard, SummaryCard
from studio.gui.wizard.sweep import SweepCard
from studio.gui.worker import Lane, Task, Worker
from studio.results.plan import Plan
from studio.runs.history import format_duration


class ReviewStep(WizardStep):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self._lookup: Task | None = None
        self._waiting: Callable[[], None] | None = None
        self.summary = SummaryCard()
        self.summary.change_task.clicked.connect(lambda: self.setting_requested.emit("data.task"))
        self.lines = self.summary.lines
        self.reasons = ReasonsCard()
        self.too_little = Banner()
        self.gguf = Banner()
        self.sweep = SweepCard()
        self.command = Label(role="mono", elide=True)
        copy = Button(
            "",
            lambda: QApplication.clipboard().setText(self.command.text()),
            role="quiet",
            icon="copy",
            tip="Copy",
        )
        hint = Label("Save the run file, and this does the same in a terminal.", "small", wrap=True)
        terminal = Card(hint, row((self.command, 1), copy), title="As a command", gap=4)
        left = column(self.summary, self.too_little, self.gguf, self.reasons, None)
        self.forecast = Forecast(draft, worker)
        self.bar = MemoryBar()
        self.device = Label(role="muted", wrap=True)
        self.forecast.planned.connect(self._planned)
        self.forecast.ended.connect(self._go_on)
        self.forecast.cancelled.connect(self._stop_waiting)
        self.forecast.offer_taken.connect(self.enter)
        self.forecast.setting_requested.connect(self.setting_requested)
        self.needs = {name: Stat(name) for name in ("Time, about", "Memory", "Disk, at most", "Download")}
        stats = row(*((stat, 1) for stat in self.needs.values()))
        right = column(
            Card(stats, self.device, self.bar, self.forecast, title="What it needs"),
            self.sweep,
            terminal,
            None,
        )
        column(self.banner, scrolling(row((left, 1), (right, 1), gap=theme.GAP)), on=self)

    def enter(self) -> None:
        self._stop_waiting()
        try:
            config = self.draft.config()
            self.summary.show_run(config, self.draft.chosen_goal, None)
        except StudioError as error:
            self.show_error(error)
            return
        words = ["whetstone", "train", self.draft.file]
        self.command.setText(shell.line(*words))
        self.sweep.show_config(config)
        self.forecast.refresh()
        self.gguf.clear()
        if self._lookup:
            self._lookup.abandon()
        self._lookup = self.worker.submit(
            partial(look_up, config.model),
            on_done=lambda obstacle: self.gguf.show_message(obstacle or "", "warning"),
            lane=Lane.QUICK,
        )

    def leave(self) -> None:
        self._stop_waiting()
        self.forecast.abandon()

    def once_estimated(self, action: Callable[[], None], note: str) -> None:
        """Calls `action` when it is known whether the run fits, and shows `note` until then.

        The wait costs little: most of it is tokenizing, which the run then finds done.
        """
        if self.forecast.is_working:
            self._waiting = action
            self.banner.show_message(note, "info", [("Don't wait", self._go_on)])
        else:
            action()

    def _go_on(self) -> None:
        action = self._waiting
        self._stop_waiting()
        if action:
            action()

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting = None
            self.banner.clear()

    def _planned(self, plan: Plan | None) -> None:
        self.bar.setVisible(bool(plan))
        self.device.setVisible(bool(plan))
        figures = ["–"] * len(self.needs)
        if self.forecast.pending_bytes:
            figures[-1] = format_bytes(self.forecast.pending_bytes)
        self.reasons.show_choices(plan.choices if plan else ())
        self.too_little.show_message(plan.warning if plan else "", "warning")
        if plan:
            self.summary.show_run(self.draft.config(), self.draft.chosen_goal, plan)
            chosen = plan.chosen
            download = format_bytes(plan.download_bytes) if plan.download_bytes else "None"
            figures = [
                format_duration(chosen.seconds),
                *map(format_bytes, (chosen.memory_bytes, plan.disk_bytes)),
                download,
            ]
            where = self.draft["device"] if "," in self.draft["device"] else chosen.label
            where += f" of {self.draft['machine']}" if self.draft["machine"] else ""
            work = f"{counted(plan.steps, 'step')} over {counted(plan.examples, 'example')}"
            self.device.setText(f"{work} in {chosen.precision}, on {where}. {chosen.offloading}".rstrip())
            self.bar.set(chosen.total_bytes, chosen.free_bytes, chosen.memory)
        for stat, figure in zip(self.needs.values(), figures, strict=True):
            stat.set(figure)

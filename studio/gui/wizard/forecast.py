"""The planner in the wizard: whether a run fits, and what would if it does not."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from studio.config import DataConfig, RunConfig
from studio.config.address import HUB_DATASET
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes
from studio.gui.widgets import Banner, Button, ProgressPanel, column, row
from studio.gui.wizard.draft import Draft
from studio.gui.worker import Lane, Worker
from studio.jobs.job import Job
from studio.results.plan import Plan


def shortfall(plan: Plan) -> str:
    return plan.chosen.shortfall


def _large_download(data: DataConfig, monitor: Monitor) -> int:
    from studio.data.sources import locate

    pending = locate.download_bytes(data, monitor)
    return pending if pending > locate.LARGE_DOWNLOAD else 0


class Forecast(QWidget):
    """Plans the draft. It shows only its progress, a failure, or the offers when the run does not fit."""

    planned = Signal(object)  # a Plan, or None while there is none
    ended = Signal()  # with a plan, or with the reason why there is none
    cancelled = Signal()
    offer_taken = Signal()
    setting_requested = Signal(str)  # a key of the run file

    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__()
        self._draft = draft
        self.plan: Plan | None = None
        self.refusal: StudioError | None = None  # of a setting, which the run would refuse too
        # Of a large download that the user has yet to agree to. None while the Hub has not given the size.
        self.pending_bytes: int | None = 0
        self.progress = ProgressPanel(worker)
        self.banner = Banner()
        self.offers: list[Button] = []
        self._offers = column(gap=6)
        column(self.progress, self.banner, row(self._offers, None), gap=8, on=self)

    @property
    def is_working(self) -> bool:
        return self.progress.task is not None

    def refresh(self) -> None:
        self.abandon()
        self._show(None)
        try:
            config = self._draft.config()
        except StudioError as error:
            self.banner.show_message(f"There is no estimate. {error}", "warning")
            return
        data = config.data
        if any(name.startswith(HUB_DATASET) for name in [*data.paths, data.validation_path or ""]):
            self.pending_bytes = None
            self._run(partial(_large_download, data), partial(self._weighed, config))
        else:
            self._estimate(config)

    def _weighed(self, config: RunConfig, pending: int) -> None:
        """An estimate reads all of the data."""
        if not pending:
            self._estimate(config)
            return
        self.pending_bytes = pending
        text = f"There is no estimate until the data is downloaded, which is {format_bytes(pending)}."
        self.banner.show_message(text, "info", [("Download", partial(self._estimate, config))])
        self.planned.emit(None)
        self.ended.emit()

    def _estimate(self, config: RunConfig) -> None:
        self._show(None)
        self._run(Job("plan", config), self._done)

    def _run(self, job: Callable[[Monitor], Any], on_done: Callable[[Any], None]) -> None:
        self.progress.run(
            job,
            "Working out what the run needs",
            on_done=on_done,
            on_error=self._failed,
            on_cancel=self._cancelled,
            lane=Lane.SLOW,
        )

    def download_notice(self) -> str:
        """What the user has to agree to before the run starts, if anything."""
        if self.pending_bytes == 0:
            return ""
        size = format_bytes(self.pending_bytes) if self.pending_bytes else "whose size is not known"
        return f"The run begins by downloading its data, {size}. Whether it fits is not known yet."

    def abandon(self) -> None:
        self.progress.abandon()

    def _done(self, plan: Plan) -> None:
        self._show(plan)
        self.ended.emit()

    def _failed(self, error: StudioError) -> None:
        if error.field and error.field.startswith("training."):
            self.refusal = error
            show = partial(self.setting_requested.emit, error.field)
            self.banner.show_message(str(error), "error", [("Show the setting", show)])
        else:
            self.banner.show_message(
                f"There is no estimate. {error}", "warning", [("Try again", self.refresh)]
            )
        self.ended.emit()

    def _cancelled(self) -> None:
        self.banner.show_message("The estimate was cancelled.", "info", [("Estimate again", self.refresh)])
        self.cancelled.emit()

    def _show(self, plan: Plan | None) -> None:
        self.plan = plan
        self.refusal = None
        self.pending_bytes = 0
        self.banner.clear()
        for button in self.offers:
            button.hide()
            button.deleteLater()
        self.offers = (
            [
                Button(o.label, partial(self._take, o.changes), role="offer", icon="magic-wand")
                for o in plan.offers
            ]
            if plan
            else []
        )
        for button in self.offers:
            self._offers.addWidget(button)
        if plan and not plan.chosen.fits:
            remedy = (
                "One of these would make it fit:" if plan.offers else "Go back and choose a smaller model."
            )
            self.banner.show_message(f"{shortfall(plan)} {remedy}", "warning")
        self.planned.emit(plan)

    def _take(self, changes: Mapping[str, Any]) -> None:
        self._draft.update(changes)
        self.offer_taken.emit()

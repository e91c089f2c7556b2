"""The planner in the wizard: whether a run fits, and what would if it does not."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import Signal
from PySide6.QtGui import QHideEvent
from PySide6.QtWidgets import QWidget

from studio import jobs
from studio.config import RunConfig
from studio.config.compress import PRESETS
from studio.config.run import NEW_MODEL
from studio.devices import best_device, list_devices
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes
from studio.gui.widgets import Banner, Button, ProgressPanel, column, row
from studio.gui.wizard.draft import Draft, suggestions
from studio.gui.worker import Worker
from studio.models.lookup import resolve
from studio.planning.choice import Workload, assess
from studio.planning.sizes import ModelSizes
from studio.results.plan import Plan

FITS, FITS_QUANTIZED, TOO_LARGE = ("Fits", "success"), ("Fits in 4 bits", "warning"), ("Too large", "error")


def _shape(name: str, monitor: Monitor, teacher: ModelSizes | None = None) -> ModelSizes | None:
    listed = {model.name: model.shape for goal in ("example", "text") for model in suggestions(goal)}
    if preset := name.startswith(NEW_MODEL) and PRESETS.get(name.removeprefix(NEW_MODEL)):
        return ModelSizes.of(preset.model_config(teacher.vocabulary if teacher else None))
    try:
        values = listed.get(name) or resolve(name, monitor, weights=False).source.config()
    except StudioError:
        return None
    return ModelSizes.of(values) if values else None


def size_up(draft: Draft, names: Iterable[str], monitor: Monitor) -> dict[str, tuple[str, str]]:
    """A badge for each model. The longest example is what decides the least memory that a run can have."""
    usable = [device for device in list_devices() if device.usable]
    chosen = [device for device in usable if device.id in draft["device"].split(",")] or [best_device(usable)]
    device = min(chosen, key=lambda device: device.free_bytes)
    teacher = _shape(draft["objective.teacher"], monitor) if draft["objective.teacher"] else None

    def fits(config: RunConfig, shape: ModelSizes) -> bool:
        longest = min(draft.longest or config.data.max_length, config.data.max_length, shape.context)
        lengths = np.full(config.training.batch_size, longest * (2 if config.objective.uses_pairs else 1))
        return assess(Workload(config, shape, lengths, teacher), device, len(chosen)).fits

    badges = {}
    for name in names:
        if shape := _shape(name, monitor, teacher):
            config = draft.with_model(name).config()
            if teacher and not 0.95 < shape.vocabulary / teacher.vocabulary < 1.05:  # more than padding
                badges[name] = "Other tokens", "neutral"
            elif fits(config, shape):
                badges[name] = FITS
            elif config.tuning.kind != "full" and fits(config.changed({"tuning.base_bits": 4}), shape):
                badges[name] = FITS_QUANTIZED
            else:
                badges[name] = TOO_LARGE
    return badges


class Forecast(QWidget):
    """Plans the draft. It shows only its progress, a failure, or the offers when the run does not fit."""

    planned = Signal(object)  # a Plan, or None while there is none
    offer_taken = Signal()

    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__()
        self._draft = draft
        self.plan: Plan | None = None
        self.progress, self.banner = ProgressPanel(worker), Banner()
        self.offers: list[Button] = []
        self._offers = column(gap=6)
        column(self.progress, self.banner, row(self._offers, None), gap=8, on=self)

    def refresh(self) -> None:
        self._show(None)
        try:
            config = self._draft.config()
        except StudioError as error:
            self._failed(error)
            return
        self.progress.run(
            lambda monitor: jobs.plan(config, monitor),
            "Working out what the run needs",
            on_done=self._show,
            on_error=self._failed,
        )

    def hideEvent(self, event: QHideEvent) -> None:
        if not event.spontaneous():  # The user has moved on, and a run must not wait behind its own plan.
            self.progress.abandon()

    def _failed(self, error: StudioError) -> None:
        self.banner.show_message(f"There is no estimate. {error}", "warning")

    def _show(self, plan: Plan | None) -> None:
        self.plan = plan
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
            needs, free = format_bytes(plan.chosen.memory_bytes), format_bytes(plan.chosen.free_bytes)
            remedy = (
                "One of these would make it fit:" if plan.offers else "Go back and choose a smaller model."
            )
            self.banner.show_message(f"The run needs about {needs}, and {free} is free. {remedy}", "warning")
        self.planned.emit(plan)

    def _take(self, changes: Mapping[str, Any]) -> None:
        self._draft.update(changes)
        self.offer_taken.emit()

"""Step 4: where to train."""

from functools import partial

from PySide6.QtWidgets import QCheckBox

from studio.devices import Device, best_device, list_devices
from studio.errors import StudioError
from studio.files import format_bytes
from studio.gui.widgets import Choice, Label, column, scrolling
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.forecast import Forecast
from studio.gui.wizard.memory import MemoryBar
from studio.gui.wizard.step import WizardStep, grid
from studio.gui.worker import Lane, Worker
from studio.results.plan import DevicePlan
from studio.runs.history import format_duration

_ICONS = {"cpu": "cpu", "cuda": "lightning", "mps": "apple-logo"}


class DeviceCard(Choice):
    def __init__(self, device: Device) -> None:
        super().__init__(device.label, " ", _ICONS[device.kind])
        self.device = device
        self.bar = MemoryBar()
        self.tick = QCheckBox("Use this GPU, together with others that are ticked")
        self.body.addSpacing(6)
        self.body.addWidget(self.bar)
        self.body.addWidget(self.tick)
        self.show_plan(None)

    def show_plan(self, plan: DevicePlan | None) -> None:
        device = self.device
        free = plan.free_bytes if plan else device.free_bytes
        self.bar.set(device.total_bytes, free, plan.memory if plan else {})
        text = f"{format_bytes(free)} free of {format_bytes(device.total_bytes)}. {device.note}"
        if plan:
            text += f"The run needs about {format_bytes(plan.memory_bytes)}"
            text += f", and would take about {format_duration(plan.seconds)}." if plan.fits else "."
            if plan.fits and plan.offloading:
                text += f" {plan.offloading}"
            fits = "Fits with RAM" if plan.offloading and plan.has_own_memory else "Fits"
            self.badge.set(*((fits, "success") if plan.fits else ("Too large", "error")))
        else:
            self.badge.set("" if device.usable else "Cannot be used", "error")
        self.text.setText(text)


class DeviceStep(WizardStep):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.cards: dict[str, DeviceCard] = {}
        self._grid = grid([], 1)
        self.note = Label(role="muted", wrap=True)
        self.forecast = Forecast(draft, worker)
        self.forecast.planned.connect(self._mark)
        self.forecast.offer_taken.connect(self.forecast.refresh)
        self.forecast.setting_requested.connect(self.setting_requested)
        column(self.banner, scrolling(column(self._grid, self.note, self.forecast, None)), on=self)

    def enter(self) -> None:
        self.forecast.refresh()
        self.worker.submit(
            lambda _: list_devices(), on_done=self._found, on_error=self.show_error, lane=Lane.QUICK
        )

    def leave(self) -> None:
        self.forecast.abandon()

    def check(self) -> None:
        for name in self._chosen() if self.cards else []:
            if name not in self.cards:
                raise StudioError(f"This computer has no {name}.", "Choose one of these.", field="device")
            if not self.cards[name].device.usable:
                raise StudioError(self.cards[name].device.note, field="device")

    def _chosen(self) -> list[str]:
        if self.draft["device"] != "auto":
            return self.draft["device"].split(",")
        if self.forecast.plan:  # It knows what memory a run in progress will give back.
            return [self.forecast.plan.chosen.device]
        return [best_device([card.device for card in self.cards.values()]).id] if self.cards else []

    def _found(self, devices: list[Device]) -> None:
        self.cards = {device.id: DeviceCard(device) for device in devices}
        grid(list(self.cards.values()), 1, self._grid)
        gpus = [device.id for device in devices if device.kind == "cuda" and device.usable]
        for name, card in self.cards.items():
            card.tick.setVisible(name in gpus and len(gpus) > 1)
            card.tick.clicked.connect(self._ticked)
            card.clicked.connect(partial(self._use, [name]))
        self.note.setText("" if devices[1:] else "No GPU was found. Small models train well enough on a CPU.")
        self._mark()

    def _ticked(self) -> None:
        self._use(
            [name for name, card in self.cards.items() if card.tick.isChecked() and not card.tick.isHidden()]
        )

    def _use(self, names: list[str]) -> None:
        if names and all(self.cards[name].device.usable for name in names):
            self.draft.update({"device": ",".join(names)})
            self.banner.clear()
            self.forecast.refresh()
        self._mark()

    def _mark(self) -> None:
        plan = self.forecast.plan
        plans = {one.device: one for one in plan.devices} if plan else {}
        for name, card in self.cards.items():
            together = name in self._chosen() and len(self._chosen()) > 1
            card.show_plan(plan.chosen if plan and together else plans.get(name))
            card.set_chosen(name in self._chosen())
            card.tick.setChecked(card.chosen)

"""Step 4: where to train."""

from functools import partial

from PySide6.QtWidgets import QCheckBox

from studio.devices import Device, best_device, list_devices
from studio.errors import StudioError
from studio.files import format_bytes
from studio.gui.widgets import Choice, Label, column, scrolling
from studio.gui.wizard.draft import Draft
from studio.gui.wizard.memory import MemoryBar
from studio.gui.wizard.step import Step, grid
from studio.gui.worker import Worker

_ICONS = {"cpu": "cpu", "cuda": "lightning", "mps": "apple-logo"}


class DeviceCard(Choice):
    def __init__(self, device: Device) -> None:
        memory = f"{format_bytes(device.free_bytes)} free of {format_bytes(device.total_bytes)}"
        super().__init__(
            device.label, f"{memory}. {device.note}" if device.note else memory, _ICONS[device.kind]
        )
        self.device = device
        self.bar, self.tick = MemoryBar(), QCheckBox("Use this GPU, together with others that are ticked")
        self.bar.set(device, {})
        self.body.addSpacing(6)
        self.body.addWidget(self.bar)
        self.body.addWidget(self.tick)
        if not device.usable:
            self.badge.set("Cannot be used", "error")


class DeviceStep(Step):
    def __init__(self, draft: Draft, worker: Worker) -> None:
        super().__init__(draft, worker)
        self.cards: dict[str, DeviceCard] = {}
        self._grid, self.note = grid([], 1), Label(role="muted", wrap=True)
        column(self.banner, scrolling(column(self._grid, self.note, None)), on=self)

    def enter(self) -> None:
        self._mark()
        self.worker.submit(
            lambda _: list_devices(), on_done=self._found, on_error=self.show_error, light=True
        )

    def check(self) -> None:
        for name in self._chosen() if self.cards else []:
            if name not in self.cards:
                raise StudioError(f"This computer has no {name}.", "Choose one of these.", field="device")
            if not self.cards[name].device.usable:
                raise StudioError(self.cards[name].device.note, field="device")

    def _chosen(self) -> list[str]:
        if self.draft["device"] != "auto":
            return self.draft["device"].split(",")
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
            [name for name, card in self.cards.items() if card.tick.isChecked() and card.tick.isVisible()]
        )

    def _use(self, names: list[str]) -> None:
        if names and all(self.cards[name].device.usable for name in names):
            self.draft.update({"device": ",".join(names)})
            self.banner.clear()
        self._mark()

    def _mark(self) -> None:
        for name, card in self.cards.items():
            card.set_chosen(name in self._chosen())
            card.tick.setChecked(card.chosen)

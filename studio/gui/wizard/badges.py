"""Whether each of several models would fit, judged from its sizes alone."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from studio.config import RunConfig
from studio.config.run import preset_of
from studio.devices import Device, best_device, list_devices
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.wizard.draft import Draft, suggestions
from studio.jobs import planning
from studio.jobs.job import import_engine
from studio.models.lookup import resolve
from studio.planning.choice import Workload, assess
from studio.planning.sizes import ModelSizes

FITS = "Fits", "success"
FITS_QUANTIZED = "Fits in 4 bits", "warning"
TOO_LARGE = "Too large", "error"


def _shape(name: str, monitor: Monitor, teacher: ModelSizes | None = None) -> ModelSizes | None:
    listed = {model.name: model.shape for goal in ("example", "text") for model in suggestions(goal)}
    try:
        if preset := preset_of(name):
            return ModelSizes.of(preset.model_config(teacher.vocabulary if teacher else None))
        values = listed.get(name) or resolve(name, monitor, weights=False).source.config()
    except StudioError:
        return None
    return ModelSizes.of(values) if values else None


def _devices_for_next_run() -> list[Device]:
    """A run in progress will have given its memory back by then."""
    import_engine()
    return [
        replace(device, free_bytes=min(device.total_bytes, device.free_bytes + planning.memory_held(device)))
        for device in list_devices()
        if device.usable
    ]


def size_up(draft: Draft, names: Iterable[str], monitor: Monitor) -> dict[str, tuple[str, str]]:
    """A badge for each model. The longest example is what decides the least memory that a run can have."""
    usable = _devices_for_next_run()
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

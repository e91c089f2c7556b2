"""Estimates a run's memory, time and disk before any weights are downloaded."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from studio.config import RunConfig
from studio.config.run import preset_of
from studio.devices import Device, best_device, list_devices
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.lookup import resolve
from studio.planning import choice, memory
from studio.planning.choice import Workload
from studio.planning.sizes import ModelSizes
from studio.results.plan import Plan


def plan(config: RunConfig, monitor: Monitor | None = None) -> Plan:
    """Tokenizes the data as the run will, and leaves the tokens in the cache for it."""
    from studio.engine import hardware
    from studio.engine.train import setup

    monitor = monitor or Monitor()
    config, data = setup.data_to_plan(config.anchored(Path.cwd()), monitor)
    # The run starts only when the one in progress has ended, and has given its memory back.
    devices = [
        replace(device, free_bytes=min(device.total_bytes, device.free_bytes + hardware.memory_held(device)))
        for device in list_devices()
        if device.usable
    ]
    return plan_for(config, data.train.lengths, monitor, setup.shared_share(config, data), devices)


def memory_held(device: Device) -> int:
    """For the window, which reaches the engine only through jobs."""
    from studio.engine import hardware

    return hardware.memory_held(device)


def plan_for(
    config: RunConfig,
    lengths: np.ndarray,
    monitor: Monitor,
    shared: float = 0.0,
    devices: Sequence[Device] = (),
) -> Plan:
    """The plan for examples of known `lengths`. It needs torch only to read the header of a GGUF file."""
    teacher = None
    download = 0
    if config.teacher:
        teacher, download = _sizes(config.teacher, config, monitor)
    preset = preset_of(config.model)
    if preset:
        sizes = ModelSizes.of(preset.model_config(teacher.vocabulary if teacher else None))
    else:
        sizes, missing = _sizes(config.model, config, monitor)
        download += missing
    limit = min(config.data.max_length, sizes.context) * (2 if config.objective.uses_pairs else 1)
    work = Workload(config, sizes, np.minimum(lengths, limit), teacher, shared)
    usable = list(devices) or [device for device in list_devices() if device.usable]
    device, count = _tightest(config.device, usable)
    chosen = choice.assess(work, device, count)
    trained = memory.trained_parameters(sizes, config)
    # The newest, the best and the one being written, each with two moments; then the final weights.
    checkpoints = min(config.training.keep_checkpoints + 2, work.steps)
    return Plan(
        chosen=chosen,
        devices=tuple(choice.assess(work, one) for one in usable),
        offers=() if chosen.fits else tuple(choice.offers(work, device, count)),
        parameters=sizes.parameters,
        trained_parameters=trained,
        examples=len(lengths),
        steps=work.steps,
        tokens=work.tokens,
        disk_bytes=(12 * checkpoints + 4) * trained,
        download_bytes=download,
    )


def _tightest(name: str, usable: list[Device]) -> tuple[Device, int]:
    if name == "auto":
        return best_device(usable), 1
    named = [device for device in usable if device.id in name.split(",")]
    if len(named) < len(name.split(",")):
        choices = ", ".join(device.id for device in usable)
        raise StudioError(f"The device {name} cannot be used.", f"Choose from: {choices}.", field="device")
    return min(named, key=lambda device: device.free_bytes), len(named)


def _sizes(name: str, config: RunConfig, monitor: Monitor) -> tuple[ModelSizes, int]:
    """The model's sizes, and about how many bytes of it are still to be downloaded."""
    model = resolve(name, monitor, weights=False, trust=config.trust_remote_code)
    source = model.source
    values = source.config()
    if source.gguf_file:
        from studio.engine.model.loader import load_config

        values = load_config(model).to_dict()
    sizes = ModelSizes.of(values)
    number = 4 if values.get("dtype", values.get("torch_dtype", "float32")) == "float32" else 2
    return sizes, 0 if all(file.exists() for file in source.weight_files()) else number * sizes.parameters

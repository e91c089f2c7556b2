"""Estimates a run's memory, time and disk before any weights are downloaded."""

from pathlib import Path

import numpy as np

from studio.config import RunConfig
from studio.config.compress import PRESETS
from studio.config.run import NEW_MODEL
from studio.devices import Device, best_device, list_devices
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source, resolve
from studio.planning import choice, memory
from studio.planning.choice import Workload
from studio.planning.sizes import ModelSizes
from studio.results.plan import Plan


def plan(config: RunConfig, monitor: Monitor | None = None) -> Plan:
    """Tokenizes the data as the run will, and leaves the tokens in the cache for it."""
    from studio.engine.train import setup

    monitor = monitor or Monitor()
    config = config.anchored(Path.cwd())
    with setup.unweighted_source(config, monitor) as source:
        config, _, data = setup.read_data(config, source, monitor)
    return plan_for(config, data.train.lengths, monitor, setup.shared_share(config, data))


def plan_for(config: RunConfig, lengths: np.ndarray, monitor: Monitor, shared: float = 0.0) -> Plan:
    """The plan for examples of known `lengths`. It needs torch only to read the header of a GGUF file."""
    teacher, download = None, 0
    if config.objective.kind == "distill" and config.objective.teacher:
        teacher, download = _shape(config.objective.teacher, config, monitor)
    if preset := config.model.startswith(NEW_MODEL) and PRESETS.get(config.model.removeprefix(NEW_MODEL)):
        shape = ModelSizes.of(preset.model_config(teacher.vocabulary if teacher else None))
    else:
        shape, missing = _shape(config.model, config, monitor)
        download += missing
    limit = min(config.data.max_length, shape.context) * (2 if config.objective.uses_pairs else 1)
    work = Workload(config, shape, np.minimum(lengths, limit), teacher, shared)
    usable = [device for device in list_devices() if device.usable]
    device, count = _tightest(config.device, usable)
    chosen = choice.assess(work, device, count)
    trained = memory.trained_parameters(shape, config)
    # The newest, the best and the one being written, each with two moments; then the final weights.
    checkpoints = min(config.training.keep_checkpoints + 2, work.steps)
    return Plan(
        chosen=chosen,
        devices=tuple(choice.assess(work, one) for one in usable),
        offers=() if chosen.fits else tuple(choice.offers(work, device, count)),
        parameters=shape.parameters,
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


def _shape(name: str, config: RunConfig, monitor: Monitor) -> tuple[ModelSizes, int]:
    """The model's sizes, and about how many bytes of it are still to be downloaded."""
    source: Source = resolve(name, monitor, weights=False)
    values = source.config()
    if source.gguf_file:
        from studio.engine.model.loader import load_config

        values = load_config(source, trust_remote_code=config.trust_remote_code).to_dict()
    shape = ModelSizes.of(values)
    number = 4 if values.get("dtype", values.get("torch_dtype", "float32")) == "float32" else 2
    return shape, 0 if all(file.exists() for file in source.weight_files()) else number * shape.parameters

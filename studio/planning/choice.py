"""Picks the fastest settings that fit a device, and offers changes when none do."""

import functools
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from studio.config import RunConfig
from studio.devices import Device
from studio.planning import memory
from studio.planning.memory import MemorySettings
from studio.planning.schedule import Order, micro_batch_sizes
from studio.planning.sizes import ModelSizes
from studio.results.plan import DevicePlan, Offer

# Past these many tokens, a larger micro-batch takes more memory and is no faster.
_ENOUGH_TOKENS = {"cuda": 8192, "mps": 2048, "cpu": 2048}
# Smaller pieces than this leave a GPU idle for longer than checkpointing takes.
_TOO_FEW_TOKENS = {"cuda": 1024, "mps": 256, "cpu": 128}
# The share of a device's peak rate that training reaches, measured on an H100 and on a Xeon.
_EFFICIENCY = {"cuda": 0.37, "mps": 0.5, "cpu": 0.75}
_UNFUSED_SPEED = {"cuda": 0.5, "mps": 0.8, "cpu": 0.85}
_UNKNOWN_PEAK = 5e12


@dataclass(frozen=True)
class Workload:
    """A run's model and data. `lengths` has the tokens of each training example, both sides of a pair summed."""

    config: RunConfig
    shape: ModelSizes
    lengths: np.ndarray
    teacher: ModelSizes | None = None
    shared: float = (
        0.0  # the share of the tokens that repeat the start of another example, and are computed once
    )

    @property
    def steps(self) -> int:
        return self.config.training.steps_for(len(self.lengths))

    @functools.cached_property
    def step_tokens(self) -> int:
        return int(min(self.config.training.batch_size, len(self.lengths)) * self.lengths.mean())

    @functools.cached_property
    def tokens(self) -> int:
        epochs = self.steps / math.ceil(len(self.lengths) / self.config.training.batch_size)
        return int(epochs * self.lengths.sum())

    @functools.cached_property
    def _steps(self) -> np.ndarray:
        return Order(len(self.lengths), self.config.training).step_tokens(self.lengths)

    @functools.cached_property
    def _longest(self) -> int:
        return int(self.lengths.max())

    def parts(self, setup: MemorySettings, devices: int = 1) -> dict[str, int]:
        steps, limit = self._steps / devices, setup.micro_batch_tokens
        tokens = max(self._longest, micro_batch_sizes(steps, limit).max()) * (1 - self.shared)
        piece = memory.MicroBatch(int(tokens), self.shared, accumulates=bool(steps.max() > limit))
        return memory.estimate(self.shape, self.config, setup, piece, self.teacher)


def auto_precision(device: Device) -> str:
    if device.kind != "cuda":
        return "fp32"
    return "fp16" if device.capability and device.capability < (8, 0) else "bf16"


def _setups(work: Workload, device: Device, devices: int, precision: str) -> Iterator[MemorySettings]:
    """What the settings allow, fastest first."""
    settings, kind = work.config.training, device.kind
    sizes = [settings.micro_batch_tokens]
    if settings.micro_batch_tokens == "auto":
        sizes = [
            _ENOUGH_TOKENS[kind] * eighths // 8 >> halvings for halvings in range(7) for eighths in (8, 6)
        ]
    limits = [int(size) for size in sizes]
    quick = [limit for limit in limits if limit >= _TOO_FEW_TOKENS[kind]]
    if settings.gradient_checkpointing == "auto":
        options = [(limit, False) for limit in quick or limits] + [(limit, True) for limit in limits]
    else:
        options = [(limit, settings.gradient_checkpointing) for limit in limits]
    precisions = [precision]
    if settings.precision == "auto" and precision == "fp32" and work.config.tuning.kind != "full":
        precisions.append("bf16")  # Slow without hardware for it, but half the size.
    unaltered = (
        work.config.tuning.base_bits == 16
        and work.config.quantization.kind == work.config.pruning.kind == "none"
    )
    may_shard = devices > 1 and unaltered and settings.sharding is not False
    shardings = [1] if not may_shard else [devices] if settings.sharding is True else [1, devices]
    for shards in shardings:
        for one in precisions:
            flash = auto_precision(device) == "bf16" and one != "fp32" and sys.platform != "win32"
            yield from (
                MemorySettings(kind, one, limit, checkpointing, shards, flash)
                for limit, checkpointing in options
            )


def choose(work: Workload, device: Device, devices: int = 1, precision: str | None = None) -> MemorySettings:
    """The fastest setup that fits; if none does, the smallest. `precision` overrides the guess for "auto"."""
    asked = work.config.training.precision
    needs = {
        setup: sum(work.parts(setup, devices).values())
        for setup in _setups(
            work, device, devices, asked if asked != "auto" else precision or auto_precision(device)
        )
    }
    return next(
        (setup for setup, need in needs.items() if need <= device.free_bytes),
        min(needs, key=needs.__getitem__),
    )


@functools.cache
def _cpu_peak() -> float:
    a = np.ones((768, 768), np.float32)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        a @ a
        seconds.append(time.perf_counter() - began)
    return 2 * 768**3 / min(seconds)


def _seconds(work: Workload, setup: MemorySettings, device: Device, devices: int) -> float:
    """From the arithmetic alone: 2 operations a weight and token for each forward or backward product."""
    config = work.config
    passes = (3.0 if config.tuning.kind == "full" else 2.0) + (0.8 if setup.gradient_checkpointing else 0)
    operations = passes * work.tokens * work.shape.active_parameters
    if config.objective.kind == "dpo":
        operations += min(work.tokens, int(work.lengths.sum())) * work.shape.active_parameters
    if work.teacher:
        operations += work.tokens * work.teacher.active_parameters
    rate = (_cpu_peak() if device.kind == "cpu" else device.peak_flops or _UNKNOWN_PEAK) * _EFFICIENCY[
        device.kind
    ]
    rate *= 1 if memory.is_fused(work.shape, config) else _UNFUSED_SPEED[device.kind]
    rate /= (
        1
        if setup.precision == auto_precision(device)
        or "fp32" not in (setup.precision, auto_precision(device))
        else 4
    )
    return 2 * operations * (1 - work.shared) / (rate * devices)


def assess(work: Workload, device: Device, devices: int = 1) -> DevicePlan:
    """`devices` says how many devices like this one share the work."""
    setup = choose(work, device, devices)
    parts = work.parts(setup, devices)
    return DevicePlan(
        device=device.id,
        label=device.label,
        total_bytes=device.total_bytes,
        free_bytes=device.free_bytes,
        memory=parts,
        memory_bytes=sum(parts.values()),
        fits=sum(parts.values()) <= device.free_bytes,
        seconds=_seconds(work, setup, device, devices),
        precision=setup.precision,
        micro_batch_tokens=setup.micro_batch_tokens,
        gradient_checkpointing=setup.gradient_checkpointing,
        sharding=setup.shards > 1,
    )


def offers(work: Workload, device: Device, devices: int = 1) -> list[Offer]:
    """Changes that would each make the run fit, the gentlest first."""
    config = work.config
    sides = 2 if config.objective.uses_pairs else 1

    def fits(changes: dict[str, Any]) -> bool:
        changed = config.changed(changes)
        lengths = np.minimum(work.lengths, sides * changed.data.max_length)
        return assess(replace(work, config=changed, lengths=lengths), device, devices).fits

    def shortened(label: str, changes: dict[str, Any]) -> list[Offer]:
        limits = [2**power for power in range(15, 6, -1) if sides * 2**power < work.lengths.max()]
        limit = next((one for one in limits if fits(changes | {"data.max_length": one})), None)
        return [Offer(label.format(limit), changes | {"data.max_length": limit})] if limit else []

    auto = {
        f"training.{name}": "auto" for name in ("micro_batch_tokens", "gradient_checkpointing", "precision")
    }
    adapter = {"tuning.kind": "lora"} if config.tuning.kind == "full" else {}
    four_bits = adapter | {"tuning.base_bits": 4}
    singles = [
        Offer("Let Whetstone choose the memory settings", auto),
        Offer("Use LoRA instead of full tuning", adapter),
        Offer("Load the teacher in 4 bits", {"objective.teacher_bits": 4} if work.teacher else {}),
        Offer("Use LoRA on a 4-bit base model" if adapter else "Load the base model in 4 bits", four_bits),
    ]
    found = [offer for offer in singles if offer.changes and fits(dict(offer.changes))]
    found += shortened("Cut examples at {:,} tokens", {})
    return found or shortened("Use 4 bits, and cut examples at {:,} tokens", four_bits | auto)

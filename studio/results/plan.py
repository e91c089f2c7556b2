"""What a run will need."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DevicePlan:
    """The run on one device, with the settings that "auto" would pick there."""

    device: str
    label: str
    total_bytes: int
    free_bytes: int
    memory: Mapping[str, int]  # bytes by part
    memory_bytes: int
    fits: bool
    seconds: float
    precision: str
    micro_batch_tokens: int
    gradient_checkpointing: bool
    sharding: bool


@dataclass(frozen=True)
class Offer:
    """A change that makes the run fit. `changes` is for `RunConfig.changed`."""

    label: str
    changes: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    chosen: DevicePlan  # on the run's own device; with several GPUs, on each of them
    devices: tuple[DevicePlan, ...]  # on every usable device alone
    offers: tuple[Offer, ...]  # empty when it fits; also when only a smaller model would
    parameters: int
    trained_parameters: int
    examples: int
    steps: int
    tokens: int
    disk_bytes: int
    download_bytes: int

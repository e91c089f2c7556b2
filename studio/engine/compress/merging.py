"""Merging one tensor of several models. All arithmetic is in fp32."""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from studio.config.compress import MergeConfig
from studio.engine.compress import masks

_PARALLEL = 0.9995  # above this cosine, SLERP's sines are mostly rounding error


def linear(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The weighted average. Where all the tensors agree, it is exactly their value."""
    first = tensors[0]
    total = sum(weights)
    change = torch.zeros_like(first)
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        change.add_(tensor - first, alpha=weight / total)
    return change.add_(first)


def slerp(first: Tensor, second: Tensor, t: float) -> Tensor:
    lengths = math.sqrt(first.square().sum().item() * second.square().sum().item())
    cosine = (first * second).sum().item() / lengths if lengths else 1.0
    if abs(cosine) > _PARALLEL:
        return first.lerp(second, t)
    angle = math.acos(cosine)
    return first * (math.sin((1 - t) * angle) / math.sin(angle)) + second * (
        math.sin(t * angle) / math.sin(angle)
    )


def ties(changes: Sequence[Tensor], weights: Sequence[float], density: float) -> Tensor:
    """Yadav et al. 2023: trim, elect each weight's sign by summed magnitude, average those that agree."""
    size = changes[0].numel()
    share = 1 - max(1, round(density * size)) / size
    trimmed = [change.masked_fill(masks.magnitude(change, share), 0) for change in changes]
    sign = torch.where(linear(trimmed, weights) >= 0, 1.0, -1.0)
    total = torch.zeros_like(sign)
    votes = torch.zeros_like(sign)
    for change, weight in zip(trimmed, weights, strict=True):
        agrees = change * sign > 0
        total.add_(change * agrees, alpha=weight)
        votes.add_(agrees, alpha=weight)
    return total / votes.masked_fill_(votes == 0, 1)


def dare(changes: Sequence[Tensor], weights: Sequence[float], drop: float, seed: int) -> Tensor:
    """Yu et al. 2024: drop changes at random, and scale up the rest so that their expected value stays."""
    generator = torch.Generator().manual_seed(seed)
    kept = [
        change * (torch.rand(change.shape, generator=generator) >= drop) / (1 - drop) for change in changes
    ]
    return linear(kept, weights)


def needs_base(config: MergeConfig) -> bool:
    return config.method in ("ties", "dare") or config.scale != 1


def merge(name: str, tensors: Sequence[Tensor], base: Tensor | None, config: MergeConfig) -> Tensor:
    weights = config.weights or [1.0] * len(tensors)
    if config.method == "slerp":
        return slerp(tensors[0], tensors[1], config.t)
    if base is None:
        return linear(tensors, weights)
    changes = [tensor - base for tensor in tensors]
    if not any(change.any() for change in changes):
        return base
    if config.method == "ties":
        change = ties(changes, weights, config.density)
    elif config.method == "dare":
        # Seeded by name, so that the order of the tensors in the files does not matter.
        change = dare(changes, weights, config.drop, zlib.crc32(name.encode(), config.seed))
    else:
        change = linear(changes, weights)
    return base.add(change, alpha=config.scale)

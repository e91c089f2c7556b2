"""Chooses the scales of ggml's block types, by weighted least squares over a range of candidates.

A weight is stored as a whole number `level`, and read as `level * scale + offset`. Each group of 16 or 32
weights has its own scale. The K types store those scales as small whole multiples of one per 256 weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

SUPER_BLOCK = 256


@dataclass(frozen=True)
class Grid:
    """`scale` and `offset` have a row for each group; `stored` holds them as the file does, by block."""

    scale: Tensor
    offset: Tensor
    stored: tuple[Tensor, ...]

    @classmethod
    def joined(cls, parts: list["Grid"]) -> "Grid":
        stored = tuple(torch.cat(values) for values in zip(*(part.stored for part in parts), strict=True))
        return cls(torch.cat([p.scale for p in parts]), torch.cat([p.offset for p in parts]), stored)


@dataclass(frozen=True)
class Levels:
    """`fit(groups, importance, levels)` finds a type's grid."""

    group: int
    low: int
    high: int
    fit: Callable[[Tensor, Tensor, "Levels"], Grid]

    def nearest(self, x: Tensor, scale: Tensor) -> Tensor:
        return (x * inverse(scale)).round_().clamp_(self.low, self.high)


def inverse(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(0, 0, 0)


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _half(x: Tensor) -> Tensor:
    return x.clamp(-65504, 65504).half().float()


def _peak(x: Tensor) -> Tensor:
    """The value of largest magnitude, with its sign."""
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


class _Best:
    """Keeps, for each row, the candidate with the least error."""

    def __init__(self) -> None:
        self.error: Tensor | None = None
        self.values: tuple[Tensor, ...] = ()

    def offer(self, error: Tensor, *values: Tensor) -> None:
        if self.error is None:
            self.error, self.values = error, values
            return
        better = error < self.error
        self.error = torch.where(better, error, self.error)
        self.values = tuple(torch.where(better, *pair) for pair in zip(values, self.values, strict=True))


def _search_scale(x: Tensor, w: Tensor, levels: Levels) -> Tensor:
    """The peak goes to about the lowest level, since that side has one level more."""
    peak, wx, best = _peak(x), w * x, _Best()
    for step in range(-8, 8):
        q = levels.nearest(x, peak / (levels.low + step * max(1 / 7, -levels.low / 100)))
        xq = _sum(wx * q)
        scale = xq * inverse(_sum(q.square_().mul_(w)))
        best.offer(-scale * xq, scale)
    return best.values[0]


def _search_range(x: Tensor, w: Tensor, levels: Levels, ceiling: float) -> tuple[Tensor, Tensor]:
    """A scale, and an offset of at most `ceiling`: the line through the weights against their levels."""
    w = w * inverse(_sum(w))
    wx, best = w * x, _Best()
    mean, low = _sum(wx), x.amin(-1, keepdim=True).clamp(max=ceiling)
    span = x.amax(-1, keepdim=True) - low

    def attempt(scale: Tensor, offset: Tensor) -> None:
        q = levels.nearest(x - offset, scale)
        wq = w * q
        q_mean, qq, xq = _sum(wq), _sum(wq.mul_(q)), _sum(q.mul_(wx))
        slope = (xq - mean * q_mean) / (qq - q_mean**2).clamp(min=1e-3)
        offset = (mean - slope * q_mean).clamp(max=ceiling)
        scale = ((xq - offset * q_mean) * inverse(qq)).clamp(min=0)
        error = scale * (scale * qq + 2 * offset * q_mean - 2 * xq) + offset * (offset - 2 * mean)
        best.offer(error, scale, offset)

    for step in range(-4, 6):
        scale = span / (levels.high + step / 4)
        attempt(scale, low)
        attempt(scale, low + span - scale * levels.high)  # The other end is the exact one.
    attempt(*best.values)
    return best.values[0], best.values[1]


def _error(x: Tensor, w: Tensor, levels: Levels, scale: Tensor) -> Tensor:
    return _sum(levels.nearest(x, scale).mul_(scale).sub_(x).square_().mul_(w))


def _symmetric(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale = _half(_search_scale(x, w, levels))
    return Grid(scale, torch.zeros_like(scale), (scale,))


def _shifted(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale, offset = map(_half, _search_range(x, w, levels, torch.inf))
    return Grid(scale, offset, (scale, offset))


def _symmetric_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    x, w = (t.view(-1, SUPER_BLOCK // levels.group, levels.group) for t in (x, w))
    scale, best = _search_scale(x, w, levels), _Best()
    unit = _half(_peak(scale[..., 0]) / -128)[..., None]
    centre = (scale * inverse(unit)).round()
    for step in (0, -1, 1):
        multiple = (centre + step).clamp(-128, 127)
        best.offer(_error(x, w, levels, unit * multiple), multiple)
    (multiple,) = best.values
    scale = (unit * multiple).view(-1, 1)
    return Grid(scale, torch.zeros_like(scale), (unit[..., 0], multiple[..., 0]))


def _shifted_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    x, w = (t.view(-1, SUPER_BLOCK // levels.group, levels.group) for t in (x, w))
    scale, offset = _search_range(x, w, levels, 0)
    scale_unit, drop_unit = (_half(t.amax(1, keepdim=True) / 63) for t in (scale, -offset))
    best = _Best()
    # Six bits move the scale and the offset, so the neighbours are tried against the weights themselves.
    for scale_step in (0, -1, 1):
        multiple = (scale * inverse(scale_unit) + scale_step).round().clamp(0, 63)
        for drop_step in (0, -1, 1):
            drop = (-offset * inverse(drop_unit) + drop_step).round().clamp(0, 63)
            best.offer(_error(x + drop_unit * drop, w, levels, scale_unit * multiple), multiple, drop)
    multiple, drop = best.values
    stored = tuple(t[..., 0] for t in (scale_unit, drop_unit, multiple, drop))
    return Grid((scale_unit * multiple).view(-1, 1), (-drop_unit * drop).view(-1, 1), stored)


LEVELS = {
    Type.Q4_0: Levels(32, -8, 7, _symmetric),
    Type.Q5_0: Levels(32, -16, 15, _symmetric),
    Type.Q5_1: Levels(32, 0, 31, _shifted),
    Type.Q8_0: Levels(32, -127, 127, _symmetric),
    Type.Q4_K: Levels(32, 0, 15, _shifted_k),
    Type.Q5_K: Levels(32, 0, 31, _shifted_k),
    Type.Q6_K: Levels(16, -32, 31, _symmetric_k),
}

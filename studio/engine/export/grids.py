"""Chooses the scales of ggml's block types, by weighted least squares over a range of candidates.

A weight is stored as a whole number `level`, and read as `level * scale + offset`. Each group of 16 or 32
weights has its own scale. The K types store those scales as small whole multiples of one per 256 weights.
Here a group lies along the first dimension, so that every operation runs over long contiguous rows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

SUPER_BLOCK = 256


@dataclass(frozen=True)
class Grid:
    """`scale` and `offset` have a value for each group; `stored` holds them as the file does, a row a block."""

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


def _half(x: Tensor) -> Tensor:
    return x.clamp(-65504, 65504).half().float()


def _peak(x: Tensor, dim: int = 0) -> Tensor:
    """The value of largest magnitude, with its sign."""
    low, high = x.amin(dim), x.amax(dim)
    return torch.where(high > -low, high, low)


class _Best:
    """Keeps, for each group, the candidate with the least error."""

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
        xq = (wx * q).sum(0)
        scale = xq * inverse(q.square_().mul_(w).sum(0))
        best.offer(-scale * xq, scale)
    return best.values[0]


def _search_range(x: Tensor, w: Tensor, levels: Levels, ceiling: float) -> tuple[Tensor, Tensor]:
    """A scale, and an offset of at most `ceiling`: the line through the weights against their levels."""
    w = w * inverse(w.sum(0))
    wx, best = w * x, _Best()
    mean, low = wx.sum(0), x.amin(0).clamp(max=ceiling)
    span = x.amax(0) - low

    def attempt(scale: Tensor, offset: Tensor) -> None:
        q = levels.nearest(x - offset, scale)
        wq = w * q
        q_mean, qq, xq = wq.sum(0), wq.mul_(q).sum(0), q.mul_(wx).sum(0)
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
    return levels.nearest(x, scale).mul_(scale).sub_(x).square_().mul_(w).sum(0)


def _symmetric(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale = _half(_search_scale(x, w, levels))
    return Grid(scale, torch.zeros_like(scale), (scale[:, None],))


def _shifted(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale, offset = map(_half, _search_range(x, w, levels, torch.inf))
    return Grid(scale, offset, (scale[:, None], offset[:, None]))


def _symmetric_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    x, w = (t.view(levels.group, -1, SUPER_BLOCK // levels.group) for t in (x, w))
    scale, best = _search_scale(x, w, levels), _Best()
    unit = _half(_peak(scale, 1) / -128)[:, None]
    centre = (scale * inverse(unit)).round()
    for step in (0, -1, 1):
        multiple = (centre + step).clamp(-128, 127)
        best.offer(_error(x, w, levels, unit * multiple), multiple)
    (multiple,) = best.values
    scale = (unit * multiple).flatten()
    return Grid(scale, torch.zeros_like(scale), (unit, multiple))


def _shifted_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    x, w = (t.view(levels.group, -1, SUPER_BLOCK // levels.group) for t in (x, w))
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
    stored = (scale_unit, drop_unit, multiple, drop)
    return Grid((scale_unit * multiple).flatten(), (-drop_unit * drop).flatten(), stored)


LEVELS = {
    Type.Q4_0: Levels(32, -8, 7, _symmetric),
    Type.Q5_0: Levels(32, -16, 15, _symmetric),
    Type.Q5_1: Levels(32, 0, 31, _shifted),
    Type.Q8_0: Levels(32, -127, 127, _symmetric),
    Type.Q4_K: Levels(32, 0, 15, _shifted_k),
    Type.Q5_K: Levels(32, 0, 31, _shifted_k),
    Type.Q6_K: Levels(16, -32, 31, _symmetric_k),
}

"""Chooses the scales of ggml's block types, by weighted least squares over a range of candidates.

A weight is stored as a whole number `level`, and read as `level * scale + offset`. Each group of 16 or 32
weights has its own scale. The K types store those scales as small whole multiples of one per 256 weights.
Here a group lies along the first dimension, so that every operation runs over long contiguous rows: the weights
`x`, their importance `w` and their levels `q` are [group size, groups], and a scale or an offset is [groups].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

SUPER_BLOCK = 256
_LARGEST_HALF = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Grid:
    """`scale` and `offset` have a value for each group; `stored` holds them as the file does, a row a block."""

    scale: Tensor
    offset: Tensor
    stored: tuple[Tensor, ...]

    @classmethod
    def concatenated(cls, parts: list["Grid"]) -> "Grid":
        stored = tuple(torch.cat(values) for values in zip(*(part.stored for part in parts), strict=True))
        return cls(torch.cat([p.scale for p in parts]), torch.cat([p.offset for p in parts]), stored)


@dataclass(frozen=True)
class Levels:
    """`fit(groups, importance, levels)` finds a type's grid."""

    group: int
    low: int
    high: int
    fit: Callable[[Tensor, Tensor, "Levels"], Grid]
    stretches: range = range(-9, 10)  # The range of a group is tried at this many tenths of a level more.

    def nearest(self, x: Tensor, scale: Tensor) -> Tensor:
        return (x * inverse(scale)).round_().clamp_(self.low, self.high)


def inverse(x: Tensor) -> Tensor:
    return x.reciprocal().nan_to_num_(0, 0, 0)


def _half(x: Tensor) -> Tensor:
    return x.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()


def _peak(x: Tensor, dim: int = 0) -> Tensor:
    """The value of largest magnitude, with its sign."""
    return x.gather(dim, x.abs().max(dim, keepdim=True).indices).squeeze(dim)


def _search_scale(x: Tensor, w: Tensor, levels: Levels) -> Tensor:
    """For given levels the best scale is Σwxq / Σwq², which takes (Σwxq)² / Σwq² off the squared error.

    The peak goes to about the lowest level, since that side has one level more.
    """
    peak = _peak(x)
    wx = w * x
    scale = peak / levels.low
    best_gain = torch.zeros_like(peak)
    for tenths in levels.stretches:
        q = levels.nearest(x, peak / (levels.low - tenths / 10))
        xq = (wx * q).sum(0)
        fitted = xq * inverse(q.square_().mul_(w).sum(0))
        gain = fitted * xq
        scale = torch.where(gain > best_gain, fitted, scale)
        best_gain = best_gain.maximum(gain)
    return scale


def _search_range(x: Tensor, w: Tensor, levels: Levels, ceiling: float) -> tuple[Tensor, Tensor]:
    """A scale, and an offset of at most `ceiling`: the regression line of the weights on their levels."""
    w = w * inverse(w.sum(0))
    wx = w * x
    x_mean = wx.sum(0)
    x_variance = (w * (x - x_mean).square()).sum(0)
    top = x.amax(0)
    offset = x.amin(0).clamp(max=ceiling)
    scale = (top - offset) / levels.high
    least_error = (w * (levels.nearest(x - offset, scale) * scale + offset - x).square()).sum(0)
    for tenths in levels.stretches:
        q = levels.nearest(x - offset, (top - offset) / (levels.high + tenths / 10))
        wq = w * q
        q_mean = wq.sum(0)
        qq = wq.mul_(q).sum(0)
        xq = q.mul_(wx).sum(0)
        q_variance = (qq - q_mean**2).clamp(min=1e-3)
        covariance = xq - x_mean * q_mean
        intercept = (x_mean - covariance / q_variance * q_mean).clamp(max=ceiling)
        slope = ((xq - intercept * q_mean) * inverse(qq)).clamp(min=0)
        bias = intercept + slope * q_mean - x_mean
        error = x_variance + slope * (slope * q_variance - 2 * covariance) + bias**2
        better = error < least_error
        scale = slope.where(better, scale)
        offset = intercept.where(better, offset)
        least_error = error.where(better, least_error)
    return scale, offset


def _symmetric(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale = _half(_search_scale(x, w, levels))
    return Grid(scale, torch.zeros_like(scale), (scale[:, None],))


def _shifted(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale, offset = map(_half, _search_range(x, w, levels, torch.inf))
    return Grid(scale, offset, (scale[:, None], offset[:, None]))


def _multiples(values: Tensor, group: int, extreme: int) -> tuple[Tensor, Tensor]:
    """A unit for each 256 weights, and each value as a multiple of it. The peak becomes `extreme`."""
    values = values.view(-1, SUPER_BLOCK // group)
    unit = _peak(values, 1)[:, None] / extreme
    return _half(unit), (values * inverse(unit)).round().clamp(max=127)


def _symmetric_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    unit, multiple = _multiples(_search_scale(x, w, levels), levels.group, -128)
    scale = (unit * multiple).flatten()
    return Grid(scale, torch.zeros_like(scale), (unit, multiple))


def _shifted_k(x: Tensor, w: Tensor, levels: Levels) -> Grid:
    scale, offset = _search_range(x, w, levels, 0)
    scale_unit, scales = _multiples(scale, levels.group, 63)
    min_unit, mins = _multiples(-offset, levels.group, 63)
    stored = (scale_unit, min_unit, scales, mins)
    return Grid((scale_unit * scales).flatten(), (-min_unit * mins).flatten(), stored)


# The candidates are llama.cpp's. A wider search lowers the squared error by a few percent, but moves a
# model's divergence by as much in either direction; this way an unfitted file is as good as llama-quantize's.
LEVELS = {
    Type.Q4_0: Levels(32, -8, 7, _symmetric),
    Type.Q5_0: Levels(32, -16, 15, _symmetric),
    Type.Q5_1: Levels(32, 0, 31, _shifted),
    Type.Q8_0: Levels(32, -127, 127, _symmetric),
    Type.Q4_K: Levels(32, 0, 15, _shifted_k, range(-10, 11)),
    Type.Q5_K: Levels(32, 0, 31, _shifted_k, range(-5, 11)),
    Type.Q6_K: Levels(16, -32, 31, _symmetric_k),
}

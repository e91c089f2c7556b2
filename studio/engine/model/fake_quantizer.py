"""Fake quantization: round to an integer grid and back, with a straight-through gradient."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

MIN_SCALE = 1e-10


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """`rounding(x)` with the gradient of `x`. The usual `x + (q - x).detach()` is not exactly `q`."""
    return _StraightThrough.apply(x, rounding)


class FakeQuantizer(nn.Module):
    """Maps x to `(clamp(round(x / scale) + zero_point, qmin, qmax) - zero_point) * scale`.

    A channel is an index of the first dimension. A group is `group_size` neighbours along the last one; a
    row's last group may be shorter. An uncalibrated quantizer calibrates on its first forward pass, unless
    `auto_calibrate` is off. With `clamp_gradient`, values outside the grid's range get no gradient.
    """

    scale: Tensor
    zero_point: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        bits: int = 8,
        symmetric: bool = True,
        *,
        granularity: Literal["tensor", "channel", "group"] = "tensor",
        group_size: int = 32,
        calibration: Literal["minmax", "percentile", "moving_average"] = "minmax",
        percentile: float = 99.9,
        momentum: float = 0.9,
        clamp_gradient: bool = False,
        auto_calibrate: bool = True,
    ) -> None:
        super().__init__()
        for name, value, valid, wanted in (
            ("bits", bits, bits in range(2, 9), "2 to 8"),
            (
                "granularity",
                granularity,
                granularity in ("tensor", "channel", "group"),
                "tensor, channel or group",
            ),
            ("group_size", group_size, group_size >= 1, "1 or more"),
            (
                "calibration",
                calibration,
                calibration in ("minmax", "percentile", "moving_average"),
                "minmax, percentile or moving_average",
            ),
            ("percentile", percentile, 50 < percentile <= 100, "over 50, and at most 100"),
            ("momentum", momentum, 0 <= momentum < 1, "at least 0, and under 1"),
        ):
            if not valid:
                raise ValueError(f"{name} cannot be {value!r}. It should be {wanted}.")
        self.bits = bits
        self.symmetric = symmetric
        self.granularity = granularity
        self.group_size = group_size
        self.calibration = calibration
        self.percentile = percentile
        self.momentum = momentum
        self.clamp_gradient = clamp_gradient
        self.auto_calibrate = auto_calibrate
        self.qmax = 2 ** (bits - 1) - 1 if symmetric else 2**bits - 1
        self.qmin = -self.qmax if symmetric else 0
        for name in ("scale", "zero_point", "low", "high"):
            self.register_buffer(name, torch.empty(0))
        self.reset()

    @property
    def calibrated(self) -> bool:
        return self.low.numel() > 0

    def reset(self) -> None:
        """Forgets the calibration."""
        self.scale = torch.ones(())
        self.zero_point = torch.zeros(())
        self.low = torch.empty(0)
        self.high = torch.empty(0)

    @torch.no_grad()
    def calibrate(self, x: Tensor) -> None:
        """Fits the grid to `x`, or for a moving average moves it towards `x`. Empty data changes nothing."""
        if x.numel() == 0:
            return
        rows = self._rows(x)
        if self.calibration == "percentile":
            low, high = self._percentiles(self._rows(x, padding=math.nan))
        else:
            low = rows.amin(-1)
            high = rows.amax(-1)
        if self.granularity == "tensor":
            low = low[0]
            high = high[0]
        if self.calibration == "moving_average" and self.calibrated:
            low = low.lerp(self.low, self.momentum)
            high = high.lerp(self.high, self.momentum)
        self.low = low
        self.high = high
        low = low.clamp(max=0)
        high = high.clamp(min=0)
        if self.symmetric:
            self.scale = (torch.maximum(-low, high) / self.qmax).clamp(min=MIN_SCALE)
            self.zero_point = torch.zeros_like(self.scale)
        else:
            self.scale = ((high - low) / (self.qmax - self.qmin)).clamp(min=MIN_SCALE)
            self.zero_point = (self.qmin - low / self.scale).round().clamp(self.qmin, self.qmax)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        if self.auto_calibrate and not self.calibrated:
            self.calibrate(x)
        rows = self._rows(x)
        if self.scale.ndim and len(self.scale) != len(rows):
            raise ValueError(f"Calibrated for {len(self.scale)} {self.granularity}s, and given {len(rows)}.")
        scale, zero = (value.to(rows.device).reshape(-1, 1) for value in (self.scale, self.zero_point))

        def to_grid(values: Tensor) -> Tensor:
            return ((values / scale).round_().add_(zero).clamp_(self.qmin, self.qmax) - zero) * scale

        result = straight_through(rows, to_grid)
        if self.clamp_gradient:
            inside = (rows >= (self.qmin - zero) * scale) & (rows <= (self.qmax - zero) * scale)
            result = torch.where(inside, result, result.detach())
        if self.granularity == "group" and x.ndim:
            result = result.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]
        return result.reshape(x.shape).to(x.dtype if x.is_floating_point() else result.dtype)

    def _rows(self, x: Tensor, padding: float = 0.0) -> Tensor:
        """One row for each scale, in at least fp32: the smallest scale is zero in fp16."""
        x = torch.atleast_1d(x).to(torch.promote_types(x.dtype, torch.float32))
        if self.granularity == "group":
            padded = nn.functional.pad(x, (0, -x.shape[-1] % self.group_size), value=padding)
            return padded.reshape(-1, self.group_size)
        return x.reshape(len(x) if self.granularity == "channel" else 1, -1)

    def _percentiles(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """By sorting, since `torch.quantile` refuses large tensors. NaN pads a row, and sorts last."""
        ordered = (rows.abs() if self.symmetric else rows).sort(-1).values
        last = (~rows.isnan()).sum(-1, keepdim=True).cpu().double() - 1

        def at(share: float) -> Tensor:
            place = last * share
            below, above = (
                ordered.gather(-1, i.long().to(rows.device)) for i in (place.floor(), place.ceil())
            )
            return below.lerp(above, place.frac().to(rows.dtype).to(rows.device))[:, 0]

        high = at(self.percentile / 100)
        return -high if self.symmetric else at(1 - self.percentile / 100), high

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Calibration decides the buffers' shapes, so they are taken from the saved ones."""
        for name, _ in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *args)

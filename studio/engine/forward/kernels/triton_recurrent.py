"""The steps of `recurrent`, which has their equations, in Triton. Where their weights are trained, torch's are used."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels import triton_scan
from studio.engine.forward.kernels.launch import by_token
from studio.engine.forward.kernels.recurrent import RecurrentOps
from studio.engine.forward.sequences import Sequences

# The tile of a convolution that one program takes.
_ROWS = 16
_SPAN = 256


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    positions: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    tokens: int,
    stride: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    silu: tl.constexpr,
    transposed: tl.constexpr,
    rows: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Gives y; with `grad`, the gradient from before the SiLU; `transposed`, takes that back to dx."""
    token = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(1) * span + tl.arange(0, span)[None, :]
    y = tl.zeros((rows, span), tl.float32)
    for lag in tl.static_range(taps):
        later = token + lag if transposed else token
        source = token + lag if transposed else token - lag
        linked = tl.load(positions + later, later < tokens, other=-1) >= lag
        tap = tl.load(weight + column * taps + (taps - 1 - lag), column < width).to(tl.float32)
        y += tap * tl.load(x + source * stride + column, linked & (column < width), other=0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + column, column < width).to(tl.float32)
    inside = (token < tokens) & (column < width)
    if grad is not None:
        sigmoid = tl.sigmoid(y)
        y = tl.load(grad + token * width + column, inside) * sigmoid * (1 + y * (1 - sigmoid))
    elif silu:
        y *= tl.sigmoid(y)
    tl.store(out + token * width + column, y, inside)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    *,
    silu: bool = False,
    grad: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    grid = (math.ceil(tokens / _ROWS), math.ceil(width / _SPAN))
    options = (x.stride(0), width, weight.shape[1], silu, transposed, _ROWS, _SPAN)
    _convolve[grid](x, weight, bias, positions, grad, out, tokens, *options)
    return out


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, silu: bool
    ) -> Tensor:
        ctx.save_for_backward(x if silu else None, weight, bias, positions)
        return _convolution(x, weight, bias, positions, silu=silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, positions = ctx.saved_tensors
        grad = grad.contiguous()
        if x is not None:
            grad = _convolution(x, weight, bias, positions, grad=grad)
        return _convolution(grad, weight, None, positions, transposed=True), None, None, None, None


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    eps: float,
    grad: tl.tensor,
    out: tl.tensor,
    gate_grad: tl.tensor,
    gate_stride: tl.constexpr,
    gate_head_stride: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`out` gets y, or with `grad`, dx."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, head_block)[:, None]
    column = tl.arange(0, block)[None, :]
    inside = (head < heads) & (column < width)
    at = (token * heads + head) * width + column
    values = tl.load(x + at, inside, other=0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + head * gate_head_stride + column, inside, other=0).to(tl.float32)
    scale = tl.load(weight + column, column < width, other=0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    unit = values * inverse_rms
    sigmoid = tl.sigmoid(z)
    if grad is None:
        tl.store(out + at, unit * scale * z * sigmoid, inside)
    else:
        scaled_grad = tl.load(grad + at, inside, other=0).to(tl.float32) * scale
        tl.store(gate_grad + at, scaled_grad * unit * sigmoid * (1 + z * (1 - sigmoid)), inside)
        unit_grad = scaled_grad * z * sigmoid
        along_unit = tl.sum(unit_grad * unit, 1, keep_dims=True) / width
        tl.store(out + at, (unit_grad - unit * along_unit) * inverse_rms, inside)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        out = torch.empty_like(x)
        _gated_norm[(len(x),)](
            x, gate, weight, eps, None, out, None, *gate.stride()[:2], **by_token(x.shape[1:])
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        gate_grad = torch.empty_like(x)
        _gated_norm[(len(x),)](
            x,
            gate,
            weight,
            ctx.eps,
            grad.contiguous(),
            x_grad,
            gate_grad,
            *gate.stride()[:2],
            **by_token(x.shape[1:]),
        )
        return x_grad, gate_grad, None, None


class TritonRecurrentOps(RecurrentOps):
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Sequences, *, silu: bool
    ) -> Tensor:
        if weight.requires_grad or (bias is not None and bias.requires_grad):
            return super().convolve(x, weight, bias, sequences, silu=silu)
        return _Convolve.apply(x, weight.contiguous(), bias, sequences.positions, silu)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        if weight.requires_grad:
            return super().gated_norm(x, gate, weight, eps)
        return _GatedNorm.apply(x.contiguous(), gate, weight, eps)

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, sequences: Sequences
    ) -> Tensor:
        if not triton_scan.takes(k, v):
            return super().scan(q, k, v, g, beta, sequences)
        return triton_scan.scan(q, k, v, g, beta, sequences)

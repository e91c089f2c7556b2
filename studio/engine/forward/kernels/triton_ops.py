"""The same steps as `ops`, which has their equations, each in one pass over memory.

No kernel takes the number of tokens as an argument, so each compiles once for a model.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels.ops import Ops

# Columns that one program takes at once.
_SWIGLU_SPAN = 2048
_LOGIT_SPAN = 8192
_COLUMNS_PER_WARP = 512
_MOST_WARPS = 16


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, width: tl.constexpr, block: tl.constexpr
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    unit = row * tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + at, unit * tl.load(weight + columns, inside), inside)


@triton.jit
def _rms_norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    eps: float,
    add: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    unit_grad = tl.load(grad + at, inside, other=0).to(tl.float32) * tl.load(
        weight + columns, inside, other=0
    )
    inverse_rms = tl.rsqrt(tl.sum(row * row) / width + eps)
    unit = row * inverse_rms
    result = (unit_grad - unit * (tl.sum(unit_grad * unit) / width)) * inverse_rms
    if add:
        result += tl.load(residual_grad + at, inside)
    tl.store(grad + at, result, inside)


@triton.jit
def _rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sign: float,
    stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, head_block)[:, None]
    column = tl.arange(0, block)[None, :]
    inside = (head < heads) & (column < half)
    at = x + token * stride + head * 2 * half + column
    c = tl.load(cos + token * half + column, column < half).to(tl.float32)
    s = tl.load(sin + token * half + column, column < half).to(tl.float32) * sign
    first = tl.load(at, inside).to(tl.float32)
    second = tl.load(at + half, inside).to(tl.float32)
    tl.store(at, first * c - second * s, inside)
    tl.store(at + half, second * c + first * s, inside)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, span: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * span + tl.arange(0, span)
    inside = columns < width
    gate = gate_up + 2 * row + columns
    g = tl.load(gate, inside).to(tl.float32)
    tl.store(out + row + columns, g * tl.sigmoid(g) * tl.load(gate + width, inside), inside)


@triton.jit
def _swiglu_backward(grad: tl.tensor, gate_up: tl.tensor, width: tl.constexpr, span: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * span + tl.arange(0, span)
    inside = columns < width
    gate = gate_up + 2 * row + columns
    dy = tl.load(grad + row + columns, inside).to(tl.float32)
    g = tl.load(gate, inside).to(tl.float32)
    u = tl.load(gate + width, inside).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    tl.store(gate, dy * u * sigmoid * (1 + g * (1 - sigmoid)), inside)
    tl.store(gate + width, dy * g * sigmoid, inside)
    tl.store(grad + row + columns, g * sigmoid * u, inside)


@triton.jit
def _logprob(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor, width: tl.constexpr, span: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * width
    target = tl.load(targets + token)
    picked = tl.load(row + target).to(tl.float32)
    # Online softmax: `total` is the sum of exp(z - top) over the logits so far, and `top` is their maximum.
    top = picked
    total = 0.0
    for start in range(0, width, span):
        columns = start + tl.arange(0, span)
        z = tl.load(row + columns, columns < width, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher))
        top = higher
    normaliser = top + tl.log(total)
    tl.store(out + token, picked - normaliser)
    tl.debug_barrier()  # Every thread has read `picked` before it is overwritten.
    for start in range(0, width, span):
        columns = start + tl.arange(0, span)
        z = tl.load(row + columns, columns < width).to(tl.float32)
        tl.store(
            row + columns, tl.where(columns == target, 1.0, 0.0) - tl.exp(z - normaliser), columns < width
        )


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _row(width: int) -> dict[str, int]:
    """The launch options of a kernel that takes a whole row at once."""
    block = _power_of_two(width)
    warps = min(max(block // _COLUMNS_PER_WARP, 1), _MOST_WARPS)
    return {"width": width, "block": block, "num_warps": warps}


def _swiglu_grid(tokens: int, width: int) -> tuple[int, int]:
    return tokens, math.ceil(width / _SWIGLU_SPAN)


class TritonOps(Ops):
    """Every tensor must be contiguous, except that `rotate_` takes a slice of the heads."""

    name = "Triton"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        _rms_norm[(x.numel() // len(weight),)](x, weight, out, eps, **_row(len(weight)))
        return out

    def rms_norm_backward_(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, residual_grad: Tensor | None
    ) -> Tensor:
        add = residual_grad is not None
        _rms_norm_backward[(x.numel() // len(weight),)](
            grad, x, weight, residual_grad if add else x, eps, add, **_row(len(weight))
        )
        return grad

    def rotate_(self, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        tokens, heads, size = x.shape
        _rotate[(tokens,)](
            x, cos, sin, sign, x.stride(0), heads, size // 2, _power_of_two(heads), _power_of_two(size // 2)
        )

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens = len(gate_up)
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        _swiglu[_swiglu_grid(tokens, width)](gate_up, out, width, _SWIGLU_SPAN)
        return out

    def swiglu_backward_(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        tokens, width = grad.shape
        _swiglu_backward[_swiglu_grid(tokens, width)](grad, gate_up, width, _SWIGLU_SPAN)
        return grad, gate_up

    def logprob_(self, logits: Tensor, targets: Tensor) -> Tensor:
        out = logits.new_empty(len(targets), dtype=torch.float32)
        _logprob[(len(targets),)](logits, targets, out, logits.shape[1], _LOGIT_SPAN, num_warps=_MOST_WARPS)
        return out

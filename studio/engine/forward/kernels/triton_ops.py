"""The same steps as `ops`, which has their equations, each in one pass over memory.

No kernel is specialized on the number of tokens, so each compiles once for a model.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels.launch import MOST_WARPS, by_token, power_of_two
from studio.engine.forward.kernels.ops import AdaptedGlu, Norm, Ops, Rope
from studio.engine.forward.kernels.triton_mlp import TritonAdaptedGlu, activation
from studio.engine.forward.kernels.triton_products import TritonProductOps
from studio.engine.forward.kernels.triton_recurrent import TritonRecurrentOps
from studio.engine.launcher import Launcher

# Columns that one program takes at once.
_GLU_SPAN = 2048
_LOGIT_SPAN = 8192


@triton.jit
def _angles(
    cos: tl.tensor, sin: tl.tensor, token: tl.tensor, column: tl.tensor, rotated: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The c and s of y = x * c + partner(x) * s."""
    c = tl.load(cos + token * rotated + column, column < rotated, other=1).to(tl.float32)
    s = tl.load(sin + token * rotated + column, column < rotated, other=0).to(tl.float32)
    return c, tl.where(column < rotated // 2, -s, s)


@triton.jit
def _partner(places: tl.tensor, column: tl.tensor, wanted: tl.tensor, rotated: tl.constexpr) -> tl.tensor:
    """The number half a rotated width away. With a shift that varied by column, it would be read 2 bytes at a time."""
    ahead = tl.load(places + rotated // 2, wanted & (column < rotated // 2), other=0)
    behind = tl.load(places - rotated // 2, wanted & (column >= rotated // 2) & (column < rotated), other=0)
    return (ahead + behind).to(tl.float32)


@Launcher
@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    token_stride: tl.constexpr,
    head_stride: tl.constexpr,
    rotated: tl.constexpr,
    rotated_heads: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, head_block)[:, None]
    column = tl.arange(0, block)[None, :]
    inside = (head < heads) & (column < width)
    rows = x + token * token_stride + head * head_stride
    y = tl.load(rows + column, inside, other=0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + eps)
        y *= inverse_rms * tl.load(weight + column, column < width)
    if rotated:
        c, s = _angles(cos, sin, token, column, rotated)
        other = _partner(rows + column, column, head < rotated_heads, rotated)
        if weight is not None:
            other *= inverse_rms * _partner(weight + column, column, column < width, rotated)
        y = tl.where(head < rotated_heads, y * c + other * s, y)
    tl.store(out + (token * heads + head) * width + column, y, inside)


@Launcher
@triton.jit
def _normalize_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    residual_grad: tl.tensor,
    out: tl.tensor,
    token_stride: tl.constexpr,
    head_stride: tl.constexpr,
    rotated: tl.constexpr,
    rotated_heads: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, head_block)[:, None]
    column = tl.arange(0, block)[None, :]
    inside = (head < heads) & (column < width)
    rows = (token * heads + head) * width
    result = tl.load(grad + rows + column, inside, other=0).to(tl.float32)
    if rotated:
        c, s = _angles(cos, sin, token, column, rotated)
        other = _partner(grad + rows + column, column, head < rotated_heads, rotated)
        result = tl.where(head < rotated_heads, result * c - other * s, result)
    if weight is not None:
        values = tl.load(x + token * token_stride + head * head_stride + column, inside, other=0).to(
            tl.float32
        )
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        unit = values * inverse_rms
        weights = tl.load(weight + column, column < width, other=0)
        result *= weights
        result = (result - unit * (tl.sum(result * unit, 1, keep_dims=True) / width)) * inverse_rms
        if residual_grad is not None:
            tl.store(grad + rows + column, unit * weights, inside)
    if residual_grad is not None:
        result += tl.load(residual_grad + rows + column, inside)
    tl.store(out + rows + column, result, inside)


@Launcher
@triton.jit
def _glu(
    gate_up: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    gelu: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * span + tl.arange(0, span)
    inside = columns < width
    gate = gate_up + 2 * row + columns
    activated, _ = activation(tl.load(gate, inside).to(tl.float32), gelu)
    if weights is not None:
        activated *= tl.load(weights + tl.program_id(0))
    tl.store(out + row + columns, activated * tl.load(gate + width, inside), inside)


@Launcher
@triton.jit
def _glu_backward(
    grad: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    gelu: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """With `weights`, each program leaves its span's part of a weight's gradient in `sums`."""
    row = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * span + tl.arange(0, span)
    inside = columns < width
    gate = gate_up + 2 * row + columns
    dy = tl.load(grad + row + columns, inside).to(tl.float32)
    up = tl.load(gate + width, inside).to(tl.float32)
    activated, slope = activation(tl.load(gate, inside).to(tl.float32), gelu)
    y = activated * up
    if weights is not None:
        place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        tl.store(sums + place, tl.sum(tl.where(inside, dy * y, 0.0)))
        weight = tl.load(weights + tl.program_id(0)).to(tl.float32)
        dy *= weight
        y *= weight
    tl.store(gate, dy * up * slope, inside)
    tl.store(gate + width, dy * activated, inside)
    tl.store(grad + row + columns, y, inside)


@triton.jit
def _capped(logits: tl.tensor, scale: tl.constexpr, softcap: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """z and its slope."""
    z = logits.to(tl.float32) * scale
    slope = scale
    if softcap is not None:
        tanh = 2 * tl.sigmoid(z * (2 / softcap)) - 1
        z = softcap * tanh
        slope = scale * (1 - tanh * tanh)
    return z, slope


@Launcher
@triton.jit
def _logprob(
    logits: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * width
    target = tl.load(targets + token)
    picked = _capped(tl.load(row + target), scale, softcap)[0]
    # Online softmax: `total` is the sum of exp(z - top) over the logits so far, and `top` is their maximum.
    top = picked
    total = 0.0
    for start in range(0, width, span):
        columns = start + tl.arange(0, span)
        z = _capped(tl.load(row + columns, columns < width), scale, softcap)[0]
        z = tl.where(columns < width, z, -float("inf"))
        higher = tl.maximum(top, tl.max(z))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher))
        top = higher
    normaliser = top + tl.log(total)
    tl.store(out + token, picked - normaliser)
    tl.debug_barrier()  # Every thread has read `picked` before it is overwritten.
    for start in range(0, width, span):
        columns = start + tl.arange(0, span)
        z, slope = _capped(tl.load(row + columns, columns < width), scale, softcap)
        z_grad = tl.where(columns == target, 1.0, 0.0) - tl.exp(z - normaliser)
        tl.store(row + columns, z_grad * slope, columns < width)


def _glu_grid(rows: int, width: int) -> tuple[tuple[int, int], int]:
    """With the span, which is less for the narrow rows of experts."""
    span = min(_GLU_SPAN, power_of_two(width))
    return (rows, math.ceil(width / span)), span


def _launch_glu(gate_up: Tensor, weights: Tensor | None, gelu: bool) -> Tensor:
    rows = gate_up.shape[0]
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid, span = _glu_grid(rows, width)
    _glu[grid](gate_up, weights, out, gelu, width, span)
    return out


def _norm_and_rope(norm: Norm | None, rope: Rope | None) -> tuple[object, ...]:
    return *(norm or (None, 0.0)), *(rope[:2] if rope else (None, None))


def _layout(x: Tensor, rope: Rope | None) -> tuple[int, int, int, int]:
    rotated = (rope.cos.shape[1], rope.heads or x.shape[1]) if rope else (0, 0)
    return x.stride(0), x.stride(1), *rotated


def _launch_backward(
    grad: Tensor, x: Tensor | None, norm: Norm | None, rope: Rope | None, residual_grad: Tensor | None
) -> Tensor:
    """With a `residual_grad`, the kernel also leaves the forward result in `grad`."""
    out = torch.empty_like(grad)
    layout = _layout(grad if x is None else x, rope)
    _normalize_backward[(grad.shape[0],)](
        grad, x, *_norm_and_rope(norm, rope), residual_grad, out, *layout, **by_token(grad.shape[1:])
    )
    return out


class TritonOps(TritonRecurrentOps, TritonProductOps, Ops):
    """Every tensor must be contiguous, except that `normalize` takes a slice of the heads as x."""

    name = "Triton"

    def normalize(self, x: Tensor, norm: Norm | None, rope: Rope | None = None) -> Tensor:
        shape = x.shape
        out = x.new_empty(shape)
        _normalize[shape[:1]](x, *_norm_and_rope(norm, rope), out, *_layout(x, rope), **by_token(shape[1:]))
        return out

    def normalize_backward(
        self, grad: Tensor, x: Tensor | None, norm: Norm | None, rope: Rope | None = None
    ) -> Tensor:
        return _launch_backward(grad, x, norm, rope, None)

    def prenorm_backward_(
        self, grad: Tensor, x: Tensor, norm: Norm, residual_grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        return grad, _launch_backward(grad, x, norm, None, residual_grad)

    def glu(self, gate_up: Tensor, gelu: bool) -> Tensor:
        return _launch_glu(gate_up, None, gelu)

    def glu_backward_(self, grad: Tensor, gate_up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
        grid, span = _glu_grid(*grad.shape)
        _glu_backward[grid](grad, gate_up, None, None, gelu, grad.shape[1], span)
        return grad, gate_up

    def adapted_glu(self, b: Tensor, a: Tensor, scaling: float, gelu: bool) -> AdaptedGlu | None:
        return TritonAdaptedGlu(b, a, scaling, gelu) if TritonAdaptedGlu.takes(a) else None

    def weighted_glu(self, gate_up: Tensor, weights: Tensor, gelu: bool) -> Tensor:
        return _launch_glu(gate_up, weights, gelu)

    def weighted_glu_backward_(
        self, grad: Tensor, gate_up: Tensor, weights: Tensor, gelu: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        grid, span = _glu_grid(*grad.shape)
        sums = grad.new_empty(grid, dtype=torch.float32)
        _glu_backward[grid](grad, gate_up, weights, sums, gelu, grad.shape[1], span)
        return grad, gate_up, sums.sum(1, keepdim=True) if grid[1] > 1 else sums

    def logprob_(self, logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
        out = logits.new_empty(len(targets), dtype=torch.float32)
        _logprob[(len(targets),)](
            logits, targets, out, scale, softcap or None, logits.shape[1], _LOGIT_SPAN, num_warps=MOST_WARPS
        )
        return out

"""The same steps as `ops`, each in one pass over memory.

No kernel takes the number of tokens as an argument, so each compiles once for a model.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels.ops import Ops

_SPAN = 2048


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: float, width: tl.constexpr, block: tl.constexpr
) -> None:
    columns = tl.arange(0, block)
    inside, at = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    unit = row * tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + at, unit * tl.load(weight + columns, inside), inside)


@triton.jit
def _rms_norm_backward(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    plus: tl.tensor,
    eps: float,
    add: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside, at = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    slope = tl.load(grad + at, inside, other=0).to(tl.float32) * tl.load(weight + columns, inside, other=0)
    inverse = tl.rsqrt(tl.sum(row * row) / width + eps)
    unit = row * inverse
    result = (slope - unit * (tl.sum(slope * unit) / width)) * inverse
    if add:
        result += tl.load(plus + at, inside)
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
    head, column = tl.arange(0, head_block)[:, None], tl.arange(0, block)[None, :]
    inside, at = (head < heads) & (column < half), x + token * stride + head * 2 * half + column
    c = tl.load(cos + token * half + column, column < half).to(tl.float32)
    s = tl.load(sin + token * half + column, column < half).to(tl.float32) * sign
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + half, inside).to(tl.float32)
    tl.store(at, first * c - second * s, inside)
    tl.store(at + half, second * c + first * s, inside)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, span: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * span + tl.arange(0, span)
    inside, gate = columns < width, gate_up + 2 * row + columns
    g = tl.load(gate, inside).to(tl.float32)
    tl.store(out + row + columns, g * tl.sigmoid(g) * tl.load(gate + width, inside), inside)


@triton.jit
def _swiglu_backward(grad: tl.tensor, gate_up: tl.tensor, width: tl.constexpr, span: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * width, tl.program_id(1) * span + tl.arange(0, span)
    inside, gate = columns < width, gate_up + 2 * row + columns
    slope = tl.load(grad + row + columns, inside).to(tl.float32)
    g, u = tl.load(gate, inside).to(tl.float32), tl.load(gate + width, inside).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    tl.store(gate, slope * u * sigmoid * (1 + g * (1 - sigmoid)), inside)
    tl.store(gate + width, slope * g * sigmoid, inside)
    tl.store(grad + row + columns, g * sigmoid * u, inside)


@triton.jit
def _logprob(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor, width: tl.constexpr, span: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * width, tl.load(targets + token)
    picked = tl.load(row + target).to(tl.float32)
    top, total = picked, 0.0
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


def _row(width: int) -> dict[str, int]:
    block = 1 << (width - 1).bit_length()
    return {"width": width, "block": block, "num_warps": min(max(block // 512, 1), 16)}


class TritonOps(Ops):
    """Every tensor must be contiguous, except that `rotate_` takes a slice of the heads."""

    name = "Triton"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        _rms_norm[(x.numel() // len(weight),)](x, weight, out, eps, **_row(len(weight)))
        return out

    def rms_norm_backward_(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None
    ) -> Tensor:
        add = plus is not None
        _rms_norm_backward[(x.numel() // len(weight),)](
            grad, x, weight, plus if add else x, eps, add, **_row(len(weight))
        )
        return grad

    def rotate_(self, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        tokens, heads, size = x.shape
        _rotate[(tokens,)](
            x, cos, sin, sign, x.stride(0), heads, size // 2, _row(heads)["block"], _row(size // 2)["block"]
        )

    def swiglu(self, gate_up: Tensor) -> Tensor:
        tokens, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        _swiglu[(tokens, -(-width // _SPAN))](gate_up, out, width, _SPAN)
        return out

    def swiglu_backward_(self, grad: Tensor, gate_up: Tensor) -> None:
        tokens, width = grad.shape
        _swiglu_backward[(tokens, -(-width // _SPAN))](grad, gate_up, width, _SPAN)

    def logprob_(self, logits: Tensor, targets: Tensor) -> Tensor:
        out = logits.new_empty(len(targets), dtype=torch.float32)
        _logprob[(len(targets),)](logits, targets, out, logits.shape[1], 8192, num_warps=16)
        return out

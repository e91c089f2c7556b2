"""The same steps as `products`, which has their equations. Widths are arguments, so one form serves every layer."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels.launch import MOST_WARPS, power_of_two
from studio.engine.forward.kernels.products import (
    FP8,
    FP8_LARGEST,
    SMALLEST_SCALE,
    ProductOps,
    Scaled,
    Update,
)
from studio.engine.launcher import Launcher

SMALLEST_DOT = 16
LARGEST_RANK_BLOCK = 64
_FINISH_TILE = {"rows": 32, "columns": 128, "num_warps": 4}
_MATRIX_TILE = {"rows": 64, "columns": 128, "num_warps": 4}
_QUANTIZED_PER_WARP = 1024
_WIDEST_QUANTIZED = 2**16  # A program holds its row in registers.
# For a few tokens, a product only reads the weight. That takes about so many programs, each with loads under way.
_FEW_PROGRAMS = 96
_FEW_WIDEST_TILE = 64
_FEW_TILE_NUMBERS = 2**15
_FEW_STAGES = 3

_LARGEST = tl.constexpr(FP8_LARGEST)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def fp8_scale(largest: tl.tensor) -> tl.tensor:
    """Rounds up to a power of two, by a carry out of the mantissa."""
    bits = tl.maximum(largest / _LARGEST, _SMALLEST_SCALE).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _finish(
    y: tl.tensor,
    scales: tl.tensor,
    low_rank: tl.tensor,
    factor: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    tokens: int,
    width: int,
    rank: tl.constexpr,
    rank_block: tl.constexpr,
    transposed: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    tiles = tl.cdiv(width, columns)
    token = (tl.program_id(0) // tiles).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(0) % tiles * columns + tl.arange(0, columns)[None, :]
    inside = (token < tokens) & (column < width)
    places = token * width + column
    total = tl.load(y + places, inside).to(tl.float32)
    if scales is not None:
        total *= tl.load(scales + token, token < tokens)
    if bias is not None:
        total += tl.load(bias + column, column < width)
    if residual is not None:
        total += tl.load(residual + places, inside)
    if low_rank is not None:
        update = tl.zeros((rows, columns), tl.float32)
        for start in tl.static_range(0, rank, rank_block):
            r = start + tl.arange(0, rank_block)
            h = tl.load(low_rank + token * rank + r[None, :], (token < tokens) & (r[None, :] < rank), other=0)
            within = column * rank + r[:, None] if transposed else r[:, None] * width + column
            update = tl.dot(
                h, tl.load(factor + within, (column < width) & (r[:, None] < rank), other=0), update
            )
        total += update.to(y.dtype.element_ty)
    tl.store(y + places, total, inside)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _linear_of_few(
    x: tl.tensor,
    weight: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    tokens: int,
    inputs: int,
    outputs: int,
    rank: tl.constexpr,
    rank_block: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Every program works out x Aᵀ for itself. A comes from the cache, and that is quicker than another launch."""
    token = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(1).to(tl.int64) * columns + tl.arange(0, columns)[None, :]
    r = tl.arange(0, rank_block)
    total = tl.zeros((rows, columns), tl.float32)
    low_rank = tl.zeros((rows, rank_block), tl.float32)
    for start in range(0, inputs, span):
        k = start + tl.arange(0, span)
        xs = tl.load(x + token * inputs + k[None, :], (token < tokens) & (k[None, :] < inputs), other=0)
        k = k[:, None]
        ws = tl.load(weight + column * inputs + k, (column < outputs) & (k < inputs), other=0)
        total = tl.dot(xs, ws, total)
        if a is not None:
            factor = tl.load(a + r[None, :] * inputs + k, (r[None, :] < rank) & (k < inputs), other=0)
            low_rank = tl.dot(xs, factor, low_rank)
    if a is not None:
        bs = tl.load(b + column * rank + r[:, None], (column < outputs) & (r[:, None] < rank), other=0)
        total = tl.dot(low_rank.to(bs.dtype), bs, total)
    inside = (token < tokens) & (column < outputs)
    if bias is not None:
        total += tl.load(bias + column, column < outputs)
    if residual is not None:
        total += tl.load(residual + token * outputs + column, inside)
    tl.store(y + token * outputs + column, total, inside)


@Launcher
@triton.jit
def _quantize(x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: int, block: tl.constexpr) -> None:
    column = tl.arange(0, block)
    places = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(x + places, column < width, other=0).to(tl.float32)
    scale = fp8_scale(tl.max(tl.abs(row)))
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + places, row * (1 / scale), column < width)


@Launcher
@triton.jit
def _quantize_matrix(
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    transposes: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    column = tl.program_id(0).to(tl.int64) * columns + tl.arange(0, columns)[None, :]
    inside = (row < height) & (column < width)
    values = tl.load(weight + row * width + column, inside).to(tl.float32) * (1 / tl.load(scale))
    tl.store(out + (column * height + row if transposes else row * width + column), values, inside)


def rank_block(rank: int) -> int:
    return min(max(power_of_two(rank), SMALLEST_DOT), LARGEST_RANK_BLOCK)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None else tensor.contiguous()


class TritonProductOps(ProductOps):
    """fp32 is left to torch, since Triton would round it for its products."""

    def linear(
        self, x: Tensor, matrix: Tensor, update: Update | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        if update is None or (bias is None and residual is None):
            return super().linear(x, matrix, update, bias, residual)
        return self.finish_(Scaled(x.mm(matrix)), update, bias, residual)

    def linear_of_few(
        self, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        tokens, inputs = x.shape
        outputs, rank = b.shape
        if x.dtype == torch.float32 or rank > LARGEST_RANK_BLOCK or not weight.is_contiguous():
            return super().linear_of_few(x, weight, a, b, bias, residual)
        columns = min(max(power_of_two(outputs // _FEW_PROGRAMS + 1) // 2, SMALLEST_DOT), _FEW_WIDEST_TILE)
        span = _FEW_TILE_NUMBERS // power_of_two(SMALLEST_DOT + columns + rank_block(rank))
        y = x.new_empty(tokens, outputs)
        _linear_of_few[math.ceil(tokens / SMALLEST_DOT), math.ceil(outputs / columns)](
            x.contiguous(),
            weight,
            *((a, b) if rank else (None, None)),
            bias,
            _contiguous(residual),
            y,
            *(tokens, inputs, outputs, rank, rank_block(rank), SMALLEST_DOT, columns, span),
            num_stages=_FEW_STAGES,
        )
        return y

    def finish_(
        self, product: Scaled, update: Update | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        y = product.values
        if y.dtype == torch.float32:
            return super().finish_(product, update, bias, residual)
        tokens, width = y.shape
        rank = len(update.factor) if update else 0
        tiles = math.ceil(tokens / _FINISH_TILE["rows"]) * math.ceil(width / _FINISH_TILE["columns"])
        _finish[(tiles,)](
            *product,
            *(update or (None, None)),
            bias,
            _contiguous(residual),
            *(tokens, width, rank, rank_block(rank), bool(update and not update.factor.is_contiguous())),
            **_FINISH_TILE,
        )
        return y

    def quantize(self, x: Tensor) -> Scaled:
        tokens, width = x.shape
        if width > _WIDEST_QUANTIZED:
            return super().quantize(x)
        out = Scaled(x.new_empty(x.shape, dtype=FP8), x.new_empty(tokens, dtype=torch.float32))
        block = power_of_two(width)
        warps = min(max(block // _QUANTIZED_PER_WARP, 1), MOST_WARPS)
        _quantize[(tokens,)](x.contiguous(), *out, width, block, num_warps=warps)
        return out

    def quantize_matrix(self, matrix: Tensor, scale: Tensor) -> Tensor:
        transposes = matrix.is_contiguous()
        weight = matrix if transposes else matrix.T.contiguous()
        height, width = weight.shape
        out = matrix.new_empty(matrix.shape[::-1], dtype=FP8)
        grid = math.ceil(width / _MATRIX_TILE["columns"]), math.ceil(height / _MATRIX_TILE["rows"])
        _quantize_matrix[grid](weight, scale, out, height, width, transposes, **_MATRIX_TILE)
        return out.T

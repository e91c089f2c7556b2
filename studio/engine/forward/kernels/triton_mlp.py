"""The middle of a gated MLP, with every product of its adapters that touches the MLP's width.

A product with a matrix of rank 16 is all memory traffic, and these tensors are a block's widest. So each tile is read
once, and meets all the adapters while it is in registers. With G and U the frozen products, and A the down
projection's, scaled:

    forward     gate = G + h₁ B₁ᵀ     up = U + h₂ B₂ᵀ     y = f(gate) * up      h = y Aᵀ
    backward    dy = D + dh A         dgate = dy * up * f'(gate)                dup = dy * f(gate)
                dh₁ = dgate B₁        dh₂ = dup B₂        dB₁ = dgateᵀ h₁       dB₂ = dupᵀ h₂       dA = s dhᵀ y

Sums across tiles are left as parts for torch to add, which unlike atomic additions gives the same result each time.
In FP8, each tile of a row is stored with a scale of its own, and `_align` then brings them all to the row's.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.kernels.launch import power_of_two
from studio.engine.forward.kernels.products import FP8, Scaled
from studio.engine.forward.kernels.triton_products import fp8_scale, rank_block
from studio.engine.launcher import Launcher


class _Tiling(NamedTuple):
    rows: int
    columns: int
    span: int  # what one program walks along: columns going forward, and rows going back
    warps: int
    stages: int


_FORWARD = _Tiling(64, 64, 1024, 4, 3)
_BACKWARD = _Tiling(64, 64, 1024, 4, 3)
_LARGEST_RANK = _BACKWARD.columns // 2  # A tile must have room for its parts of dh₁ and dh₂.
_ALIGNED_AT_ONCE = 4096


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """In a third of the instructions of `tl.sigmoid`, whose division and exponential guard their ranges."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950409 * x))
    return root * root


@triton.jit
def activation(x: tl.tensor, gelu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """f(x) and f'(x). Both functions are x * sigmoid(p): SiLU with p = x, GELU with p = sqrt(8/π)(x + 0.044715x³)."""
    if gelu:
        sigmoid = _sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
        p_slope = 1.5957691216 * (1 + 3 * 0.044715 * x * x)
    else:
        sigmoid = _sigmoid(x)
        p_slope = 1.0
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * p_slope)


@triton.jit
def _adapted(
    places: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    tokens: int,
    low_rank: tl.tensor,
    factor: tl.tensor,
) -> tl.tensor:
    """A tile of a frozen product, plus its adapter's part."""
    frozen = tl.load(places, token < tokens, other=0).to(tl.float32)
    if scales is not None:
        frozen *= tl.load(scales + token, token < tokens, other=0)
    return tl.dot(low_rank, factor, frozen)


@triton.jit
def _store(
    out: tl.tensor,
    tile_scales: tl.tensor,
    values: tl.tensor,
    token: tl.tensor,
    tokens: int,
    first: int,
    width: int,
    columns: tl.constexpr,
) -> None:
    """A tile from the column `first`, into rows of `width`."""
    if tile_scales is not None:
        scale = fp8_scale(tl.max(tl.abs(values), 1, keep_dims=True))
        tl.store(tile_scales + token * (width // columns) + first // columns, scale, token < tokens)
        values *= 1 / scale
    values = values.to(out.dtype.element_ty)
    tl.store(out + token * width + first + tl.arange(0, columns)[None, :], values, token < tokens)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _forward(
    gate_up: tl.tensor,
    scales: tl.tensor,
    low_rank: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    tile_scales: tl.tensor,
    low_rank_parts: tl.tensor,
    tokens: int,
    width: int,
    gelu: tl.constexpr,
    rank: tl.constexpr,
    ranks: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)[:, None]
    r = tl.arange(0, ranks)
    of_token = (token < tokens) & (r[None, :] < rank)
    h_gate = tl.load(low_rank + token * 2 * rank + r[None, :], of_token, other=0)
    h_up = tl.load(low_rank + token * 2 * rank + rank + r[None, :], of_token, other=0)
    h = tl.zeros((rows, ranks), tl.float32)
    start = tl.program_id(1) * span
    for first in tl.range(start, tl.minimum(start + span, width), columns, num_stages=num_stages):
        first = tl.multiple_of(first, columns)
        column = first + tl.arange(0, columns)
        b_places = b + column[None, :] * 2 * rank + r[:, None]
        b_gate = tl.load(b_places, r[:, None] < rank, other=0)
        b_up = tl.load(b_places + width * 2 * rank + rank, r[:, None] < rank, other=0)
        places = gate_up + token * 2 * width + column[None, :]
        gate = _adapted(places, scales, token, tokens, h_gate, b_gate)
        up = _adapted(places + width, scales, token, tokens, h_up, b_up)
        y = activation(gate, gelu)[0] * up
        _store(out, tile_scales, y, token, tokens, first, width, columns)
        a_tile = tl.load(a + r[None, :] * width + column[:, None], r[None, :] < rank, other=0)
        h = tl.dot(y.to(a_tile.dtype), a_tile, h)
    part = tl.program_id(1).to(tl.int64) * tokens
    tl.store(low_rank_parts + (part + token) * rank + r[None, :], h, of_token)


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _backward(
    grad: tl.tensor,
    grad_scales: tl.tensor,
    gate_up: tl.tensor,
    scales: tl.tensor,
    low_rank_grad: tl.tensor,
    low_rank: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    tile_scales: tl.tensor,
    parameter_parts: tl.tensor,
    scaling: float,
    tokens: int,
    width: int,
    gelu: tl.constexpr,
    rank: tl.constexpr,
    ranks: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    span: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Each tile of `grad`, once read, holds that tile's parts of dh₁ and dh₂."""
    first = tl.program_id(0) * columns
    column = first + tl.arange(0, columns)
    r = tl.arange(0, ranks)[None, :]
    b_places = b + column[:, None] * 2 * rank + r
    b_gate = tl.load(b_places, r < rank, other=0)
    b_up = tl.load(b_places + width * 2 * rank + rank, r < rank, other=0)
    a_tile = tl.trans(tl.load(a + r * width + column[:, None], r < rank, other=0))
    b_gate_grad = tl.zeros((columns, ranks), tl.float32)
    b_up_grad = tl.zeros((columns, ranks), tl.float32)
    a_grad = tl.zeros((columns, ranks), tl.float32)
    dtype = b_gate.dtype
    start = tl.program_id(1) * span
    for top in tl.range(start, tl.minimum(start + span, tokens), rows, num_stages=num_stages):
        token = (top + tl.arange(0, rows)[:, None]).to(tl.int64)
        of_token = (token < tokens) & (r < rank)
        h_gate = tl.load(low_rank + token * 2 * rank + r, of_token, other=0)
        h_up = tl.load(low_rank + token * 2 * rank + rank + r, of_token, other=0)
        dh = tl.load(low_rank_grad + token * rank + r, of_token, other=0)
        places = gate_up + token * 2 * width + column[None, :]
        gate = _adapted(places, scales, token, tokens, h_gate, tl.trans(b_gate))
        up = _adapted(places + width, scales, token, tokens, h_up, tl.trans(b_up))
        dy = _adapted(grad + token * width + column[None, :], grad_scales, token, tokens, dh, a_tile)
        activated, slope = activation(gate, gelu)
        y = (activated * up).to(dtype)
        gate_grad = dy * up * slope
        up_grad = dy * activated
        _store(out, tile_scales, gate_grad, token, tokens, first, 2 * width, columns)
        _store(out, tile_scales, up_grad, token, tokens, width + first, 2 * width, columns)
        gate_grad = gate_grad.to(dtype)
        up_grad = up_grad.to(dtype)
        parts = grad + token * width + first + r
        tl.store(parts, tl.dot(gate_grad, b_gate), of_token)
        tl.store(parts + rank, tl.dot(up_grad, b_up), of_token)
        a_grad = tl.dot(tl.trans(y), dh, a_grad)
        b_gate_grad = tl.dot(tl.trans(gate_grad), h_gate, b_gate_grad)
        b_up_grad = tl.dot(tl.trans(up_grad), h_up, b_up_grad)
    part = parameter_parts + tl.program_id(1).to(tl.int64) * 3 * width * rank
    tl.store(part + column[:, None] * rank + r, b_gate_grad, r < rank)
    tl.store(part + (width + column[:, None]) * rank + r, b_up_grad, r < rank)
    tl.store(part + (2 * rank + r) * width + column[:, None], a_grad * scaling, r < rank)


@Launcher
@triton.jit
def _align(
    values: tl.tensor,
    tile_scales: tl.tensor,
    scales: tl.tensor,
    tiles: int,
    all_tiles: tl.constexpr,
    at_once: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * tiles
    every = tl.arange(0, all_tiles)
    scale = tl.max(tl.load(tile_scales + row + every, every < tiles, other=0))
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, tiles, at_once):
        tile = start + tl.arange(0, at_once)
        ratio = (tl.load(tile_scales + row + tile, tile < tiles, other=scale) * (1 / scale))[:, None]
        places = values + (row + tile[:, None]) * columns + tl.arange(0, columns)[None, :]
        tl.store(places, tl.load(places, ratio < 1).to(tl.float32) * ratio, ratio < 1)


def _in_tiles(like: Tensor, width: int, columns: int) -> Scaled:
    tokens = len(like)
    tile_scales = like.new_empty(tokens, width // columns, dtype=torch.float32)
    return Scaled(like.new_empty(tokens, width, dtype=FP8), tile_scales)


def _aligned(tiled: Scaled, columns: int) -> Tensor | Scaled:
    if tiled.scales is None:
        return tiled.values
    tokens, tiles = tiled.scales.shape
    scales = tiled.scales.new_empty(tokens)
    _align[(tokens,)](*tiled, scales, tiles, power_of_two(tiles), _ALIGNED_AT_ONCE // columns, columns)
    return Scaled(tiled.values, scales)


class TritonAdaptedGlu:
    """For three adapters of one rank. A result is in FP8 if the frozen product that came before was."""

    def __init__(self, b: Tensor, a: Tensor, scaling: float, gelu: bool) -> None:
        """`b` has B₁ and B₂ along its diagonal."""
        self._factors = (b, a)
        self._scaling = scaling
        self._rank, self._width = a.shape
        self._form = (self._width, gelu, self._rank, rank_block(self._rank))

    @staticmethod
    def takes(a: Tensor) -> bool:
        rank, width = a.shape
        is_whole = width % max(_FORWARD.columns, _BACKWARD.columns) == 0
        return is_whole and 0 < rank <= _LARGEST_RANK and a.dtype != torch.float32

    def forward(self, gate_up: Scaled, low_rank: Tensor) -> tuple[Tensor | Scaled, Tensor]:
        rows, columns, span, warps, stages = _FORWARD
        tokens = len(low_rank)
        if gate_up.scales is None:
            y = Scaled(low_rank.new_empty(tokens, self._width))
        else:
            y = _in_tiles(low_rank, self._width, columns)
        grid = math.ceil(tokens / rows), math.ceil(self._width / span)
        parts = low_rank.new_empty(grid[1], tokens, self._rank)
        sizes = (tokens, *self._form, rows, columns, span)
        _forward[grid](
            *gate_up, low_rank, *self._factors, *y, parts, *sizes, num_warps=warps, num_stages=stages
        )
        return _aligned(y, columns), parts.sum(0, dtype=parts.dtype)

    def backward_(
        self, grad: Scaled, low_rank_grad: Tensor, gate_up: Scaled, low_rank: Tensor
    ) -> tuple[Tensor | Scaled, Tensor, list[Tensor]]:
        rows, columns, span, warps, stages = _BACKWARD
        rank = self._rank
        tokens = len(low_rank)
        out = gate_up if gate_up.scales is None else _in_tiles(low_rank, 2 * self._width, columns)
        grid = self._width // columns, math.ceil(tokens / span)
        parts = low_rank.new_empty(grid[1], 3, self._width * rank, dtype=torch.float32)
        tensors = (*grad, *gate_up, low_rank_grad, low_rank, *self._factors, *out, parts)
        sizes = (tokens, *self._form, rows, columns, span)
        _backward[grid](*tensors, self._scaling, *sizes, num_warps=warps, num_stages=stages)
        low_rank_parts = grad.values.as_strided((tokens, grid[0], 2 * rank), (self._width, columns, 1))
        b_gate_grad, b_up_grad, a_grad = parts.sum(0).unbind()
        parameter_grads = [b_gate_grad.view(-1, rank), b_up_grad.view(-1, rank), a_grad.view(rank, -1)]
        return _aligned(out, columns), low_rank_parts.sum(1, dtype=low_rank.dtype), parameter_grads

"""Causal attention within each sequence of a row (FlashAttention-2; Dao 2023), for Hopper.

torch's kernel has tiles for long sequences and older cards, and its backward pass keeps dq in fp32 and a dk and dv for
every query head. On examples of a few hundred tokens, that traffic is most of its time. Here each result is written once.

    forward     P = exp(q kᵀ * scale - L), with L the log of each row's sum       y = P v
    backward    D = Σ dy * y       dS = P * (dy vᵀ - D) * scale       dq = dS k       dk = dSᵀ q       dv = Pᵀ dy

Exponentials and L are in base 2. A sequence with fewer queries than keys has their ends lined up.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine import compat
from studio.engine.launcher import Launcher


class _Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int


_FORWARD = _Tiling(64, 32, 4, 3)
_QUERY_GRAD = _Tiling(64, 32, 4, 2)
_KEY_GRADS = _Tiling(32, 64, 4, 3)
_LOG2_E = tl.constexpr(1.4426950409)
_SAMPLE_QUERIES = (0, 150, 151, 221)  # bounds
_SAMPLE_KEYS = (0, 150, 250, 320)
_TOLERANCE = 0.01


@triton.jit
def _span(bounds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the program's sequence starts, and its length."""
    start = tl.load(bounds + tl.program_id(1))
    return start.to(tl.int64), tl.load(bounds + tl.program_id(1) + 1) - start


@triton.jit
def _places(x: tl.tensor, tokens: tl.tensor, stride: int, size: tl.constexpr) -> tl.tensor:
    return x + (tokens[:, None] * stride + tl.arange(0, size)[None, :])


@triton.jit
def _rows(x: tl.tensor, tokens: tl.tensor, count: int, stride: int, size: tl.constexpr) -> tl.tensor:
    return tl.load(_places(x, tokens, stride, size), tokens[:, None] < count, other=0)


@Launcher
@triton.jit
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    log_sums: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    scale: float,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    q_start, q_count = _span(query_bounds)
    k_start, k_count = _span(key_bounds)
    top = (tl.cdiv(q_count, queries) - 1 - tl.program_id(2)) * queries  # The longest work starts first.
    if top < 0:
        return
    query = top + tl.arange(0, queries)
    shift = k_count - q_count
    qs = _rows(q + q_start * q_stride + head * size, query, q_count, q_stride, size)
    k += k_start * k_stride + head // group * size
    v += k_start * v_stride + head // group * size
    highest = tl.full((queries,), -float("inf"), tl.float32)
    sums = tl.zeros((queries,), tl.float32)
    total = tl.zeros((queries, size), tl.float32)
    for first in range(0, tl.minimum(top + queries + shift, k_count), keys):
        key = first + tl.arange(0, keys)
        scores = tl.dot(qs, tl.trans(_rows(k, key, k_count, k_stride, size))) * (scale * _LOG2_E)
        scores = tl.where(key[None, :] <= query[:, None] + shift, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(highest - higher)
        sums = sums * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(qs.dtype), _rows(v, key, k_count, v_stride, size), total * decay[:, None])
        highest = higher
    own = q_start * heads + head
    tl.store(log_sums + own + query * heads, highest + tl.log2(sums), query < q_count)
    total *= (1 / sums)[:, None]
    tl.store(_places(y + own * size, query, heads * size, size), total, query[:, None] < q_count)


@Launcher
@triton.jit
def _query_grad(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    along_y: tl.tensor,
    q_grad: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    scale: float,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    """It also leaves D in `along_y`."""
    head = tl.program_id(0)
    q_start, q_count = _span(query_bounds)
    k_start, k_count = _span(key_bounds)
    top = (tl.cdiv(q_count, queries) - 1 - tl.program_id(2)) * queries
    if top < 0:
        return
    query = top + tl.arange(0, queries)
    shift = k_count - q_count
    own = q_start * heads + head
    qs = _rows(q + q_start * q_stride + head * size, query, q_count, q_stride, size)
    dy = _rows(grad + own * size, query, q_count, heads * size, size)
    d = tl.sum(dy.to(tl.float32) * _rows(y + own * size, query, q_count, heads * size, size), 1)
    tl.store(along_y + own + query * heads, d, query < q_count)
    log_sum = tl.load(log_sums + own + query * heads, query < q_count, other=float("inf"))
    k += k_start * k_stride + head // group * size
    v += k_start * v_stride + head // group * size
    total = tl.zeros((queries, size), tl.float32)
    for first in range(0, tl.minimum(top + queries + shift, k_count), keys):
        key = first + tl.arange(0, keys)
        ks = _rows(k, key, k_count, k_stride, size)
        weights = tl.exp2(tl.dot(qs, tl.trans(ks)) * (scale * _LOG2_E) - log_sum[:, None])
        weights = tl.where(key[None, :] <= query[:, None] + shift, weights, 0)
        weights_grad = tl.dot(dy, tl.trans(_rows(v, key, k_count, v_stride, size)))
        total = tl.dot((weights * (weights_grad - d[:, None])).to(ks.dtype), ks, total)
    tl.store(_places(q_grad + own * size, query, heads * size, size), total * scale, query[:, None] < q_count)


@Launcher
@triton.jit
def _key_grads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    along_y: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    scale: float,
    q_stride: int,
    k_stride: int,
    v_stride: int,
    heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    """A program has some keys of one head, and goes through every query head of its group. P is transposed here."""
    key_head = tl.program_id(0)
    q_start, q_count = _span(query_bounds)
    k_start, k_count = _span(key_bounds)
    first = tl.program_id(2) * keys
    if first >= k_count:
        return
    key = first + tl.arange(0, keys)
    shift = k_count - q_count
    ks = _rows(k + k_start * k_stride + key_head * size, key, k_count, k_stride, size)
    vs = _rows(v + k_start * v_stride + key_head * size, key, k_count, v_stride, size)
    k_total = tl.zeros((keys, size), tl.float32)
    v_total = tl.zeros((keys, size), tl.float32)
    earliest = tl.maximum(first - shift, 0)
    for turn in range(tl.cdiv(q_count - earliest, queries) * group):
        head = key_head * group + turn % group
        query = earliest + turn // group * queries + tl.arange(0, queries)
        own = q_start * heads + head
        qs = _rows(q + q_start * q_stride + head * size, query, q_count, q_stride, size)
        dy = _rows(grad + own * size, query, q_count, heads * size, size)
        log_sum = tl.load(log_sums + own + query * heads, query < q_count, other=0)
        d = tl.load(along_y + own + query * heads, query < q_count, other=0)
        weights = tl.exp2(tl.dot(ks, tl.trans(qs)) * (scale * _LOG2_E) - log_sum[None, :])
        weights = tl.where(key[:, None] <= query[None, :] + shift, weights, 0)
        v_total = tl.dot(weights.to(dy.dtype), dy, v_total)
        scores_grad = weights * (tl.dot(vs, tl.trans(dy)) - d[None, :])
        k_total = tl.dot(scores_grad.to(qs.dtype), qs, k_total)
    stride = heads // group * size
    start = k_start * stride + key_head * size
    tl.store(_places(k_grad + start, key, stride, size), k_total * scale, key[:, None] < k_count)
    tl.store(_places(v_grad + start, key, stride, size), v_total, key[:, None] < k_count)


def _launch(
    kernel: Any, tiling: _Tiling, tensors: Sequence[Tensor], spans: compat.Spans, scale: float
) -> None:
    q, k, v = tensors[:3]
    _, heads, size = q.shape
    sequences = len(spans.query_bounds) - 1
    if kernel is _key_grads:
        grid = (k.shape[1], sequences, math.ceil(spans.most_keys / tiling.keys))
    else:
        grid = (heads, sequences, math.ceil(spans.most_queries / tiling.queries))
    sizes = (q.stride(0), k.stride(0), v.stride(0), heads, heads // k.shape[1], size)
    kernel[grid](*tensors, *spans[:2], scale, *sizes, **tiling._asdict())


def _attend(q: Tensor, k: Tensor, v: Tensor, spans: compat.Spans, scale: float) -> tuple[Tensor, Tensor]:
    results = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    _launch(_forward, _FORWARD, (q, k, v, *results), spans, scale)
    return results


def _gradients(grad: Tensor, saved: Sequence[Tensor], spans: compat.Spans, scale: float) -> list[Tensor]:
    q, k, v, _, log_sums = saved
    along_y = torch.empty_like(log_sums)
    grads = [one.new_empty(one.shape) for one in (q, k, v)]
    _launch(_query_grad, _QUERY_GRAD, (*saved, grad, along_y, grads[0]), spans, scale)
    _launch(_key_grads, _KEY_GRADS, (q, k, v, log_sums, grad, along_y, *grads[1:]), spans, scale)
    return grads


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: compat.Spans, scale: float) -> Tensor:
        y, log_sums = _attend(q, k, v, spans, scale)
        ctx.save_for_backward(q, k, v, y, log_sums)
        ctx.options = (spans, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(grad.contiguous(), ctx.saved_tensors, *ctx.options), None, None


def attend(q: Tensor, k: Tensor, v: Tensor, spans: compat.Spans, scale: float | None) -> Tensor:
    """Of [tokens, heads, head size]."""
    size = q.shape[-1]
    q, k, v = (one if one.stride()[1:] == (size, 1) else one.contiguous() for one in (q, k, v))
    return _Attend.apply(q, k, v, spans, scale or size**-0.5)


@functools.cache
def agrees(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> bool:
    """Whether it gives what torch's kernel does. The trial's examples fit in one tile, so this sample has several."""
    generator = torch.Generator(device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=device, dtype=dtype)
    q, grad = normal(2, _SAMPLE_QUERIES[-1], heads, size)
    k, v = normal(2, _SAMPLE_KEYS[-1], key_heads, size)
    query_bounds, key_bounds = torch.tensor([_SAMPLE_QUERIES, _SAMPLE_KEYS], dtype=torch.int32, device=device)
    options = compat.Spans(query_bounds, key_bounds, _SAMPLE_QUERIES[1], _SAMPLE_KEYS[1]), size**-0.5
    theirs = compat.flash_attention(q, k, v, *options, None)
    expected = [theirs[0], *compat.flash_attention_backward(grad, (q, k, v, *theirs), *options, None)]
    try:
        ours = _attend(q, k, v, *options)
        found = [ours[0], *_gradients(grad, (q, k, v, *ours), *options)]
    except triton.TritonError:
        return False
    return all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))

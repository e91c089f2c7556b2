"""Attention and recurrence that read and write the cache where it lies. `rows` has the same steps in torch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from studio.engine.forward.attention import Form
from studio.engine.forward.kernels.launch import power_of_two

_SMALLEST_PRODUCT = 16  # tl.dot takes no shorter side.
_KEY_BYTES_AT_ONCE = 16_384
_MOST_KEYS_AT_ONCE = 64
_PROGRAMS = 256  # enough to fill a GPU
_SHORTEST_SPLIT = 256  # keys
_STATE_AT_ONCE = 512  # numbers, in one warp: several would have to meet for each token
_COLUMNS_AT_ONCE = 1024


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    table_width: int,
    q_stride: tl.constexpr,
    k_stride: tl.constexpr,
    v_stride: tl.constexpr,
    scale: tl.constexpr,
    window: tl.constexpr,
    softcap: tl.constexpr,
    group: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    group_block: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """A program takes one request, one key head with its `group` of query heads, and one split of the keys."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    split = tl.program_id(2)
    heads = tl.num_programs(1)
    splits = tl.num_programs(2)
    member = tl.arange(0, group_block)
    key_column = tl.arange(0, key_block)[None, :]
    value_column = tl.arange(0, value_block)[None, :]
    in_key = key_column < key_width
    in_value = value_column < value_width
    listed = table + tl.load(slots + row) * table_width
    length = tl.load(positions + row).to(tl.int32) + 1

    # Every split writes the same new key and value, so none has to wait for another.
    newest = tl.load(listed + length - 1).to(tl.int64) * heads + head
    new_key = tl.load(k + row * k_stride + head * key_width + key_column, in_key)
    new_value = tl.load(v + row * v_stride + head * value_width + value_column, in_value)
    tl.store(keys + newest * key_width + key_column, new_key, in_key)
    tl.store(values + newest * value_width + value_column, new_value, in_value)
    tl.debug_barrier()

    query_head = head * group + member
    is_member = member < group
    queries = q + row * q_stride + query_head[:, None] * key_width + key_column
    query = tl.load(queries, is_member[:, None] & in_key, other=0)
    oldest = 0
    if window is not None:
        oldest = tl.maximum(length - window, 0)
    share = tl.cdiv(length - oldest, splits)
    first = oldest + split * share
    end = tl.minimum(first + share, length)

    # Online softmax: `total` is the sum of exp(score - top) so far, and `top` is the largest score.
    top = tl.full([group_block], -1e30, tl.float32)
    total = tl.zeros([group_block], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + query_head, is_member, other=0).to(tl.float32), top)
        total += tl.where(split == 0, 1.0, 0.0)
    y = tl.zeros([group_block, value_block], tl.float32)
    for start in range(first, end, span):
        position = start + tl.arange(0, span)
        is_real = position < end
        place = tl.load(listed + position, is_real, other=0).to(tl.int64)[:, None] * heads + head
        key = tl.load(keys + place * key_width + key_column, is_real[:, None] & in_key, other=0)
        value = tl.load(values + place * value_width + value_column, is_real[:, None] & in_value, other=0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        scores = tl.where(is_real[None, :], scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        fading = tl.exp(top - higher)
        weights = tl.exp(scores - higher[:, None])
        total = total * fading + tl.sum(weights, 1)
        y = y * fading[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        top = higher

    total = tl.maximum(total, 1e-30)  # A split of a short request has no keys.
    at = (row * heads * group + query_head) * splits + split
    tl.store(
        out + at[:, None] * value_width + value_column, y / total[:, None], is_member[:, None] & in_value
    )
    if log_sums is not None:
        tl.store(log_sums + at, top + tl.log(total), is_member)


def _by_token(x: Tensor) -> Tensor:
    """Each token's heads lie side by side. The tokens need not."""
    return x if x[0].is_contiguous() else x.contiguous()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    longest: int,
    form: Form,
) -> Tensor:
    """Writes each request's k and v into the cache, and attends to all that it has there.

    A few long requests would leave most of the GPU idle, so their keys are split (Dao et al. 2023, "Flash-Decoding").
    """
    q, k, v = map(_by_token, (q, k, v))
    rows, query_heads, key_width = q.shape
    heads, value_width = v.shape[1:]
    group = query_heads // heads
    splits = max(1, min(min(longest, form.window or longest) // _SHORTEST_SPLIT, _PROGRAMS // (rows * heads)))
    is_split = splits > 1
    out = q.new_empty(rows, query_heads, splits, value_width, dtype=torch.float32 if is_split else q.dtype)
    log_sums = out.new_empty(out.shape[:3]) if is_split else None
    blocks = [max(power_of_two(size), _SMALLEST_PRODUCT) for size in (group, key_width, value_width)]
    span = min(max(_KEY_BYTES_AT_ONCE // (blocks[1] * q.itemsize), _SMALLEST_PRODUCT), _MOST_KEYS_AT_ONCE)
    _attend[rows, heads, splits](
        *(q, k, v, keys, values, table, slots, positions, form.sinks, out, log_sums, table.shape[1]),
        *(q.stride(0), k.stride(0), v.stride(0)),
        *(form.scale or key_width**-0.5, form.window or None, form.softcap or None),
        *(group, key_width, value_width, *blocks, span),
        num_stages=2,
    )
    if log_sums is None:
        return out.squeeze(2)
    return out.mul_(log_sums.softmax(2)[..., None]).sum(2).to(q.dtype)


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    earlier: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    x_stride: tl.constexpr,
    width: tl.constexpr,
    taps: tl.constexpr,
    silu: tl.constexpr,
    span: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * span + tl.arange(0, span)
    inside = column < width
    held = earlier + tl.load(slots + row) * (taps - 1) * width + column
    newer = tl.load(x + row * x_stride + column, inside)
    y = newer.to(tl.float32) * tl.load(weight + column * taps + taps - 1, inside)
    for lag in tl.static_range(1, taps):
        tap = taps - 1 - lag
        older = tl.load(held + tap * width, inside)
        tl.debug_barrier()
        tl.store(held + tap * width, newer, inside)
        y += older.to(tl.float32) * tl.load(weight + column * taps + tap, inside)
        newer = older
    if bias is not None:
        y += tl.load(bias + column, inside)
    if silu:
        y *= tl.sigmoid(y)
    tl.store(out + row * width + column, y, inside)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, earlier: Tensor, slots: Tensor, *, silu: bool
) -> Tensor:
    """Of one token for each slot, which then joins that slot's `earlier` inputs in place of the oldest."""
    x = _by_token(x)
    width, taps = weight.shape
    out = x.new_empty(x.shape)
    _convolve[len(x), math.ceil(width / _COLUMNS_AT_ONCE)](
        x, weight.contiguous(), bias, earlier, slots, out, x.stride(0), width, taps, silu, _COLUMNS_AT_ONCE
    )
    return out


@triton.jit
def _scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    v_stride: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """`Ops.scan`'s equations, token by token. A program holds some rows of one head's Sᵀ in its registers."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    key_column = tl.arange(0, key_block)[None, :]
    value_row = tl.program_id(2) * value_block + tl.arange(0, value_block)[:, None]
    in_key = key_column < key_width
    in_value = value_row < value_width
    held = (
        states
        + ((tl.load(slots + sequence) * heads + head) * value_width + value_row) * key_width
        + key_column
    )
    state = tl.load(held, in_value & in_key, other=0)
    first = sequence
    end = sequence + 1
    if bounds is not None:
        first = tl.load(bounds + sequence)
        end = tl.load(bounds + sequence + 1)
    for token in range(first, end):
        key_at = (token * key_heads + head // (heads // key_heads)) * key_width + key_column
        key = tl.load(k + key_at, in_key, other=0).to(tl.float32)
        query = tl.load(q + key_at, in_key, other=0).to(tl.float32)
        update = tl.load(v + token * v_stride + head * value_width + value_row, in_value, other=0).to(
            tl.float32
        )
        state *= tl.exp(tl.load(g + token * heads + head))
        if beta is not None:
            update = tl.load(beta + token * heads + head) * (update - tl.sum(state * key, 1, keep_dims=True))
        state += update * key
        y = tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + (token * heads + head) * value_width + value_row, y, in_value)
    tl.store(held, state, in_value & in_key)


def scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
    bounds: Tensor | None,
) -> Tensor:
    """Goes on from the states in `slots`, and leaves the new ones there. Without `bounds`, each has one token."""
    v = _by_token(v)
    heads, value_width = v.shape[1:]
    key_heads, key_width = k.shape[1:]
    key_block = power_of_two(key_width)
    value_block = min(power_of_two(value_width), max(1, _STATE_AT_ONCE // key_block))
    out = v.new_empty(v.shape)
    _scan[len(slots), heads, math.ceil(value_width / value_block)](
        *(q.contiguous(), k.contiguous(), v, g.contiguous(), None if beta is None else beta.contiguous()),
        *(states, slots, bounds, out),
        *(v.stride(0), key_heads, heads, key_width, value_width, key_block, value_block),
        num_warps=1,
    )
    return out

"""Causal attention over a packed row, in which no example sees another."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine import compat, hardware
from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels import Ops, banded, ops_for
from studio.planning.kernels import largest_flash_head

_HEAD_ALIGNMENT = 8
_HOPPER = (9, 0)
_TRITON_HEADS = (64, 128)
_TRITON_MOST_KEYS = 8192


class Form(NamedTuple):
    """The last arguments of `attend`: how one layer attends."""

    scale: float | None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


def uses_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if not hardware.is_modern_gpu(device) or dtype == torch.float32:
        return False
    largest = largest_flash_head(hardware.compute_capability(device))
    return (
        head_size % _HEAD_ALIGNMENT == 0
        and head_size <= largest
        and torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it.
    )


def _uses_efficient(device: torch.device, head_size: int) -> bool:
    return device.type == "cuda" and not torch.version.hip and head_size % _HEAD_ALIGNMENT == 0


def _uses_triton(q: Tensor, k: Tensor, spans: compat.Spans) -> bool:
    """Where it was measured to be faster than torch's flash attention."""
    has_triton = type(ops_for(q.device)) is not Ops
    if not has_triton or torch.version.hip or hardware.compute_capability(q.device) != _HOPPER:
        return False
    from studio.engine.forward.kernels import triton_attention

    suits = q.shape[-1] in _TRITON_HEADS and spans.most_keys <= _TRITON_MOST_KEYS
    return suits and triton_attention.agrees(q.device, q.dtype, q.shape[1], *k.shape[1:])


def _uses_bands(q: Tensor, k: Tensor, spans: compat.Spans) -> bool:
    """Where oneDNN makes the products. Bands have a query for every key, which wastes work on a long shared start."""
    in_bf16 = q.is_cpu and q.dtype == torch.bfloat16 and compat.cpu_has_bf16()
    suits = spans.most_keys <= banded.MOST_KEYS and 2 * len(q) >= len(k)
    return suits and (in_bf16 or hardware.has_onednn_products(q.device))


def kernel_name(device: torch.device, dtype: torch.dtype, head_size: int, softcap: float | None) -> str:
    if not softcap and uses_flash(device, dtype, head_size):
        return "flash attention"
    if not softcap and _uses_efficient(device, head_size):
        return "memory-efficient attention"
    return "attention example by example"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float | None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q, k and v are [tokens, heads, head size]. A token sees the last `window` tokens, itself included.

    `sinks` [heads] is the score of one more key, which every query sees and whose value is 0.
    """
    if packing.key_slots is not None:
        k = k.index_select(0, packing.key_slots)
        v = v.index_select(0, packing.key_slots)
    spans = compat.Spans(packing.query_bounds, packing.key_bounds, max(packing.queries), max(packing.keys))
    if window and window >= spans.most_keys:
        window = None
    ordinary = not softcap and v.shape == k.shape
    # ROCm's kernel lines a window up with a sequence's first key, not with its last.
    misaligned = torch.version.hip and window and packing.key_slots is not None
    if ordinary and not misaligned and uses_flash(q.device, q.dtype, q.shape[-1]):
        if sinks is not None:
            return _FlashWithSinks.apply(q, k, v, sinks, spans, scale, window)
        if not window and _uses_triton(q, k, spans):
            from studio.engine.forward.kernels import triton_attention

            return triton_attention.attend(q, k, v, spans, scale)
        return compat.flash_attention(q, k, v, spans, scale, window)[0]
    is_causal = ordinary and not window and sinks is None
    if is_causal and _uses_bands(q, k, spans):
        return banded.attend(q, k, v, packing.queries, packing.keys, scale)
    # Off the CPU, the fast kernels want a key head for each query head. So does a sink.
    if softcap or sinks is not None or q.device.type != "cpu":
        k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    if is_causal and _uses_efficient(q.device, q.shape[-1]):
        return compat.efficient_attention(q, k, v, spans, scale)
    sequences = zip(q.split(packing.queries), k.split(packing.keys), v.split(packing.keys), strict=True)
    return torch.cat([_attend_one(*one, packing, scale, window, softcap, sinks) for one in sequences])


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. With y₀ and L₀ the output and log-denominator without it:

        L = log(exp(L₀) + exp(sink))        y = y₀ exp(L₀ - L)        dsink = -Σ exp(sink - L) (dy · y)

    Given y and L, flash attention's own backward pass is right for q, k and v.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        spans: compat.Spans,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        y, without = compat.flash_attention(q, k, v, spans, scale, window)
        log_sums = torch.logaddexp(without, sinks.float()[:, None])
        y = y.mul_((without - log_sums).exp().T[..., None])
        ctx.save_for_backward(q, k, v, y, log_sums, sinks)
        ctx.options = (spans, scale, window)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, log_sums, sinks = ctx.saved_tensors
        grads = compat.flash_attention_backward(grad.contiguous(), (q, k, v, y, log_sums), *ctx.options)
        sinks_grad = None
        if ctx.needs_input_grad[3]:
            sinks_grad = -((sinks[:, None] - log_sums).exp() * (grad.float() * y).sum(-1).T).sum(1)
        return *grads, sinks_grad, None, None, None


def _causal_mask(packing: Packing, queries: int, keys: int, window: int | None) -> Tensor:
    """[queries, keys], true where a query sees a key. The queries are the last of the keys' tokens."""
    shape = (queries, keys, window)
    if shape not in packing.masks:
        device = packing.key_bounds.device
        query_positions = torch.arange(keys - queries, keys, device=device)
        distance = query_positions[:, None] - torch.arange(keys, device=device)
        packing.masks[shape] = (distance >= 0) & (distance < (window or keys))
    return packing.masks[shape]


def _attend_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scale = scale or q.shape[-1] ** -0.5
    if softcap:  # No kernel of torch's has one.
        mask = _causal_mask(packing, len(q), len(k), window)
        scores = _by_head(q) @ _by_head(k).mT * scale
        weights = softmax(scores, mask, softcap, None if sinks is None else sinks[:, None])
        return (weights.to(v.dtype) @ _by_head(v))[0].transpose(0, 1)
    size = v.shape[-1]
    seen = None
    if sinks is not None:
        seen = F.pad(_causal_mask(packing, len(q), len(k), window), (1, 0), value=True)
        q, k, v = _with_sink_key(q, k, v, sinks.float() / scale)
    elif window or len(q) != len(k):
        seen = _causal_mask(packing, len(q), len(k), window)
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(
        _by_head(q), _by_head(k), _by_head(v), seen, is_causal=seen is None, scale=scale, enable_gqa=grouped
    )
    return out[0, ..., :size].transpose(0, 1)


def _by_head(tensor: Tensor) -> Tensor:
    """[1, heads, tokens, head size]"""
    return tensor.transpose(0, 1)[None]


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts the sink first among the keys, so that kernels which hold no scores can attend to it.

    Each head gets more numbers: 1 in the queries, 0 in the other keys. So q · sink is `products` [heads].
    """
    more = (0, _HEAD_ALIGNMENT)
    rounded = products.to(k.dtype)
    parts = torch.stack([rounded, (products - rounded).to(k.dtype)], -1)  # Two hold what 16 bits would lose.
    sink = F.pad(parts, (k.shape[-1], _HEAD_ALIGNMENT - 2))
    return F.pad(q, more, value=1), torch.cat([sink[None], F.pad(k, more)]), F.pad(v, (*more, 0, 0, 1, 0))


def softmax(scores: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None) -> Tensor:
    """The weights in fp32, from [sequences, heads, queries, keys]. `sinks` is [heads, queries or 1]."""
    keys = scores.shape[-1]
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.where(mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., :keys]

"""Causal attention over a packed row, in which no example sees another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from studio.engine import compat, hardware
from studio.engine.forward.batches import Packing

# A model with this attention takes `packing=`.
PACKED = "whetstone_packed"

_FLASH_HEAD_ALIGNMENT = 8
_LARGEST_FLASH_HEAD = 192
_LARGEST_FLASH_HEAD_BY_CAPABILITY = {(8, 0): 256, (9, 0): 256}


def uses_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if not hardware.is_modern_gpu(device) or dtype == torch.float32:
        return False
    largest = _LARGEST_FLASH_HEAD_BY_CAPABILITY.get(
        torch.cuda.get_device_capability(device), _LARGEST_FLASH_HEAD
    )
    return (
        head_size % _FLASH_HEAD_ALIGNMENT == 0
        and head_size <= largest
        and torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it.
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float | None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """All tensors are [tokens, heads, head size]. A token sees the last `window` tokens, itself included."""
    if packing.key_slots is not None:
        k = k.index_select(0, packing.key_slots)
        v = v.index_select(0, packing.key_slots)
    most_keys = max(packing.keys)
    if window and window >= most_keys:
        window = None
    if not softcap and v.shape == k.shape and uses_flash(q.device, q.dtype, q.shape[-1]):
        return compat.flash_attention(
            q, k, v, packing.query_bounds, packing.key_bounds, max(packing.queries), most_keys, scale, window
        )
    # Off the CPU, SDPA's fast kernels want a key head for each query head.
    if softcap or q.device.type != "cpu":
        k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    sequences = zip(q.split(packing.queries), k.split(packing.keys), v.split(packing.keys), strict=True)
    return torch.cat([_attend_one(*sequence, packing, scale, window, softcap) for sequence in sequences])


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
) -> Tensor:
    mask = None
    if window or softcap or len(q) != len(k):
        mask = _causal_mask(packing, len(q), len(k), window)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    if softcap and mask is not None:
        scale = scale or q.shape[-1] ** -0.5
        scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap
        out = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
    else:
        grouped = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
        )
    return out[0].transpose(0, 1)


def _interface(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """The form in which a transformers model calls its attention, with tensors [1, heads, tokens, head size]."""
    if attention_mask is not None:
        raise NotImplementedError("the model's attention has a mask of its own")
    if "sliding_window" not in options and getattr(getattr(module, "config", None), "sliding_window", None):
        raise NotImplementedError("the model keeps its sliding window in its mask alone")
    for name, value in options.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            raise NotImplementedError(f"the model's attention has a term of its own, {name}")
    window = cast("int | None", options.get("sliding_window"))
    # Under autocast, rotary embeddings can leave the queries and keys in fp32.
    q, k, v = (tensor[0].transpose(0, 1).to(v.dtype) for tensor in (q, k, v))
    return attend(q, k, v, packing, scaling, window, softcap)[None], None


AttentionInterface.register(PACKED, _interface)


@contextmanager
def using(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """Afterwards the model has its own attention again, with which it can generate."""
    previous = compat.attention_name(config)
    compat.set_attention_name(config, name)
    try:
        yield
    finally:
        compat.set_attention_name(config, previous)

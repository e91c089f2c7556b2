"""Causal attention over a joined row, in which no example sees another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from studio.engine import hardware
from studio.engine.forward.batches import Packing

_NAME = "whetstone_joined"


def uses_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return (
        hardware.is_modern_gpu(device)
        and dtype != torch.float32
        and head_size % 8 == 0
        and head_size <= (256 if torch.cuda.get_device_capability(device) in ((8, 0), (9, 0)) else 192)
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
        k, v = k.index_select(0, packing.key_slots), v.index_select(0, packing.key_slots)
    if window and window >= max(packing.keys):
        window = None
    if not softcap and v.shape == k.shape and uses_flash(q.device, q.dtype, q.shape[-1]):
        # With fewer queries than keys, flash attention lines up their ends, which is what sharing needs.
        limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        bounds = packing.query_bounds, packing.key_bounds, max(packing.queries), max(packing.keys)
        return torch.ops.aten._flash_attention_forward(
            q, k, v, *bounds, 0.0, True, False, scale=scale, **limits
        )[0]
    if (
        softcap or q.device.type != "cpu"
    ):  # Elsewhere, SDPA's fast kernels want a key head for each query head.
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    parts = zip(q.split(packing.queries), k.split(packing.keys), v.split(packing.keys), strict=True)
    return torch.cat([_attend_one(*part, packing, scale, window, softcap) for part in parts])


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
        key = (len(q), len(k), window)
        if key not in packing.masks:
            distance = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None] - torch.arange(
                len(k), device=q.device
            )
            packing.masks[key] = (distance >= 0) & (distance < (window or len(k)))
        mask = packing.masks[key]
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    if softcap and mask is not None:
        scores = torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / softcap)) * softcap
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
    mask: Tensor | None,
    *,
    packing: Packing,
    **options: Any,
) -> tuple[Tensor, None]:
    """The form in which a transformers model calls its attention."""
    config = getattr(module, "config", None)
    hidden_window = "sliding_window" not in options and getattr(config, "sliding_window", None)
    extras = [name for name, value in options.items() if torch.is_tensor(value) and value.is_floating_point()]
    if mask is not None or hidden_window or extras:
        raise NotImplementedError("its attention has a mask or bias of its own")
    # Under autocast, rotary embeddings can leave the queries and keys in fp32.
    q, k, v = (t[0].transpose(0, 1).to(v.dtype) for t in (q, k, v))
    out = attend(
        q, k, v, packing, options.get("scaling"), options.get("sliding_window"), options.get("softcap")
    )
    return out[None], None


AttentionInterface.register(_NAME, _interface)


@contextmanager
def packed(config: Any) -> Iterator[None]:
    """Within this, the model takes `layout=`. Outside, it is an ordinary model that can generate."""
    previous = config._attn_implementation_internal
    config._attn_implementation_internal = _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = previous

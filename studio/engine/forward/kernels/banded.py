"""Causal attention on a CPU, from a few large batched products.

torch's own kernel makes many small ones, and computes the masked half too. Here the sequences lie side by side, longest
first, and are cut into bands of queries. A band has all the sequences that reach it, and only the keys up to its end.

    forward     P = softmax(q kᵀ * scale + mask)        y = P v
    backward    dv = Pᵀ dy        dS = softmax'(dy vᵀ)        dq = dS k * scale        dk = dSᵀ q * scale

P is not kept. The scores are in fp32, since some families' are too large for 16 bits.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studio.engine import compat

MOST_KEYS = 2048  # Past this, a band's scores would take much memory.
_ALIGNMENT = 32  # tokens
_MOST_BANDS = 8  # Each has products of its own sizes, which oneDNN compiles.


class _Places:
    """Moves [tokens, key heads, ...] to the order of `slots`, and back. A slot of -1 is padding."""

    def __init__(self, slots: list[np.ndarray], key_heads: int) -> None:
        heads = np.arange(key_heads)[:, None]
        rows = np.concatenate([(part[:, None] * key_heads + heads).ravel() for part in slots])
        real = np.flatnonzero(rows >= 0)
        self._sources = torch.from_numpy(rows.clip(0))
        self._padding = torch.from_numpy(np.flatnonzero(rows < 0))
        self._targets = torch.from_numpy(real[rows[real].argsort()])

    def spread(self, x: Tensor) -> Tensor:
        spread = x.reshape(len(self._targets), -1).index_select(0, self._sources)
        return spread.index_fill_(0, self._padding, 0)

    def gather(self, x: Tensor, like: Tensor) -> Tensor:
        return x.view(len(self._sources), -1).index_select(0, self._targets).view(like.shape).to(like.dtype)


class _Bands:
    """A query lies at its key's position, so one mask serves every sequence."""

    def __init__(self, queries: tuple[int, ...], keys: tuple[int, ...], heads: int, key_heads: int) -> None:
        self.width = _ALIGNMENT * math.ceil(max(keys) / _MOST_BANDS / _ALIGNMENT)
        self.length = self.width * math.ceil(max(keys) / self.width)
        order = np.argsort(keys, kind="stable")[::-1]
        positions = np.arange(self.length)
        ends = np.array(keys)[order, None]

        def slots(counts: tuple[int, ...]) -> np.ndarray:
            real = (positions < ends) & (positions >= ends - np.array(counts)[order, None])
            return np.where(real, np.cumsum(counts)[order, None] - ends + positions, -1)

        starts = positions[:: self.width]
        reaching = (ends > starts).sum(0).tolist()
        bands = np.split(slots(queries), len(starts), axis=1)
        self.queries = _Places([band[:count] for band, count in zip(bands, reaching, strict=True)], key_heads)
        self.keys = _Places([slots(keys)], key_heads)
        self.batches = [count * key_heads for count in reaching]
        self.mask = torch.full((self.width,) * 2, -torch.inf).triu(1).repeat_interleave(heads // key_heads, 0)

    def of_queries(self, x: Tensor) -> Tensor:
        """[sum of batches, a band's queries for a key head, head size]"""
        return self.queries.spread(x).view(-1, len(self.mask), x.shape[-1])

    def of_keys(self, x: Tensor) -> Tensor:
        """[sequences * key heads, length, head size]"""
        return self.keys.spread(x).view(-1, self.length, x.shape[-1])

    def weights(self, q: Tensor, k: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Any, Tensor]]:
        """For each band: its place among the queries, its keys' place, and P."""
        first = 0
        for number, batch in enumerate(self.batches, 1):
            own = slice(first, first + batch)
            seen = (slice(batch), slice(number * self.width))
            scores = torch.bmm(q[own], k[seen].contiguous().mT)
            scores[..., -self.width :] += self.mask
            yield own, seen, torch.softmax(scores, -1, out=scores).to(dtype)
            first = own.stop


_bands = functools.lru_cache(maxsize=1)(_Bands)  # Every block asks for the same.


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], scale: float | None
) -> Tensor:
    """Of [tokens, heads, head size], which have each sequence's `queries` or `keys` in turn."""
    bands = _bands(tuple(queries), tuple(keys), q.shape[1], k.shape[1])
    with torch.autocast("cpu", enabled=False):
        return _Attend.apply(q, k, v, bands, scale or q.shape[-1] ** -0.5)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bands: _Bands, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.options = (bands, scale)
        queries = bands.of_queries(q)
        keys = bands.of_keys(k).float().mul_(scale)
        values = bands.of_keys(v)
        y = torch.empty_like(queries)
        for own, seen, weights in bands.weights(queries.float(), keys, v.dtype):
            torch.bmm(weights, values[seen], out=y[own])
        return bands.queries.gather(y, q)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        bands, scale = ctx.options
        queries, grad = bands.of_queries(q), bands.of_queries(grad)
        keys, values = bands.of_keys(k), bands.of_keys(v)
        q_grad = torch.empty_like(queries)
        k_grad, v_grad = torch.zeros(2, *keys.shape)
        for own, seen, weights in bands.weights(queries.float(), keys.float() * scale, v.dtype):
            v_grad[seen] += torch.bmm(weights.mT, grad[own])
            scores_grad = compat.softmax_backward(torch.bmm(grad[own], values[seen].contiguous().mT), weights)
            torch.bmm(scores_grad, keys[seen], out=q_grad[own])
            k_grad[seen] += torch.bmm(scores_grad.mT, queries[own])
        q_grad = bands.queries.gather(q_grad, q).mul_(scale)
        return q_grad, bands.keys.gather(k_grad, k).mul_(scale), bands.keys.gather(v_grad, v), None, None

"""The two kinds of pass over the cache: parts of prompts, and one new token for each running request."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine.forward import attention
from studio.engine.forward.batches import Packing, to_device
from studio.engine.forward.kernels import Ops
from studio.engine.forward.kernels.recurrent import scan_from
from studio.engine.forward.rows import Row
from studio.engine.forward.sequences import Sequences
from studio.engine.generate.batching import padded_batches
from studio.engine.generate.cache import Cache

# Without Triton, keys and values are copied side by side. So many tokens stay in a CPU's cache, or fill a GPU.
_GATHERED_TOKENS = {"cpu": 4096, "cuda": 65_536, "mps": 65_536}
_SPAN_STEP = 16  # tokens. A CPU compiles each new size of bf16 product.


class _CachedRow(Row):
    """`slots` has each sequence's. With `triton`, the kernels read and write the cache where it lies."""

    def __init__(self, cache: Cache, slots: Tensor, triton: bool) -> None:
        super().__init__()
        self._cache = cache
        self._slots = slots
        self._triton = triton
        self._turns = itertools.count()

    def scan(self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        """The states are [slots, heads, value width, key width]: Sᵀ, so that a sum over the keys reads neighbours."""
        states = self._cache.state(next(self._turns), (*v.shape[1:], k.shape[2]), torch.float32)
        if self._triton:
            from studio.engine.generate import triton_cached

            return triton_cached.scan(q, k, v, g, beta, states, self._slots, self._bounds)
        with torch.autocast(q.device.type, enabled=False):
            return self._scan(q, k, v, g, beta, states)

    @property
    def _bounds(self) -> Tensor | None:
        """[sequences + 1]: where each starts in the row. None if each has one token."""
        return None

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def _earlier_inputs(self, x: Tensor, weight: Tensor) -> Tensor:
        """[slots, taps - 1, width]: the last inputs of a convolution."""
        return self._cache.state(next(self._turns), (weight.shape[1] - 1, x.shape[1]), x.dtype)


class Part(NamedTuple):
    """The tokens of a prompt from `start` on. `places` are of all its tokens up to the part's end."""

    ids: np.ndarray
    start: int
    places: np.ndarray
    slot: int


class PromptRow(_CachedRow):
    """All of a layer's keys are written before any is read, so a part can follow a start that is in the same row."""

    def __init__(self, cache: Cache, parts: Sequence[Part], triton: bool) -> None:
        super().__init__(cache, to_device(np.array([part.slot for part in parts]), cache.device), triton)
        self._lengths = [len(part.ids) for part in parts]
        self.ids = self._joined([part.ids for part in parts])[None]
        self.positions = self._joined([np.arange(part.start, len(part.places)) for part in parts])[None]
        self._written = self._joined([part.places[part.start :] for part in parts])
        keys = [len(part.places) for part in parts]
        self._packing = Packing(
            queries=self._lengths,
            keys=keys,
            query_bounds=to_device(np.cumsum([0, *self._lengths], dtype=np.int32), cache.device),
            key_bounds=to_device(np.cumsum([0, *keys], dtype=np.int32), cache.device),
            key_slots=self._joined([part.places for part in parts]),
        )
        self.last_tokens = self._packing.query_bounds[1:] - 1
        self._extensions: dict[int, tuple[Tensor, Tensor, Tensor, Sequences]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, form: attention.Form) -> Tensor:
        keys, values = self._cache.keys_and_values(next(self._turns), k, v)
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        return attention.attend(q, keys, values, self._packing, *form)

    def convolve(self, ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """Each part gets its earlier inputs in front of it."""
        earlier = self._earlier_inputs(x, weight)
        order, own, last, sequences = self._extension(earlier.shape[1])
        extended = torch.cat([earlier[self._slots].flatten(0, 1), x]).index_select(0, order)
        earlier.index_copy_(0, self._slots, extended[last])
        return ops.convolve(extended, weight, bias, sequences, silu=silu).index_select(0, own)

    @property
    def _bounds(self) -> Tensor:
        return self._packing.query_bounds

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor
    ) -> Tensor:
        levels = self._sequences.levels
        slots = self._slots[to_device(levels.order, self._cache.device)]
        carried = states[slots]
        y = scan_from(carried.mT, q, k, v, g, beta, levels)
        states.index_copy_(0, slots, carried)
        return y

    @cached_property
    def _sequences(self) -> Sequences:
        return Sequences.apart(self._lengths, self._cache.device)

    def _extension(self, count: int) -> tuple[Tensor, Tensor, Tensor, Sequences]:
        """With `count` earlier inputs for each part: the order that puts them in front of it, and in the row so
        extended, the parts' own tokens, the last `count` of each, and its sequences."""
        if count not in self._extensions:
            parts = np.arange(len(self._lengths))
            owners = np.concatenate([parts.repeat(count), parts.repeat(self._lengths)])
            order = np.argsort(owners, kind="stable")
            lengths = [count + length for length in self._lengths]
            last = np.cumsum(lengths)[:, None] + np.arange(-count, 0)
            self._extensions[count] = (
                self._joined([order]),
                self._joined([np.flatnonzero(order >= len(parts) * count)]),
                self._joined([last]),
                Sequences.apart(lengths, self._cache.device),
            )
        return self._extensions[count]

    def _joined(self, parts: Sequence[np.ndarray]) -> Tensor:
        return to_device(np.concatenate(parts, dtype=np.int64), self._cache.device)


class StepRow(_CachedRow):
    """One token for each slot. Nothing here waits for the GPU, and nothing but `lengths` is read on the host.

    No sequence has more tokens than its entry in `lengths`, the new one included.
    """

    def __init__(
        self, cache: Cache, slots: Tensor, positions: Tensor, lengths: Sequence[int], triton: bool
    ) -> None:
        super().__init__(cache, slots, triton)
        self.follows_a_pass = True
        self._positions = positions
        self._lengths = lengths
        self._gathers: dict[tuple[int | None, int], list[tuple[slice, Tensor, Tensor]]] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, form: attention.Form) -> Tensor:
        keys, values = self._cache.keys_and_values(next(self._turns), k, v)
        if self._triton:
            from studio.engine.generate import triton_cached

            where = (self._cache.table, self._slots, self._positions, max(self._lengths))
            return triton_cached.attend(q, k, v, keys, values, *where, form)
        keys.index_copy_(0, self._written, k)
        values.index_copy_(0, self._written, v)
        # The query heads that share a key head stand in for its queries.
        queries = q.unflatten(1, (k.shape[1], -1))
        sinks = None if form.sinks is None else form.sinks.view(queries.shape[1:3])
        outputs = []
        for rows, places, mask in self._gather(form.window, k.shape[1]):
            scores = _scores(queries[rows], _at(keys, places)).mul_(form.scale or q.shape[2] ** -0.5)
            outputs.append(
                attention.softmax(scores, mask, form.softcap, sinks).to(v.dtype) @ _at(values, places)
            )
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1, 2)

    def convolve(self, ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        earlier = self._earlier_inputs(x, weight)
        if self._triton:
            from studio.engine.generate import triton_cached

            return triton_cached.convolve(x, weight, bias, earlier, self._slots, silu=silu)
        inputs = torch.cat([earlier.index_select(0, self._slots), x[:, None]], 1)
        earlier.index_copy_(0, self._slots, inputs[:, 1:])
        y = (inputs * weight.T.float()).sum(1)
        if bias is not None:
            y += bias
        return (F.silu(y) if silu else y).to(x.dtype)

    def _scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor
    ) -> Tensor:
        q, k = (one.float().repeat_interleave(v.shape[1] // k.shape[1], 1)[..., None] for one in (q, k))
        state = states.index_select(0, self._slots).mul_(g.exp()[..., None, None])
        update = v.float()[..., None]
        if beta is not None:
            update = (update - state @ k) * beta[..., None, None]
        states.index_copy_(0, self._slots, state.addcmul_(update, k.mT))
        return (state @ q).squeeze(3).to(v.dtype)

    @cached_property
    def _written(self) -> Tensor:
        return self._cache.table[self._slots, self._positions].long()

    def _gather(self, window: int | None, heads: int) -> list[tuple[slice, Tensor, Tensor]]:
        """Groups of neighbouring rows, each with its keys' places for `_at`, newest first, and which are real."""
        if (window, heads) not in self._gathers:
            device = self._cache.device
            spans = [length + -length % _SPAN_STEP for length in self._lengths]
            spans = [min(span, window or span) for span in spans]
            groups = self._gathers[window, heads] = []
            for group in padded_batches(range(len(spans)), spans.__getitem__, _GATHERED_TOKENS[device.type]):
                rows = slice(group[0], group[-1] + 1)
                positions = self._positions[rows, None] - torch.arange(max(spans[rows]), device=device)
                places = self._cache.table[self._slots[rows, None], positions.clamp_min(0)]
                by_head = places[:, None] * heads + torch.arange(heads, device=device)[:, None]
                groups.append((rows, by_head, (positions >= 0)[:, None, None]))
        return self._gathers[window, heads]


def _at(cached: Tensor, places: Tensor) -> Tensor:
    """[sequences, heads, tokens, head size], head by head in memory, as a batched product wants it."""
    return cached.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """q kᵀ in fp32: some models' scores are in the thousands. On a CPU, SDPA takes several times as long for so few
    queries, and a 16-bit product has no wider result. But a second one can give what the first rounded away."""
    queries = q.flatten(0, 1)
    keys = k.flatten(0, 1).mT
    if q.is_cpu and q.dtype == torch.bfloat16:
        rounded = torch.bmm(queries, keys)
        scores = rounded.float().add_(torch.baddbmm(rounded, queries, keys, beta=-1))
    elif q.is_cuda and q.dtype != torch.float32:
        scores = torch.bmm(queries, keys, out_dtype=torch.float32)
    else:
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.bmm(queries.float(), keys.float())
    return scores.unflatten(0, q.shape[:2])

"""Turns examples into tensors: one row without padding, or padded rows for models that need them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from studio.engine.model import placement
from studio.engine.text.tokens import EncodedExample, Tokens

# Sharing costs a copy of the keys and values, so it has to save this share of the tokens.
_WORTH_SHARING = 0.03
_WIDEST_LAUNCH_BOUND = 2048
_ROW_ALIGNMENT = 32  # tokens
_COARSE_STEPS = 32  # A coarse row's length is a multiple of the next power of two, over this.


@dataclass(frozen=True)
class Packing:
    """Where the sequences lie in a packed row.

    Tokens that a sequence has in common with the start of the one before (a system prompt, or the prompt of a
    pair) are in the row once. So a sequence has `queries` tokens of its own, and attends to `keys` tokens.
    """

    queries: list[int]
    keys: list[int]
    query_bounds: Tensor  # [sequences + 1]: the running sum of `queries`
    key_bounds: Tensor
    # Each sequence's keys in turn, as places in the row. None when nothing is shared.
    key_slots: Tensor | None
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)  # reused by every layer


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [1, tokens] if packed, otherwise [sequences, longest]
    positions: Tensor
    packing: Packing | None  # None for padded rows
    mask: Tensor | None  # of padded rows
    picks: Tensor  # for each labelled token, the place in the flattened batch that predicts it
    targets: Tensor  # the labelled tokens
    owners: Tensor  # the number of the sequence that each is in
    counts: Tensor  # labelled tokens in each sequence
    sequences: int
    tokens: int

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.sequences).index_add(0, self.owners, values)


def labelled(examples: Sequence[EncodedExample]) -> int:
    return sum(int(np.count_nonzero(sequence.trained[1:])) for example in examples for sequence in example)


def group(lengths: Sequence[int], max_tokens: int, *, padded: bool = False) -> list[list[int]]:
    """Splits places in `lengths` into few groups of at most `max_tokens`; a longer example stands alone."""
    order = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    groups: list[list[int]] = []
    if padded:
        for i in order:
            if not groups or lengths[groups[-1][0]] * (len(groups[-1]) + 1) > max_tokens:
                groups.append([])
            groups[-1].append(i)
        return groups
    # Even groups, since a small remainder would leave the device idle.
    groups = [[] for _ in range(min(len(lengths), math.ceil(sum(lengths) / max_tokens)))]
    loads = [(0, number) for number in range(len(groups))]
    for i in order:
        lightest, _ = loads[0]
        if lightest and lightest + lengths[i] > max_tokens:
            heapq.heappush(loads, (0, len(groups)))
            groups.append([])
        load, number = loads[0]
        groups[number].append(i)
        heapq.heapreplace(loads, (load + lengths[i], number))
    return [sorted(members) for members in groups if members]


def split(examples: Sequence[EncodedExample], max_tokens: int) -> list[list[EncodedExample]]:
    lengths = [sum(map(len, example)) for example in examples]
    return [[examples[i] for i in members] for members in group(lengths, max_tokens)]


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    # From pinned memory the copy doesn't wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def common_start(a: np.ndarray, b: np.ndarray) -> int:
    """Leaves `b` at least one token of its own."""
    length = min(len(a), len(b) - 1)
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def shared_starts(rows: Sequence[np.ndarray]) -> list[int]:
    """How many tokens each sequence takes from the one before."""
    shared = [0, *map(common_start, rows, rows[1:])]
    return shared if sum(shared) >= _WORTH_SHARING * sum(map(len, rows)) else [0] * len(rows)


def is_launch_bound(device: torch.device, width: int) -> bool:
    """Whether a fast GPU finishes this model's products about as quickly as the processor can launch them.

    cuBLAS plans each new size of product afresh, so then a few wasted rows cost less than a new size does.
    """
    return device.type == "cuda" and width <= _WIDEST_LAUNCH_BOUND


def _filler(tokens: int, coarse: bool) -> int:
    """Unlabelled tokens that round a row up: by about 2% if `coarse`, otherwise just to align it."""
    step = 2 ** tokens.bit_length() // _COARSE_STEPS if coarse else 0
    return -tokens % max(_ROW_ALIGNMENT, step)


def _send(parts: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return to_device(np.concatenate(parts, dtype=np.int64), device)


def _send_ids(rows: np.ndarray, device: torch.device) -> Tensor:
    rows = rows.astype(np.int64)
    return placement.with_host_copy(to_device(rows, device), torch.from_numpy(rows))


class _Rows(NamedTuple):
    ids: Tensor
    positions: Tensor
    slots: list[np.ndarray]  # for each sequence, its tokens' places in the flattened `ids`
    packing: Packing | None = None
    mask: Tensor | None = None


def _packed(inputs: list[np.ndarray], device: torch.device, coarse: bool) -> _Rows:
    shared = shared_starts(inputs)
    filler = _filler(sum(map(len, inputs)) - sum(shared), coarse) if device.type == "cuda" else 0
    if filler:
        inputs = [*inputs, np.zeros(filler, int)]
        shared = [*shared, 0]
    keys = [len(ids) for ids in inputs]
    queries = [length - start for length, start in zip(keys, shared, strict=True)]
    query_bounds = np.cumsum([0, *queries], dtype=np.int32)
    key_bounds = np.cumsum([0, *keys], dtype=np.int32)
    slots = [np.arange(query_bounds[1])]
    for n in range(1, len(inputs)):
        own = np.arange(query_bounds[n], query_bounds[n + 1])
        slots.append(np.concatenate([slots[-1][: shared[n]], own]))
    packing = Packing(
        queries=queries,
        keys=keys,
        query_bounds=to_device(query_bounds, device),
        key_bounds=to_device(key_bounds, device),
        key_slots=_send(slots, device) if any(shared) else None,
    )
    row = np.concatenate([ids[start:] for ids, start in zip(inputs, shared, strict=True)])
    ids = _send_ids(row[None], device)
    positions = _send([np.arange(start, end) for start, end in zip(shared, keys, strict=True)], device)
    return _Rows(ids, positions[None], slots, packing=packing)


def _padded(inputs: list[np.ndarray], device: torch.device) -> _Rows:
    longest = max(map(len, inputs))
    ids = _send_ids(np.stack([np.pad(row, (0, longest - len(row))) for row in inputs]), device)
    positions = torch.arange(longest, device=device).expand_as(ids)
    slots = [n * longest + np.arange(len(row)) for n, row in enumerate(inputs)]
    mask = _send([(np.arange(longest) < len(row))[None] for row in inputs], device)
    return _Rows(ids, positions, slots, mask=mask)


def collate(
    examples: Sequence[EncodedExample], device: torch.device, *, packed: bool, coarse: bool = False
) -> Batch:
    sequences: list[Tokens] = [sequence for example in examples for sequence in example]
    predictors = [np.flatnonzero(sequence.trained[1:]) for sequence in sequences]
    inputs = []
    targets = []
    for sequence, places in zip(sequences, predictors, strict=True):
        # Nothing after the last place that predicts a labelled token can affect the loss.
        end = places[-1] + 1 if len(places) else 1
        inputs.append(np.asarray(sequence.ids[:end]))
        targets.append(sequence.ids[places + 1])
    rows = _packed(inputs, device, coarse) if packed else _padded(inputs, device)
    # The filler has slots and no predictors.
    picks = [slots[places] for slots, places in zip(rows.slots, predictors, strict=False)]
    counts = np.array([len(places) for places in predictors])
    return Batch(
        ids=rows.ids,
        positions=rows.positions,
        packing=rows.packing,
        mask=rows.mask,
        picks=_send(picks, device),
        targets=_send(targets, device),
        owners=_send([np.repeat(np.arange(len(sequences)), counts)], device),
        counts=_send([counts], device),
        sequences=len(sequences),
        tokens=sum(map(len, sequences)),
    )

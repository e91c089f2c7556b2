"""Turns examples into tensors: one row without padding, or padded rows for models that need them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from studio.engine.text.tokens import EncodedExample, Tokens

# Sharing costs a copy of the keys and values, so it has to save this share of the tokens.
_WORTH_SHARING = 0.03


@dataclass(frozen=True)
class Packing:
    """Where the sequences lie in a joined row.

    Tokens that a sequence has in common with the start of the one before (a system prompt, or the prompt of a
    pair) are in the row once. So a sequence has `queries` tokens of its own, and attends to `keys` tokens.
    """

    queries: list[int]
    keys: list[int]
    query_bounds: Tensor
    key_bounds: Tensor
    key_slots: (
        Tensor | None
    )  # each sequence's keys in turn, as places in the row; None when nothing is shared
    masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)  # reused by every layer


@dataclass(frozen=True)
class Batch:
    ids: Tensor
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


def labelled(items: Sequence[EncodedExample]) -> int:
    return sum(int(np.count_nonzero(sequence.trained[1:])) for item in items for sequence in item)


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
        if loads[0][0] and loads[0][0] + lengths[i] > max_tokens:
            heapq.heappush(loads, (0, len(groups)))
            groups.append([])
        load, number = loads[0]
        groups[number].append(i)
        heapq.heapreplace(loads, (load + lengths[i], number))
    return [sorted(members) for members in groups if members]


def split(items: Sequence[EncodedExample], max_tokens: int) -> list[list[EncodedExample]]:
    return [
        [items[i] for i in members] for members in group([sum(map(len, item)) for item in items], max_tokens)
    ]


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    # From pinned memory the copy doesn't wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _common_start(a: np.ndarray, b: np.ndarray) -> int:
    """Leaves `b` at least one token of its own."""
    length = min(len(a), len(b) - 1)
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def shared_starts(rows: Sequence[np.ndarray]) -> list[int]:
    """How many tokens each sequence takes from the one before."""
    shared = [0, *map(_common_start, rows, rows[1:])]
    return shared if sum(shared) >= _WORTH_SHARING * sum(map(len, rows)) else [0] * len(rows)


def is_launch_bound(device: torch.device, width: int) -> bool:
    """Whether a fast GPU finishes this model's products about as quickly as the processor can launch them.

    cuBLAS plans each new size of product afresh, so then a few wasted rows cost less than a new size does.
    """
    return device.type == "cuda" and width <= 2048


def _filler(tokens: int, coarse: bool) -> int:
    """Unlabelled tokens that round a row up: by about 2% if `coarse`, otherwise just to align it."""
    return -tokens % max(32, 2 ** tokens.bit_length() // 32 if coarse else 0)


def collate(
    items: Sequence[EncodedExample], device: torch.device, *, packed: bool, coarse: bool = False
) -> Batch:
    sequences: list[Tokens] = [sequence for item in items for sequence in item]
    predictors = [np.flatnonzero(sequence.trained[1:]) for sequence in sequences]
    # Nothing after the last place that predicts a labelled token can affect the loss.
    inputs = [
        np.asarray(s.ids[: p[-1] + 1 if len(p) else 1]) for s, p in zip(sequences, predictors, strict=True)
    ]
    lengths = [len(ids) for ids in inputs]

    def send(parts: Sequence[np.ndarray]) -> Tensor:
        return to_device(np.concatenate(parts, dtype=np.int64), device)

    packing = mask = None
    if packed:
        shared = shared_starts(inputs)
        if device.type == "cuda" and (filler := _filler(sum(lengths) - sum(shared), coarse)):
            inputs, lengths, shared = [*inputs, np.zeros(filler, int)], [*lengths, filler], [*shared, 0]
        own = [length - start for length, start in zip(lengths, shared, strict=True)]
        bounds = np.cumsum([0, *own], dtype=np.int32)
        slots = [np.arange(bounds[1])]
        for n in range(1, len(inputs)):
            slots.append(np.concatenate([slots[-1][: shared[n]], np.arange(bounds[n], bounds[n + 1])]))
        ids = send([row[start:] for row, start in zip(inputs, shared, strict=True)])[None]
        positions = send([np.arange(start, end) for start, end in zip(shared, lengths, strict=True)])[None]
        key_bounds = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
        packing = Packing(
            own, lengths, to_device(bounds, device), key_bounds, send(slots) if any(shared) else None
        )
    else:
        width = max(lengths)
        slots = [n * width + np.arange(length) for n, length in enumerate(lengths)]
        ids = send([np.pad(row, (0, width - len(row)))[None] for row in inputs])
        positions = torch.arange(width, device=device).expand_as(ids)
        mask = send([(np.arange(width) < length)[None] for length in lengths])
    counts = np.array([len(places) for places in predictors])
    return Batch(
        ids=ids,
        positions=positions,
        packing=packing,
        mask=mask,
        picks=send([row[places] for row, places in zip(slots, predictors, strict=False)]),
        targets=send([s.ids[places + 1] for s, places in zip(sequences, predictors, strict=True)]),
        owners=send([np.repeat(np.arange(len(sequences)), counts)]),
        counts=send([counts]),
        sequences=len(sequences),
        tokens=sum(map(len, sequences)),
    )

"""The sequences of a packed row as a recurrent layer needs them: each one whole, and cut into chunks.

Attention can read a shared start where it lies. A state has to run through it, so here each sequence has its own copy.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from studio.engine.forward.batches import Packing, to_device
from studio.planning.kernels import CHUNK


class Levels(NamedTuple):
    """Every sequence's first chunk, then every second one, and so on. Longer sequences come first in each level."""

    sizes: list[int]  # chunks in each level
    order: np.ndarray  # the sequences, longest first
    tokens: Tensor  # [chunks, CHUNK]: places in the row. Where a chunk is short, the place just past the row.
    places: Tensor  # [tokens]: where each token is in the flattened `tokens`


class Sequences:
    """Each table is made on first use, and then serves every layer."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._lengths = np.array(packing.keys)
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._chunk_counts = -(-self._lengths // CHUNK)

    @classmethod
    def apart(cls, lengths: list[int], device: torch.device) -> "Sequences":
        """Of a row in which nothing is shared."""
        bounds = to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
        return cls(Packing(lengths, lengths, bounds, bounds, None))

    def whole(self, x: Tensor) -> Tensor:
        """From the packed row to one in which nothing is shared. The other tables describe that one."""
        slots = self._packing.key_slots
        return x if slots is None else x.index_select(0, slots)

    def packed(self, x: Tensor) -> Tensor:
        """The inverse of `whole`."""
        return x if self._packing.key_slots is None else x.index_select(0, self._own_tokens)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: how many tokens of its sequence come before each."""
        return self._send(_counted(self._lengths))

    @cached_property
    def chunk_bounds(self) -> Tensor:
        """[chunks + 1]: where each chunk starts. No chunk spans two sequences."""
        starts = np.flatnonzero(_counted(self._lengths) % CHUNK == 0)
        return self._send(np.append(starts, self._lengths.sum()))

    @cached_property
    def first_chunks(self) -> Tensor:
        """[sequences + 1]: the number of each sequence's first chunk."""
        return self._send(np.cumsum([0, *self._chunk_counts]))

    @cached_property
    def levels(self) -> Levels:
        longest_first = np.argsort(-self._lengths, kind="stable")
        sizes = [int((self._chunk_counts > level).sum()) for level in range(self._chunk_counts.max())]
        owners = longest_first[_counted(np.array(sizes))][:, None]
        positions = np.repeat(np.arange(len(sizes)), sizes)[:, None] * CHUNK + np.arange(CHUNK)
        total = self._lengths.sum()
        tokens = np.where(positions < self._lengths[owners], self._starts[owners] + positions, total)
        return Levels(
            sizes, longest_first, self._send(tokens), self._send(np.argsort(tokens, axis=None)[:total])
        )

    @cached_property
    def _own_tokens(self) -> Tensor:
        shared = np.repeat(self._lengths - self._packing.queries, self._lengths)
        return self._send(np.flatnonzero(_counted(self._lengths) >= shared))

    def _send(self, values: np.ndarray) -> Tensor:
        return to_device(values.astype(np.int64), self._packing.key_bounds.device)


def _counted(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)

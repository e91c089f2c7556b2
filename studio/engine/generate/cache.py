"""What the layers remember of the tokens so far.

A token's keys and values lie at a *place*, and a request's recurrent states in a *slot*. `table` lists each slot's
places in order, so a request's tokens can lie anywhere, and two requests can hold the same ones.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from studio.engine.forward.batches import to_device

SCRATCH = 0  # a place and a slot, for rows that only fill a batch
BLANK = 1  # the slot whose states are those before any token
_NARROWEST_TABLE = 1024


class Pool:
    """Tensors whose rows are lent out by number, to any number of holders. The first `reserved` never are."""

    def __init__(self, device: torch.device, reserved: int) -> None:
        self.tensors: list[Tensor] = []
        self._device = device
        self._holders = np.ones(reserved, np.int32)
        self._free: list[int] = []

    @property
    def size(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def row_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self.tensors)

    def add_tensor(self, row_shape: Sequence[int], dtype: torch.dtype) -> int:
        self.tensors.append(torch.zeros(self.size, *row_shape, dtype=dtype, device=self._device))
        return len(self.tensors) - 1

    def grow(self, count: int) -> None:
        """A tensor at a time, so that only one is ever held twice."""
        size = self.size
        for number, tensor in enumerate(self.tensors):
            grown = tensor.new_empty(size + count, *tensor.shape[1:])
            grown[:size] = tensor[:size]
            self.tensors[number] = grown
        self._holders = np.pad(self._holders, (0, count))
        self._free[:0] = range(size + count - 1, size - 1, -1)

    def take(self, count: int) -> np.ndarray:
        return self.hold(np.array([self._free.pop() for _ in range(count)], np.int64))

    def hold(self, rows: np.ndarray) -> np.ndarray:
        self._holders[rows] += 1
        return rows

    def release(self, rows: np.ndarray) -> None:
        self._holders[rows] -= 1
        self._free += rows[self._holders[rows] == 0][::-1].tolist()


class Cache:
    """It learns the layers' shapes from a first pass. A layer is known by its turn within a pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.places = Pool(device, reserved=SCRATCH + 1)
        self.slots = Pool(device, reserved=BLANK + 1)
        self.table = torch.zeros(self.slots.size, _NARROWEST_TABLE, dtype=torch.int32, device=device)
        self._numbers: list[int] = []  # for each turn, that of its first tensor in its pool
        self._first_keys: list[tuple[Tensor, Tensor, int]] = []

    @property
    def has_states(self) -> bool:
        return bool(self.slots.tensors)

    @property
    def bytes(self) -> int:
        return sum(pool.size * pool.row_bytes for pool in (self.places, self.slots))

    @property
    def layout(self) -> tuple[int, ...]:
        """It changes whenever a tensor is replaced."""
        return self.places.size, self.slots.size, *self.table.shape

    def keys_and_values(self, turn: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Each [places, heads, head size]. In Gemma's E models, later layers have an earlier one's."""
        if turn == len(self._numbers):
            self._numbers.append(self._tensors_for(k, v))
        number = self._numbers[turn]
        return self.places.tensors[number], self.places.tensors[number + 1]

    def state(self, turn: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[slots, *shape]"""
        if turn == len(self._numbers):
            self._numbers.append(self.slots.add_tensor(shape, dtype))
        return self.slots.tensors[self._numbers[turn]]

    def list_places(self, slot: int, places: np.ndarray) -> None:
        slots, width = self.table.shape
        wider = max(width, 1 << (len(places) - 1).bit_length())
        if slots < self.slots.size or width < wider:
            self.table = torch.nn.functional.pad(self.table, (0, wider - width, 0, self.slots.size - slots))
        self.table[slot, : len(places)] = to_device(places.astype(np.int32), self.device)

    def copy_states(self, sources: Iterable[int], targets: Iterable[int]) -> None:
        source, target = to_device(np.array([list(sources), list(targets)], np.int64), self.device)
        for tensor in self.slots.tensors:
            tensor.index_copy_(0, target, tensor.index_select(0, source))

    def _tensors_for(self, k: Tensor, v: Tensor) -> int:
        for keys, values, number in self._first_keys:
            if (keys.data_ptr(), values.data_ptr()) == (k.data_ptr(), v.data_ptr()):
                return number
        number = self.places.add_tensor(k.shape[1:], k.dtype)
        self.places.add_tensor(v.shape[1:], v.dtype)
        self._first_keys.append((k, v, number))
        return number

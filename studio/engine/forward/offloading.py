"""Keeps the inputs of checkpointed blocks in RAM between the forward and the backward pass."""

from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from studio.engine.model.parked import Parked

_Saved = tuple[Tensor, int | None]  # with its place among those in RAM


class OffloadedInputs:
    """For one pass. Each input leaves while its block computes, and returns while the block after it goes backward."""

    def __init__(self) -> None:
        self._parked: list[Parked] = []

    def saving(self, hidden: object) -> AbstractContextManager[None]:
        """For the checkpoint of the block that reads `hidden`. Its other inputs serve every block, and stay."""
        # Autograd keeps the hooks, and must not keep `hidden` with them.
        return torch.autograd.graph.saved_tensors_hooks(partial(self._pack, {id(hidden)}), self._unpack)

    def _pack(self, wanted: set[int], tensor: Tensor) -> _Saved:
        if id(tensor) not in wanted:
            return tensor.detach(), None
        wanted.clear()
        if self._parked:
            self._parked[-1].release()
        own = tensor.detach().clone()  # The model may read the original again.
        self._parked.append(Parked([own.untyped_storage()], own.device))
        return own, len(self._parked) - 1

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor, place = saved
        if place is None:
            return tensor
        while len(self._parked) > place + 1:
            self._parked.pop().release()
        self._parked[place].fetch()
        if place:
            self._parked[place - 1].fetch()
        self._parked[place].wait()
        return tensor

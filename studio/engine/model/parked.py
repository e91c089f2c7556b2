"""Tensors that wait in RAM. Their storage is emptied and filled again, so every view of them stays valid.

On a GPU the copies run beside the computation, on a stream for each direction. Memory is only ever taken and given
back on the computing stream, which first waits for any copy in flight. So the allocator can reuse it at once.
"""

import functools
import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from studio import devices

# torch rounds pinned memory up to a power of two. Pages waste little of it, and serve again for rows of any length.
_PAGE_BYTES = 2**23


def spare_ram(device: torch.device) -> int:
    """What tensors that leave the device can take. None leave one that shares the computer's memory."""
    is_apart = device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated
    return devices.spare_ram() if is_apart else 0


class Parked:
    """Copies the storages to RAM. They must not change afterwards."""

    def __init__(self, storages: Iterable[UntypedStorage], device: torch.device) -> None:
        self._copying: torch.cuda.Event | None = None
        self._device = device
        self.sizes = {storage: storage.nbytes() for storage in storages}
        self.is_filled = True
        with torch.inference_mode(False):  # A tensor from that mode could not be written outside it.
            empty = functools.partial(torch.empty, dtype=torch.uint8)
            wholes = (empty(0, device=device).set_(storage) for storage in self.sizes)
            self._pieces = [piece for whole in wholes for piece in whole.split(_PAGE_BYTES)]
            pinned = device.type == "cuda"
            self._pages = [empty(len(piece), device="cpu", pin_memory=pinned) for piece in self._pieces]
        self._copy(self._pages, self._pieces, "out")

    def release(self) -> None:
        """Gives their memory on the device back."""
        self.wait()
        self.is_filled = False
        for storage in self.sizes:
            storage.resize_(0)

    def fetch(self) -> None:
        """Begins to fill them. Call `wait` before they are used."""
        if self.is_filled:
            return
        try:
            for storage, size in self.sizes.items():
                storage.resize_(size)
        except RuntimeError:  # Memory ran out, and the next attempt needs what the first storages took.
            self.release()
            raise
        self._copy(self._pieces, self._pages, "in")
        self.is_filled = True

    def wait(self) -> None:
        """It is the GPU that waits, not the processor."""
        if self._copying:
            torch.cuda.current_stream(self._device).wait_event(self._copying)
            self._copying = None

    def __del__(self) -> None:
        """After a pass that was abandoned, a copy might still be writing into the memory that is now freed."""
        if not sys.is_finalizing():
            self.wait()

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], direction: str) -> None:
        stream = _stream(self._device, direction) if self._device.type == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copying = stream.record_event() if stream else None


@functools.cache
def _stream(device: torch.device, _direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

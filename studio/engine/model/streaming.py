"""Frozen blocks whose matrices stay in RAM, and reach the device just before they are needed.

Hooks on the blocks do it, forward and backward, so it serves every path through a model. Adapters, norms and biases
stay on the device. Outside its block's pass a streamed matrix has a shape and no numbers: code that reads one there
runs within `on_demand` or `each`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from studio.engine import compat
from studio.engine.model import experts, placement
from studio.engine.model.layers import CausalLM, blocks, device_of
from studio.engine.model.packed import stored_tensors
from studio.engine.model.parked import Parked
from studio.planning.offloading import BLOCKS_AT_ONCE, streamed_blocks

_STREAM = "block_stream"
_STEPS_TO_ALL = 8  # in which all the blocks come to stream, as memory keeps running out
# What can be asked of a tensor that has no numbers. Properties are too, but for the transposes.
_ONLY_DESCRIBES = {"__get__", "__set__", "detach", "dim", "element_size", "numel", "requires_grad_", "size"}
_TRANSPOSES = (Tensor.T, Tensor.mT)


def stream(model: CausalLM, count: int) -> None:
    """Makes at least `count` of the blocks stream. Those that were loaded on the host pass over the device one by one."""
    layers = blocks(model)
    for number in streamed_blocks(count, len(layers)):
        found: _BlockStream = vars(layers).setdefault(_STREAM, _BlockStream(device_of(model)))
        if number not in found.parked:
            found.add(layers, number)


def count(model: CausalLM) -> int:
    """How many of its blocks stream."""
    found = _stream_of(model)
    return len(found.parked) if found else 0


def stream_more(model: CausalLM, ram: int) -> bool:
    """For when memory has run out. False if all the blocks stream already, or `ram` would not hold any more."""
    layers = blocks(model)
    before = count(model)
    after = max(before, BLOCKS_AT_ONCE) + math.ceil(len(layers) / _STEPS_TO_ALL)
    added = set(streamed_blocks(after, len(layers))) - set(streamed_blocks(before, len(layers)))
    if not 0 < sum(storage.nbytes() for number in added for storage in _storages(layers, number)) <= ram:
        return False
    stream(model, after)
    return True


def each(layers: nn.ModuleList) -> Iterator[nn.Module]:
    """Each block in turn, with its weights at hand. They may be given other storage, such as a stack's."""
    found = _stream_of(layers)
    for number, block in enumerate(layers):
        if not found or number not in found.parked:
            yield block
            continue
        found.enter(number)
        try:
            yield block
        finally:
            found.park(layers, number)


def on_demand(model: CausalLM) -> AbstractContextManager[object]:
    """Fetches a block when one of its weights is read, as PEFT's are for DoRA. Not for writing them, nor for a pass."""
    found = _stream_of(model)
    return _OnDemand(found) if found else nullcontext()


class _BlockStream:
    """It holds no module: with the hooks that would be a cycle, which keeps a model in memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.parked: dict[int, Parked] = {}  # by the block's number

    def add(self, layers: nn.ModuleList, number: int) -> None:
        block = layers[number]
        placement.move(block, self._device)
        for tensor in _matrices(block):
            if not tensor.untyped_storage().resizable():  # It is mapped from a file.
                tensor.data = tensor.data.clone()
        self.park(layers, number)
        block.register_forward_pre_hook(partial(self._before_forward, number))
        block.register_forward_hook(partial(self._after_forward, number))

    def park(self, layers: nn.ModuleList, number: int) -> None:
        storages = _storages(layers, number)
        if number not in self.parked or self.parked[number].sizes.keys() != set(storages):
            self.parked[number] = Parked(storages, self._device)
        self.parked[number].release()

    def enter(self, number: int, following: int | None = None) -> None:
        """Readies one block, and sends for the one `following`."""
        for other, parked in self.parked.items():
            if parked.is_filled and other not in (number, following):
                parked.release()
        self.parked[number].fetch()
        if following is not None:
            self.parked[following].fetch()
        self.parked[number].wait()

    def _before_forward(self, number: int, _block: nn.Module, _args: object) -> None:
        # After the last block comes the backward pass, or else the first block again.
        self.enter(number, self._following(number, turns=torch.is_grad_enabled()))

    def _after_forward(self, number: int, _block: nn.Module, _args: object, output: object) -> None:
        """Autograd goes through its steps in reverse order, so it has left the later blocks when it reaches these."""
        for tensor in output if isinstance(output, (tuple, list)) else [output]:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(partial(self._before_backward, number))

    def _before_backward(self, number: int, _grad: Tensor) -> None:
        self.enter(number, self._following(number, backward=True, turns=True))

    def _following(self, number: int, *, backward: bool = False, turns: bool) -> int:
        order = sorted(self.parked, reverse=backward)
        place = order.index(number)
        if place + 1 < len(order):
            return order[place + 1]
        return order[place - 1] if turns else order[0]


class _OnDemand(TorchFunctionMode):
    def __init__(self, found: _BlockStream) -> None:
        super().__init__()
        self._stream = found
        self._owners = {storage: number for number, one in found.parked.items() for storage in one.sizes}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (
            getattr(func, "__name__", "") not in _ONLY_DESCRIBES
            or getattr(func, "__self__", 0) in _TRANSPOSES
        ):
            for tensor in _tensors_in([*args, *kwargs.values()]):
                number = self._owners.get(tensor.untyped_storage())
                if number is not None:
                    self._stream.enter(number)
        return func(*args, **kwargs)


def _tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from _tensors_in(value)


def _stream_of(owner: nn.Module) -> _BlockStream | None:
    """It is kept on the list of blocks."""
    return next((vars(module)[_STREAM] for module in owner.modules() if _STREAM in vars(module)), None)


def _matrices(block: nn.Module) -> Iterator[Tensor]:
    """What holds the block's linear layers and experts, with their scales. Nothing of an adapter."""
    for name, module in block.named_modules():
        if "lora_" in name or "modules_to_save" in name:
            continue
        if isinstance(module, (nn.Linear, Conv1D)):
            yield from (module.weight, *compat.quantized_scales(module.weight))
        elif compat.is_experts(module):
            for stack in experts.stack_names(module):
                yield from stored_tensors(module, stack)


def _storages(layers: nn.ModuleList, number: int) -> list[UntypedStorage]:
    """Those of one block's matrices. One that several blocks use stays on the device."""
    users: Counter[Tensor] = Counter(weight for block in layers for weight in block.parameters())
    own = (tensor for tensor in _matrices(layers[number]) if users[tensor] < 2)
    return list(dict.fromkeys(tensor.untyped_storage() for tensor in own))

"""Passes a long row through a feed-forward layer in tiles, forward and backward. Such a layer treats each token alone.

Only its inputs are kept, and each tile runs again just before its own backward pass. A checkpointed block would run
the layer again anyway, so that costs no more products.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from studio.engine import compat
from studio.engine.forward.forwards import Forward
from studio.engine.model.recomputing import is_checkpointed
from studio.planning import offloading

Layer = Callable[..., Tensor]
_TOKENS = -2  # the axis that is cut


def is_long(tokens: int) -> bool:
    return tokens > offloading.TILE_TOKENS


def tiled(
    layer: Layer, inputs: Sequence[Tensor], parameters: Sequence[Tensor], *, again: Layer | None = None
) -> Tensor:
    """`layer(*inputs)`, which has the shape of the first. Each input is [..., tokens, width].

    `again` can stand in for `layer` in the backward pass, which doesn't read its result.
    """
    tokens = inputs[0].shape[:-1].numel()
    keeps_all = torch.is_grad_enabled() and not is_checkpointed()
    if keeps_all or not is_long(tokens):
        return layer(*inputs)
    size = max(1, offloading.tile_tokens(tokens) * inputs[0].shape[_TOKENS] // tokens)
    if not torch.is_grad_enabled():
        return _in_tiles(layer, inputs, size)
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    rerun = _Rerun.of(again or layer, size, trained, inputs[0].device)
    # The inputs are saved first, since a checkpointed block runs again only until its last tensor is saved.
    zeros = _Backward.apply(rerun, *inputs, *trained)
    with torch.no_grad():
        y = _in_tiles(layer, inputs, size)
    return y.add_(zeros)


def own_layers(block: nn.Module) -> Iterator[nn.Module]:
    """Those of a transformers block that can take tiles: its MLPs and its routed experts. A router sees the whole row,
    as its loss does."""
    for name, child in block.named_children():
        has_experts = any(map(compat.is_experts, child.modules()))
        kind = type(child)
        is_mlp = kind.__name__.endswith("MLP") and kind.__module__.startswith("transformers.models.")
        mixes = any(hasattr(one, "experts") or isinstance(one, nn.Conv1d) for one in child.modules())
        if (name == "experts" and has_experts) or (is_mlp and not mixes):
            yield child
        else:
            yield from own_layers(child)


def forward_of(module: nn.Module) -> Forward:
    """For one of `own_layers`."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> object:
        if not args or not all(isinstance(one, Tensor) for one in args) or kwargs:
            return own(*args, **kwargs)
        return tiled(own, args, list(module.parameters()))

    return forward


def _in_tiles(layer: Layer, inputs: Sequence[Tensor], size: int) -> Tensor:
    tiles = zip(*(one.split(size, _TOKENS) for one in inputs), strict=True)
    return torch.cat([layer(*tile) for tile in tiles], _TOKENS)


@dataclass(frozen=True)
class _Rerun:
    """What it takes to run the tiles again just as they ran: with the same precision, fusion and draws of dropout."""

    layer: Layer
    size: int
    parameters: Sequence[Tensor]
    device: torch.device
    autocast: Callable[[], torch.autocast]
    random_state: Tensor

    @classmethod
    def of(cls, layer: Layer, size: int, parameters: Sequence[Tensor], device: torch.device) -> "_Rerun":
        kind = device.type
        options = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        autocast = partial(torch.autocast, *options, cache_enabled=False)
        in_context = partial(contextvars.copy_context().run, layer)
        return cls(in_context, size, parameters, device, autocast, _random(device).get_rng_state())

    def gradients(self, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        """Of the inputs, and then of the parameters."""
        input_grads = [torch.empty_like(one) if one.requires_grad else None for one in inputs]
        sums = [torch.zeros_like(parameter) for parameter in self.parameters]
        with self._as_drawn():
            for start in range(0, grad.shape[_TOKENS], self.size):
                tile = (..., slice(start, start + self.size), slice(None))
                leaves = [one.detach()[tile].requires_grad_(one.requires_grad) for one in inputs]
                with torch.enable_grad(), self.autocast():
                    y = self.layer(*leaves)
                wanted = [*(leaf for leaf in leaves if leaf.requires_grad), *self.parameters]
                found = iter(torch.autograd.grad(y, wanted, grad[tile], materialize_grads=True))
                for whole in input_grads:
                    if whole is not None:
                        whole[tile] = next(found)
                for total, part in zip(sums, found, strict=True):
                    total += part
        return [*input_grads, *sums]

    @contextmanager
    def _as_drawn(self) -> Iterator[None]:
        random = _random(self.device)
        now = random.get_rng_state()
        random.set_rng_state(self.random_state)
        try:
            yield
        finally:
            random.set_rng_state(now)


def _random(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)


class _Backward(torch.autograd.Function):
    """Gives zeros to add to y, and so receives y's gradient."""

    @staticmethod
    def forward(ctx: Any, rerun: _Rerun, *inputs_and_parameters: Tensor) -> Tensor:
        inputs = inputs_and_parameters[: len(inputs_and_parameters) - len(rerun.parameters)]
        ctx.rerun = rerun
        ctx.save_for_backward(*inputs)
        return inputs[0].new_zeros(()).expand_as(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.rerun.gradients(ctx.saved_tensors, grad)

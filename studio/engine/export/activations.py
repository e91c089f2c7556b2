"""Measures the inputs of each matrix on the run's own text, one block at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine import compat
from studio.engine.compress.calibration import Calibration
from studio.engine.gguf.mixes import is_projection
from studio.engine.gguf.rounding import HessianFactor
from studio.engine.gguf.tensor_map import EMBEDDINGS, MappedTensor
from studio.engine.model.layers import blocks
from studio.engine.model.merged import embedding_in_fp32, in_fp32
from studio.events import Monitor

# What a tensor's rounding is fitted to: one Hessian, none, or one for each expert, given the merged experts.
Fit = HessianFactor | Callable[[nn.Module, int], HessianFactor | None] | None

_FINAL_NORMS = ("output_norm.weight", "token_embd_norm.weight")
# An expert's few tokens say little of which inputs matter, so this many tokens' worth is shared out evenly.
_EVEN_TOKENS = 16


class _OnePass(Calibration):
    """No block is changed here, so measuring one can move past it too."""

    def outputs(self, index: int) -> Iterator[Tensor]:
        for position, output in enumerate(super().outputs(index)):
            self.hidden[position] = output
            yield output


class _Routing:
    """What one block's experts were given. All their Hessians at once would be larger than the block."""

    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, ...]] = []

    def record(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self._calls.append((*args, *kwargs.values()))

    @cached_property
    def _seen(self) -> list[Tensor]:
        """The inputs [tokens, hidden], and each token's experts and their weights, both [tokens, chosen]."""
        seen = [torch.cat([one.flatten(0, -2) for one in parts]) for parts in zip(*self._calls, strict=True)]
        self._calls.clear()
        return seen

    @cached_property
    def shared(self) -> HessianFactor | None:
        """For gate and up. Every expert reads the same stream, and all its tokens show it better than a few."""
        inputs = self._seen[0]
        return HessianFactor.of(inputs.T @ inputs, len(inputs))

    def down(self, experts: nn.Module, expert: int) -> HessianFactor | None:
        """From the expert's own tokens, each counted as much as the router counts it."""
        inputs, chosen, weights = self._seen
        tokens, places = torch.where(chosen == expert)
        if not len(tokens):
            return None
        x = compat.expert_activations(experts, expert, inputs[tokens]) * weights[tokens, places, None]
        return HessianFactor.of(x.T @ x, len(tokens), even=_EVEN_TOKENS / len(tokens))


def measure(
    model: PreTrainedModel,
    entries: list[MappedTensor],
    rows: list[np.ndarray],
    device: torch.device,
    monitor: Monitor,
) -> Iterator[Fit]:
    """Yields the fit for each of `entries`, which have the blocks in order and the head after them."""
    layers = blocks(model)
    tokens = sum(map(len, rows))
    first: list[object] = []
    for block in layers[1:]:  # Calibration's trial run needs only the form of an output, and undoes this.
        block.forward = lambda *_, **__: first[0]
    with (
        embedding_in_fp32(model, device),
        in_fp32(layers[0], device),
        layers[0].register_forward_hook(lambda _, __, output: None if first else first.append(output)),
    ):
        calibration = _OnePass(model, [torch.from_numpy(row) for row in rows], monitor)
    for index, block in enumerate(layers):
        inside = [entry for entry in entries if entry.block == index]
        projections = [entry for entry in inside if is_projection(entry.name, entry.shape)]
        linears = {one.layer: model.get_submodule(one.layer) for one in projections if len(one.shape) == 2}
        routings = {one.layer: _Routing() for one in projections if len(one.shape) == 3}
        with in_fp32(block, device), ExitStack() as hooks:
            for name, routing in routings.items():
                experts = model.get_submodule(name)
                hooks.enter_context(experts.register_forward_pre_hook(routing.record, with_kwargs=True))
            products = calibration.statistics(index, list(linears.values()), full=True)
        latest = hessian = None
        for entry in inside:
            if entry not in projections:
                yield None
            elif entry.layer in routings:
                routing = routings[entry.layer]
                yield routing.down if "ffn_down" in entry.name else routing.shared
            else:
                # Q, K and V share a product, as do the parts of a split layer. A fused kernel can leave none.
                product = products.pop(linears[entry.layer], latest if entry.place.outputs else None)
                if product is not latest:
                    latest = product
                    hessian = _of_columns(product, entry, tokens)
                yield hessian
    norm = model.get_submodule(next(entry.layer for entry in entries if entry.name in _FINAL_NORMS))
    with in_fp32(norm, device):
        final = torch.zeros((), device=device)
        while calibration.hidden:
            x = norm(calibration.hidden.pop()).flatten(0, -2)
            final = final + x.T @ x
    for entry in entries:
        if entry.block is None:
            # A head that is also the embeddings must stay accurate in every column.
            floor = {"floor": 1.0} if entry.name == EMBEDDINGS else {}
            yield HessianFactor.of(final, tokens, **floor) if entry.head else None


def _of_columns(product: Tensor | None, entry: MappedTensor, tokens: int) -> HessianFactor | None:
    """In the order that the file has them."""
    return None if product is None else HessianFactor.of(product[entry.inputs][:, entry.inputs], tokens)

"""Runs text through a model one block at a time, so that each block sees what the pruned ones give it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine.model.layers import blocks
from studio.events import Monitor


class Calibration:
    """`hidden` holds each sequence's input to the next block."""

    def __init__(self, model: PreTrainedModel, sequences: Sequence[Tensor], monitor: Monitor) -> None:
        self._blocks = blocks(model)
        self._monitor = monitor
        self.hidden: list[Tensor] = []
        # Masks and rotary tables can differ from block to block, so each block's arguments are recorded.
        self._calls: list[list[tuple[tuple[Any, ...], dict[str, Any]]]] = [[] for _ in self._blocks]

        device = next(self._blocks[0].parameters()).device  # A tower or a table may lie elsewhere.

        def run(ids: Tensor) -> None:
            model.base_model(input_ids=ids[None].to(device), use_cache=False)

        outputs: list[Any] = []
        with self._blocks[0].register_forward_hook(lambda _block, _args, output: outputs.append(output)):
            run(sequences[0][:2])

        def record(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if index == 0:
                self.hidden.append(hidden_states)
            self._calls[index].append((args, kwargs))
            return (hidden_states, *outputs[0][1:]) if isinstance(outputs[0], tuple) else hidden_states

        try:
            for index, block in enumerate(self._blocks):
                block.forward = partial(record, index)
            for ids in sequences:
                monitor.check()
                run(ids)
        finally:
            for block in self._blocks:
                vars(block).pop("forward", None)

    def outputs(self, index: int) -> Iterator[Tensor]:
        for hidden, (args, kwargs) in zip(self.hidden, self._calls[index], strict=True):
            self._monitor.check()
            output = self._blocks[index](hidden, *args, **kwargs)
            yield output[0] if isinstance(output, tuple) else output

    def advance(self, index: int) -> float:
        """Moves past a block, and returns how much it turned the hidden state: the mean of 1 - cosine."""
        change = 0.0
        tokens = 0
        for position, output in enumerate(self.outputs(index)):
            cosines = torch.cosine_similarity(self.hidden[position].float(), output.float(), dim=-1)
            change = change + (1 - cosines).sum().item()
            tokens = tokens + cosines.numel()
            self.hidden[position] = output
        return change / tokens

    def statistics(self, index: int, layers: Sequence[nn.Module], *, full: bool) -> dict[nn.Module, Tensor]:
        """XᵀX of each layer's inputs, or only its diagonal. Layers with the same input share one tensor."""
        sums: dict[nn.Module, Tensor] = {}
        latest: list[Any] = [None, None]  # an input, and the first layer that took it

        def add(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
            if args[0] is latest[0]:
                sums[layer] = sums[latest[1]]
                return
            latest[:] = args[0], layer
            x = args[0].flatten(0, -2).float()
            term = x.T @ x if full else x.square().sum(0)
            sums[layer] = sums[layer].add_(term) if layer in sums else term

        handles = [layer.register_forward_pre_hook(add) for layer in layers]
        try:
            for _ in self.outputs(index):
                pass
        finally:
            for handle in handles:
                handle.remove()
        return sums

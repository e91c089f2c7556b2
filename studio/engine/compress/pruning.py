"""Pruning a loaded model in place: zeros in its blocks' linear layers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from studio.engine.compress import masks
from studio.engine.compress.calibration import Calibration
from studio.engine.model.layers import blocks, compressible, matrix
from studio.events import Monitor


@torch.no_grad()
def prune_weights(
    model: PreTrainedModel,
    method: str,
    share: float,
    pattern: masks.Pattern,
    text: Sequence[Tensor],
    monitor: Monitor,
) -> None:
    stack = blocks(model)
    for name, layer in compressible(stack, "Block "):
        masks.require_fit(name, matrix(layer).shape[1], pattern, "pattern")
    calibration = None if method == "magnitude" else Calibration(model, text, monitor)
    for index, block in enumerate(stack):
        monitor.progress("Pruning", index, len(stack), "blocks")
        layers = [layer for _, layer in compressible(block)]
        sums = calibration.statistics(index, layers, full=method == "sparsegpt") if calibration else {}
        factors: dict[int, Tensor] = {}
        for layer in layers:
            monitor.check()
            weight = matrix(layer)
            if layer not in sums:  # also a layer that the text never reached
                weight.masked_fill_(masks.magnitude(weight, share, pattern), 0)
            elif method == "wanda":
                weight.masked_fill_(masks.wanda(weight, sums[layer], share, pattern), 0)
            else:
                # MPS lacks the factorisations, and is slow at the many small steps.
                device = "cpu" if weight.is_mps else weight.device
                if id(sums[layer]) not in factors:
                    factors = {id(sums[layer]): masks.inverse_factor(sums[layer].to(device))}
                weight.copy_(masks.sparsegpt(weight.to(device), factors[id(sums[layer])], share, pattern))
        if calibration and index + 1 < len(stack):
            calibration.advance(index)
    monitor.progress("Pruning", len(stack), len(stack), "blocks")


def sparsity_map(model: PreTrainedModel) -> tuple[tuple[str, ...], tuple[tuple[float, ...], ...]]:
    """The kinds of linear layer, and each one's share of zeros in each block."""
    shares = [
        {
            name: 1 - int(matrix(layer).count_nonzero()) / matrix(layer).numel()
            for name, layer in compressible(block)
        }
        for block in blocks(model)
    ]
    names = tuple(dict.fromkeys(name for block in shares for name in block))
    return names, tuple(tuple(block.get(name, 0.0) for name in names) for block in shares)

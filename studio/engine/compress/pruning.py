"""Pruning a loaded model in place: zeros in its blocks' linear layers, or whole blocks dropped."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine.compress import masks
from studio.engine.compress.calibration import Calibration
from studio.engine.model.layers import blocks, linears, matrix
from studio.errors import StudioError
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
    for name, layer in linears(stack, "Block "):
        masks.require_fit(name, matrix(layer).shape[1], pattern, "pattern")
    calibration = None if method == "magnitude" else Calibration(model, text, monitor)
    for index, block in enumerate(stack):
        monitor.progress("Pruning", index, len(stack), "blocks")
        layers = [layer for _, layer in linears(block)]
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


@torch.no_grad()
def prune_depth(
    model: PreTrainedModel, share: float, text: Sequence[Tensor], monitor: Monitor
) -> tuple[list[float], list[int]]:
    """Drops the blocks that change the hidden state least (Men et al. 2024). Returns changes and dropped."""
    stack = blocks(model)
    config = model.config.get_text_config()
    count = len(stack)
    keep = count - int(share * count + 0.5)
    if not 0 < keep < count:
        raise StudioError(
            f"{share:.0%} of this model's {count} blocks is {'all' if keep == 0 else 'none'} of them.",
            f"Give a share from {1 / count:.2f} to {1 - 1 / count:.2f}."
            if count > 1
            else "Use another method.",
            field="sparsity",
        )
    if getattr(config, "scale_attn_by_inverse_layer_idx", False):
        raise StudioError(
            "This model's blocks depend on their numbers.", "Use another method.", field="method"
        )
    calibration = Calibration(model, text, monitor)
    changes = []
    for index in range(count):
        monitor.progress("Scoring blocks", index, count, "blocks")
        changes.append(calibration.advance(index))

    per_block = {
        key: value
        for key, value in config.to_dict().items()
        if "layer" in key and isinstance(value, list) and len(value) == count
    }
    kinds = [
        (
            str([values[i] for values in per_block.values()]),
            tuple(name for name, _ in block.named_parameters()),
        )
        for i, block in enumerate(stack)
    ]
    kept = choose_blocks(changes, kinds, keep)
    dropped = [index for index in range(count) if index not in kept]
    for index in reversed(dropped):
        del stack[index]
    for index, block in enumerate(stack):
        _renumber(block, index)
    config.num_hidden_layers = keep
    config.update({key: values[:keep] for key, values in per_block.items()})
    return changes, dropped


def choose_blocks(changes: Sequence[float], kinds: Sequence[Hashable], keep: int) -> list[int]:
    """The blocks with the largest total change, such that each place keeps its kind of block.

    llama.cpp tells Gemma's sliding and full attention apart by a block's number alone.
    """
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # by the number of places filled
    for index, change in enumerate(changes):
        for filled, (total, chosen) in list(best.items()):
            fits = filled < keep and kinds[index] == kinds[filled]
            if fits and (filled + 1 not in best or total + change > best[filled + 1][0]):
                best[filled + 1] = (total + change, [*chosen, index])
    return best[keep][1]


def _renumber(block: nn.Module, index: int) -> None:
    """The key/value cache is indexed by these numbers."""
    for module in block.modules():
        if hasattr(module, "layer_idx"):
            vars(module)["layer_idx"] = index


def sparsity_map(model: PreTrainedModel) -> tuple[tuple[str, ...], tuple[tuple[float, ...], ...]]:
    """The kinds of linear layer, and each one's share of zeros in each block."""
    shares = [
        {
            name: 1 - int(matrix(layer).count_nonzero()) / matrix(layer).numel()
            for name, layer in linears(block)
        }
        for block in blocks(model)
    ]
    names = tuple(dict.fromkeys(name for block in shares for name in block))
    return names, tuple(tuple(block.get(name, 0.0) for name in names) for block in shares)

"""Dropping whole blocks from a loaded model, in place, and from its config."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from studio.engine import compat
from studio.engine.compress.calibration import Calibration
from studio.engine.model.layers import blocks
from studio.errors import StudioError
from studio.events import Monitor


@torch.no_grad()
def prune_depth(
    model: PreTrainedModel, keep: int, text: Sequence[Tensor], monitor: Monitor
) -> tuple[list[float], list[int]]:
    """Drops the blocks that change the hidden state least (Men et al. 2024). Returns changes and dropped."""
    stack = blocks(model)
    count = len(stack)
    calibration = Calibration(model, text, monitor)
    changes = []
    for index in range(count):
        monitor.progress("Scoring blocks", index, count, "blocks")
        changes.append(calibration.advance(index))

    config = model.config.get_text_config()
    settings = _block_settings(config)
    kinds = [
        (str(settings[index]), tuple((name, weight.shape) for name, weight in block.named_parameters()))
        for index, block in enumerate(stack)
    ]
    kept = choose_blocks(changes, kinds, keep)
    dropped = [index for index in range(count) if index not in kept]
    for index in reversed(dropped):
        del stack[index]
    for index, block in enumerate(stack):
        _renumber(block, index)
    _shorten(config, keep)
    return changes, dropped


def blocks_to_keep(model: PreTrainedModel, share: float) -> int:
    """Refuses a depth that the family cannot have. `model` needs no weights."""
    count = len(blocks(model))
    keep = count - int(share * count + 0.5)
    if not 0 < keep < count:
        raise StudioError(
            f"{share:.0%} of this model's {count} blocks is {'all' if keep == 0 else 'none'} of them.",
            f"Give a share from {1 / count:.2f} to {1 - 1 / count:.2f}."
            if count > 1
            else "Use another method.",
            field="sparsity",
        )
    if getattr(model.config.get_text_config(), "scale_attn_by_inverse_layer_idx", False):
        others = []
    elif _can_have(model, keep):
        return keep
    else:
        others = sorted(set(range(1, count)) - {keep}, key=lambda other: (abs(other - keep), -other))
    nearest = next((other for other in others if _can_have(model, other)), None)
    if nearest is None:
        raise StudioError(
            "This model's blocks depend on their numbers, so none can be dropped.",
            "Use another method.",
            field="method",
        )
    raise StudioError(
        f"This model's order of blocks cannot end after {keep} of its {count}.",
        f"Give a share of {1 - nearest / count:.3g}, which keeps {nearest}.",
        field="sparsity",
    )


def _can_have(model: PreTrainedModel, keep: int) -> bool:
    """Whether a config.json of `keep` blocks loads as the model's first `keep`, with all else as it is."""
    config = copy.deepcopy(model.config)
    try:
        _shorten(config.get_text_config(), keep)
        config = type(config).from_dict(config.to_dict())
        compat.use_builtin_kernels(config)
        with torch.device("meta"):
            shorter = type(model)(config)
    except Exception:  # Each family has checks, and exceptions, of its own.
        return False
    gone = set(blocks(model)[keep:].parameters())
    shapes = {name: one.shape for name, one in model.named_parameters() if one not in gone}
    if shapes != {name: one.shape for name, one in shorter.named_parameters()}:
        return False
    # Gemma 4, for one, makes its last block one of full attention, whatever config.json says.
    before = _block_lists(model.config.get_text_config())
    after = config.get_text_config().to_dict()
    return all(after.get(key) == values[:keep] for key, values in before.items())


def _block_lists(config: PreTrainedConfig) -> dict[str, list[Any]]:
    """The settings that have a value for each block."""
    return {
        key: value
        for key, value in config.to_dict().items()
        if "layer" in key
        and not key.startswith("mtp_")  # Those describe a draft head's blocks.
        and isinstance(value, list)
        and len(value) == config.num_hidden_layers
    }


def _overrides(config: PreTrainedConfig) -> dict[int, dict[str, Any]]:
    return {int(index): own for index, own in (config.to_dict().get("per_layer_config") or {}).items()}


def _block_settings(config: PreTrainedConfig) -> list[tuple[Any, ...]]:
    overrides = _overrides(config)
    lists = [values for _, values in sorted(_block_lists(config).items())]
    return [
        (overrides.get(index), *(values[index] for values in lists))
        for index in range(config.num_hidden_layers)
    ]


def _shorten(config: PreTrainedConfig, keep: int) -> None:
    """Each place keeps its kind of block, so the settings of the first `keep` places hold."""
    overrides = _overrides(config)
    config.update({key: values[:keep] for key, values in _block_lists(config).items()})
    config.num_hidden_layers = keep
    if overrides:
        config.per_layer_config = {index: own for index, own in overrides.items() if index < keep}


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

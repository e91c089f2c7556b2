"""The linear layers inside a model's blocks: all that pruning and quantization touch."""

from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def linears(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """By name. A LoRA layer counts as one, and its parts do not."""
    for name, child in module.named_children():
        if isinstance(child, (nn.Linear, Conv1D, LoraLayer)):
            yield prefix + name, child
        else:
            yield from linears(child, f"{prefix}{name}.")


def plain(layer: nn.Module) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def matrix(layer: nn.Module) -> Tensor:
    """A view of the stored weight as (outputs, inputs). GPT-2 stores it the other way round."""
    base = plain(layer)
    return base.weight.T if isinstance(base, Conv1D) else base.weight

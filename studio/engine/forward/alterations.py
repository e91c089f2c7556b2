"""Passing changes to a model that bring a wrong path's faults within sight of a few tokens. Each is undone exactly."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from studio.engine import compat
from studio.engine.distributed import local

# The size of what a perturbed adapter adds to its layer's output, for an input of size 1.
_ADAPTER_GAIN = 0.05
_LORA_A_ROW_SQUARES = 1 / 3  # The sum of the squares in a row of A, as PEFT initializes it.


@contextmanager
def perturbed_adapters(model: nn.Module, generator: torch.Generator) -> Iterator[None]:
    """Adds noise to each B that will be trained. It starts at 0, where it hides the adapter and A's gradient."""
    originals = []
    try:
        with torch.no_grad():
            for layer in model.modules():
                if not isinstance(layer, LoraLayer):
                    continue
                for lora_a, lora_b, scaling in compat.lora_parts(layer):
                    if lora_b.requires_grad and scaling:
                        shard = local(lora_b)
                        originals.append((shard, shard.clone()))
                        std = _ADAPTER_GAIN / (abs(scaling) * math.sqrt(len(lora_a) * _LORA_A_ROW_SQUARES))
                        shard.add_(torch.empty_like(shard).normal_(std=std, generator=generator))
        yield
    finally:
        with torch.no_grad():
            for shard, original in originals:
                shard.copy_(original)


@contextmanager
def shrunk_window(model: PreTrainedModel, tokens: int) -> Iterator[None]:
    """Shrinks the sliding window in the config, where masks get it, and in each module that has copied it.

    A window that the config doesn't hold as one `sliding_window` for all layers stays as it is.
    """
    config = model.config.get_text_config()
    window = vars(config).get("sliding_window")
    places = []
    if isinstance(window, int) and window > tokens and not compat.differs_by_layer(config, "sliding_window"):
        owners = [
            config,
            *model.modules(),
            *(getattr(module, "config", config) for module in model.modules()),
        ]
        for owner in {id(owner): owner for owner in owners}.values():
            attributes = vars(owner)
            places += [
                (attributes, name)
                for name, value in attributes.items()
                if "window" in name and type(value) is int and value == window
            ]
    try:
        for attributes, name in places:
            attributes[name] = tokens
        yield
    finally:
        for attributes, name in places:
            attributes[name] = window

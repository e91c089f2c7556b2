"""Gradient checkpointing of a model's own blocks: each keeps only its input, and runs again in the backward pass."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from studio.engine import compat
from studio.engine.forward import attention


def enable(blocks: Iterable[nn.Module], config: PreTrainedConfig) -> None:
    for block in blocks:
        # A weak reference, so that the model is freed without waiting for the garbage collector.
        block.forward = functools.partial(_checkpointed, weakref.ref(block), config)


def disable(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        vars(block).pop("forward", None)


@contextmanager
def enabled(blocks: Iterable[nn.Module], config: PreTrainedConfig) -> Iterator[None]:
    """Leaves alone any block whose `forward` is already replaced."""
    untouched = [block for block in blocks if "forward" not in vars(block)]
    enable(untouched, config)
    try:
        yield
    finally:
        disable(untouched)


def _checkpointed(
    reference: "weakref.ref[nn.Module]", config: PreTrainedConfig, /, *args: object, **kwargs: object
) -> object:
    block = reference()
    assert block is not None
    forward = functools.partial(type(block).forward, block, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    # By the backward pass, the model has gone back to its own attention.
    same_attention = attention.using(config, compat.attention_name(config))
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), same_attention))

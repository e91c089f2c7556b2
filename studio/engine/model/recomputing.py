"""Steps that keep only their inputs, and run again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

_in_checkpointed_block = ContextVar("in_checkpointed_block", default=False)


def is_checkpointed() -> bool:
    """Whether this is within a block that runs again in the backward pass."""
    return _in_checkpointed_block.get()


def recomputed(step: Callable[..., T], *inputs: object) -> T:
    """`step` uses no random numbers. In a block that runs again anyway, it doesn't run a third time."""
    if not torch.is_grad_enabled() or is_checkpointed():
        return step(*inputs)
    return checkpoint(step, *inputs, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def in_checkpointed_block() -> Iterator[None]:
    token = _in_checkpointed_block.set(True)
    try:
        yield
    finally:
        _in_checkpointed_block.reset(token)

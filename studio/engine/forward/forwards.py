"""Other forward methods for a model's modules, for the length of a pass. The model's own decoder still calls them."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeAlias

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from studio.engine.forward.offloading import OffloadedInputs
from studio.engine.model.recomputing import in_checkpointed_block

Forward: TypeAlias = Callable[..., object]


@contextmanager
def replaced(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, own in previous.items():
            if own is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = own


def checkpointed(
    forward: Forward,
    again: Callable[[], AbstractContextManager[None]] = nullcontext,
    offloaded: OffloadedInputs | None = None,
) -> Forward:
    """Gradient checkpointing: keeps only the inputs, and runs within `again()` once more in the backward pass.

    With `offloaded`, the first input is kept in RAM.
    """

    def run(*args: object, **kwargs: object) -> object:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # A block can leave keys and values in a mapping for later blocks. If its own graph held that mapping,
        # the two would form a cycle that only a backward pass frees.
        first = [kwargs]
        later = _with_copied_mappings(kwargs)

        def once(*args: object) -> object:
            with in_checkpointed_block():
                return forward(*args, **(first.pop() if first else _with_copied_mappings(later)))

        with offloaded.saving(args[0]) if offloaded and args else nullcontext():
            return checkpoint(
                once,
                *args,
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), again()),
                determinism_check="none",
            )

    return run


def _with_copied_mappings(kwargs: dict[str, object]) -> dict[str, object]:
    return {name: copy.copy(one) if isinstance(one, MutableMapping) else one for name, one in kwargs.items()}

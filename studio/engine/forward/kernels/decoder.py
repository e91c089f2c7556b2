"""The fused forward pass. It reads the transformers model's own weights and changes nothing in it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from studio.engine.forward.batches import Batch, is_launch_bound
from studio.engine.forward.kernels.block import Block, linear_layers
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.kernels.projections import can_stack
from studio.planning.sizes import FUSED_FAMILIES


def can_fuse(decoder: Any, dtype: torch.dtype) -> bool:
    config = decoder.config
    if config.model_type not in FUSED_FAMILIES or config.hidden_act != "silu":
        return False
    if not type(decoder).__module__.startswith(
        "transformers.models."
    ):  # The model's own code may do anything.
        return False
    norms = [p for name, p in decoder.named_parameters() if name.endswith("norm.weight")]
    return all(p.dtype == dtype and not p.requires_grad for p in norms) and all(
        can_stack(group) for layer in decoder.layers for group in linear_layers(layer)
    )


@contextmanager
def _replaying(block: Block) -> Iterator[None]:
    block.replaying = True
    try:
        yield
    finally:
        block.replaying = False


def _contexts(block: Block) -> tuple[Any, Any]:
    return nullcontext(), _replaying(block)


class FusedDecoder:
    def __init__(self, decoder: Any, ops: Ops, dtype: torch.dtype) -> None:
        self._decoder, self._dtype = decoder, dtype
        self._blocks = [Block(layer, ops, dtype) for layer in decoder.layers]

    def __call__(self, batch: Batch, checkpointing: bool) -> Tensor:
        """The last hidden states of the places that predict a labelled token."""
        assert batch.packing is not None
        x = self._decoder.embed_tokens(batch.ids[0]).to(self._dtype)
        cos, sin = (
            t[0].chunk(2, dim=-1)[0].contiguous() for t in self._decoder.rotary_emb(x, batch.positions)
        )
        narrowed = None if is_launch_bound(x.device, x.shape[1]) else self._blocks[-1]
        for block in self._blocks:
            arguments = x, cos, sin, batch.packing, batch.picks if block is narrowed else None
            if checkpointing and torch.is_grad_enabled():
                x = checkpoint(
                    block,
                    *arguments,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    context_fn=functools.partial(_contexts, block),
                )
            else:
                x = block(*arguments)
        return self._decoder.norm(x if narrowed else x.index_select(0, batch.picks))

"""The fused forward pass. It reads the transformers model's own weights and changes nothing in it."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from studio.engine.forward.batches import Batch, is_launch_bound
from studio.engine.forward.kernels.block import Block, linear_layers
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.kernels.projections import can_stack
from studio.models.families import SLIDING_ATTENTION, family_of


def can_fuse(decoder: PreTrainedModel, dtype: torch.dtype) -> bool:
    config = decoder.config
    if not family_of(config.model_type).fusable or config.hidden_act != "silu":
        return False
    # A model that brings its own code may do anything under a known name.
    if not type(decoder).__module__.startswith("transformers.models."):
        return False
    norms = [parameter for name, parameter in decoder.named_parameters() if name.endswith("norm.weight")]
    if any(norm.dtype != dtype or norm.requires_grad for norm in norms):
        return False
    return all(can_stack(group) for layer in decoder.layers for group in linear_layers(layer))


@contextmanager
def _recomputing(block: Block) -> Iterator[None]:
    block.recomputing = True
    try:
        yield
    finally:
        block.recomputing = False


def _checkpoint_contexts(block: Block) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    return nullcontext(), _recomputing(block)


class FusedDecoder:
    def __init__(self, decoder: PreTrainedModel, ops: Ops, dtype: torch.dtype) -> None:
        self._decoder = decoder
        self._dtype = dtype
        self.blocks = [Block(layer, ops, dtype) for layer in decoder.layers]
        config = decoder.config
        listed = getattr(config, "layer_types", None)
        self._layer_kinds = family_of(config.model_type).layer_kinds(listed, len(self.blocks))

    def __call__(self, batch: Batch, checkpointing: bool) -> Tensor:
        """[labelled tokens, width]: the last hidden states of the places that predict a labelled token."""
        assert batch.packing is not None
        decoder = self._decoder
        x = decoder.embed_tokens(batch.ids[0]).to(self._dtype)
        # transformers gives each angle twice, once for each half of a head.
        cos, sin = (
            table[0].chunk(2, dim=-1)[0].contiguous() for table in decoder.rotary_emb(x, batch.positions)
        )
        # Read for each pass, as the model's own layers do, so that the trial can shrink it for both.
        sliding_window = getattr(decoder.config, "sliding_window", None)
        # The last block can leave out the unlabelled rows, but that makes products of a new size.
        picks_early = not is_launch_bound(x.device, x.shape[1])
        for block, kind in zip(self.blocks, self._layer_kinds, strict=True):
            window = sliding_window if kind == SLIDING_ATTENTION else None
            picks = batch.picks if picks_early and block is self.blocks[-1] else None
            arguments = (x, cos, sin, batch.packing, window, picks)
            if checkpointing and torch.is_grad_enabled():
                x = checkpoint(
                    block,
                    *arguments,
                    use_reentrant=False,
                    preserve_rng_state=False,
                    context_fn=functools.partial(_checkpoint_contexts, block),
                )
            else:
                x = block(*arguments)
        return decoder.norm(x if picks_early else x.index_select(0, batch.picks))

"""A model as the objectives see it: examples in, the hidden states of their labelled tokens out.

The fastest way to run a model is found by trying each on a few tokens against the model's own forward pass.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from studio.engine import hardware
from studio.engine.forward import attention, batches
from studio.engine.forward.batches import Batch
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.kernels.decoder import FusedDecoder, can_fuse
from studio.engine.forward.logprobs import Head, token_logprobs
from studio.engine.model.loader import blocks, unwrapped
from studio.engine.text.tokens import EncodedExample, Tokens

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Network:
    """`model` stays an ordinary transformers or PEFT model, which can generate."""

    def __init__(self, model: Any, dtype: torch.dtype, *, fused: bool = True) -> None:
        self.model, self.dtype = model, dtype
        self._inner = unwrapped(model)
        self._decoder = self._inner.get_decoder()
        self.device: torch.device = self._inner.get_input_embeddings().weight.device
        self.ops = ops_for(self.device) if fused else Ops()
        self.head = Head.of(self._inner, dtype)
        self._coarse = batches.is_launch_bound(
            self.device, self._inner.get_input_embeddings().weight.shape[1]
        )
        self.packed = False
        self.checkpointing = False
        self._own_logits = False
        self._fused: FusedDecoder | None = None
        training = model.training
        with torch.no_grad():
            model.eval()
            self._choose_path(fused)
        model.train(training)

    @property
    def fused(self) -> bool:
        return self._fused is not None

    def unfuse(self) -> None:
        """Goes back to the model's own layers. Call it after altering them."""
        self._fused = None

    def describe(self) -> str:
        rows = (
            "examples joined without padding"
            if self.packed
            else "padded batches, which this architecture needs"
        )
        config = self._decoder.config
        if self.packed:
            size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            flash = attention.uses_flash(self.device, self.dtype, size)
            capped = getattr(config, "attn_logit_softcapping", None)
            rows += ", flash attention" if flash and not capped else ", attention example by example"
        return f"{rows}, " + (f"fused layers in {self.ops.name}" if self.fused else "the model's own layers")

    def set_checkpointing(self, on: bool) -> None:
        self.checkpointing = on
        config = self._decoder.config if self.packed else None
        for block in blocks(self._inner):
            vars(block).pop("forward", None)
            if on:  # A weak reference, so that the model is freed without waiting for the garbage collector.
                block.forward = functools.partial(_recomputed, weakref.ref(block), config)

    def autocast(self) -> AbstractContextManager[None]:
        return hardware.autocast(self.device, self.dtype)

    def collate(self, items: Sequence[EncodedExample]) -> Batch:
        return batches.collate(items, self.device, packed=self.packed, coarse=self._coarse)

    def hidden(self, batch: Batch) -> Tensor:
        """[labelled tokens, width]: what `head` turns into the logits for `batch.targets`."""
        if self._fused and len(batch.picks):
            return self._fused(batch, self.checkpointing)
        with self.autocast():
            if self._own_logits:
                states = self._inner(input_ids=batch.ids, attention_mask=batch.mask, use_cache=False).logits
            elif batch.packing is None:
                states = self._decoder(input_ids=batch.ids, attention_mask=batch.mask, use_cache=False)[0]
            else:
                with attention.packed(self._decoder.config):
                    states = self._decoder(
                        input_ids=batch.ids,
                        position_ids=batch.positions,
                        packing=batch.packing,
                        use_cache=False,
                    )[0]
        return states.flatten(0, 1).index_select(0, batch.picks)

    def logprobs(self, batch: Batch) -> Tensor:
        """The log-probability of each of `batch.targets`, in fp32."""
        return token_logprobs(self.head, self.hidden(batch), batch.targets, self.ops)

    def _choose_path(self, fused: bool) -> None:
        rows = np.random.default_rng(0).integers(3, min(self.head.vocabulary, 1000), (3, 7))
        subject, neighbour, stranger = ((Tokens(row, np.ones(len(row), bool)),) for row in rows)
        with self.autocast():
            expected = self._inner(input_ids=self.collate([subject]).ids, use_cache=False).logits[0].float()
        rounding = 1e-3 if self.dtype == torch.float32 else 0.1

        def logits(*before: EncodedExample) -> Tensor:
            return self.head(self.hidden(self.collate([*before, subject])))[-len(expected) :]

        def is_right() -> bool:
            found = logits(neighbour)
            # Rounding is the same whichever example comes first, so any leak from it shows.
            return _close(found, expected, rounding) and _close(logits(stranger), found, rounding / 10)

        config = self._decoder.config
        stateful = getattr(self._inner, "_is_stateful", False)
        only_attention = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS and not stateful
        self.packed = only_attention and getattr(self._inner, "_supports_attention_backend", False)
        if self.packed and fused and can_fuse(self._decoder, self.dtype):
            self._fused = FusedDecoder(self._decoder, self.ops, self.dtype)
            if _holds(is_right):
                return
            self._fused = None
        self.packed = self.packed and _holds(is_right)
        if not self.packed and not _holds(lambda: _close(logits(), expected, rounding)):
            # The model does more after its last layer than `Head` knows of.
            self._own_logits, self.head = True, Head(nn.Identity(), self.dtype, self.head.vocabulary)


def _recomputed(block: Callable[[], Any], joined_config: Any, *args: Any, **kwargs: Any) -> Any:
    """A block's forward pass that keeps only its input, and runs again in the backward pass."""
    forward = functools.partial(type(block()).forward, block(), **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    replay = attention.packed(joined_config) if joined_config else nullcontext()
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), replay))


def _close(found: Tensor, expected: Tensor, share: float) -> bool:
    return bool((found - expected).norm() <= share * expected.norm())


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception as error:  # An architecture that cannot take a path may fail in any way.
        if hardware.is_out_of_memory(error):
            raise
        return False

"""A model as the objectives see it: examples in, the hidden states of their labelled tokens out.

There are four paths through a model. Fastest first: fused layers on a packed row, its own layers on a packed row,
its own layers on padded rows, and its own whole forward pass. The first that passes the trial is taken.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine import compat, hardware
from studio.engine.forward import attention, batches, checkpointing
from studio.engine.forward.batches import Batch
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.kernels.decoder import FusedDecoder, can_fuse
from studio.engine.forward.logprobs import Head, token_logprobs
from studio.engine.forward.trial import open_trial
from studio.engine.model.layers import blocks, device_of, unwrapped
from studio.engine.text.tokens import EncodedExample
from studio.models.families import ATTENTION_KINDS, family_of


class Network:
    """`model` stays an ordinary transformers or PEFT model, which can generate.

    `refusals` has a sentence for each path that looked possible and failed its trial.
    """

    def __init__(self, model: PreTrainedModel | PeftModel, dtype: torch.dtype, *, fused: bool = True) -> None:
        self.model = model
        self.dtype = dtype
        self._inner = unwrapped(model)
        self._decoder = self._inner.get_decoder()
        self.device: torch.device = device_of(model)
        width = self._inner.get_input_embeddings().weight.shape[1]
        self.ops = ops_for(self.device) if fused else Ops()
        self.head = Head.of(self._inner, dtype)
        self._coarse = batches.is_launch_bound(self.device, width)
        self.packed = False
        self.checkpointing = False
        self.refusals: list[str] = []
        self._own_logits = False
        self._fused: FusedDecoder | None = None
        training = model.training
        model.eval()
        try:
            self._choose_path(fused)
        finally:
            model.train(training)

    @property
    def fused(self) -> bool:
        return self._fused is not None

    @property
    def fused_blocks(self) -> Sequence[nn.Module]:
        """What runs in place of the model's own blocks, if anything does."""
        return self._fused.blocks if self._fused else ()

    def unfuse(self) -> None:
        """Goes back to the model's own layers. Call it after altering them."""
        self._fused = None

    def describe(self) -> str:
        layers = f"fused layers in {self.ops.name}" if self.fused else "the model's own layers"
        if not self.packed:
            return f"padded batches, which this architecture needs, {layers}"
        kernel = "flash attention" if self._uses_flash() else "attention example by example"
        return f"examples packed without padding, {kernel}, {layers}"

    def _uses_flash(self) -> bool:
        config = self._decoder.config
        values = config.to_dict()  # As an attribute, a size that differs by layer cannot be read.
        head_size = values.get("head_dim") or config.hidden_size // config.num_attention_heads
        softcap = values.get("attn_logit_softcapping")
        return not softcap and attention.uses_flash(self.device, self.dtype, head_size)

    def set_checkpointing(self, on: bool) -> None:
        self.checkpointing = on
        if on:
            checkpointing.enable(blocks(self._inner), self._decoder.config)
        else:
            checkpointing.disable(blocks(self._inner))

    def autocast(self) -> AbstractContextManager[None]:
        return hardware.autocast(self.device, self.dtype)

    def collate(self, examples: Sequence[EncodedExample]) -> Batch:
        return batches.collate(examples, self.device, packed=self.packed, coarse=self._coarse)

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
                with attention.using(self._decoder.config, attention.PACKED):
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

    def _can_pack(self) -> bool:
        """Whether the model mixes tokens by attention alone, and lets that attention be replaced."""
        config = self._decoder.config
        kinds = family_of(config.model_type).layer_kinds(getattr(config, "layer_types", None), depth=1)
        return (
            ATTENTION_KINDS.issuperset(kinds)
            and not compat.is_recurrent(self._inner)
            and compat.takes_custom_attention(self._inner)
        )

    def _fuse(self) -> None:
        self._fused = FusedDecoder(self._decoder, self.ops, self.dtype)

    def _choose_path(self, fused: bool) -> None:
        self.packed = self._can_pack()
        fusable = self.packed and fused and can_fuse(self._decoder, self.dtype)
        # Layers that can be fused are plain ones, which keep no copies of their weights for the backward pass.
        with open_trial(self._inner, self.device, self.dtype, checkpointed=not fusable) as trial:

            def passes(refusal: str, prepare: Callable[[], None] | None = None) -> bool:
                objection = trial.objection(self, prepare)
                if objection:
                    self.refusals.append(f"{refusal}: {objection}.")
                return not objection

            if fusable and passes("The fused layers are not used", self._fuse):
                return
            self.unfuse()
            if self.packed and passes("Packed rows are not used"):
                return
            self.packed = False
            if passes("Chunked logits are not used"):
                return
        self._own_logits = True
        self.head = Head(nn.Identity(), self.dtype, self.head.vocabulary)

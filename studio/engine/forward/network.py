"""A model as the objectives see it: examples in, the hidden states of their labelled tokens out.

There are four paths through a model. Fastest first: fused layers on a packed row, its own layers on a packed row,
its own layers on padded rows, and its own whole forward pass. The first that passes the trial is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine import compat, hardware
from studio.engine.distributed import is_sharded
from studio.engine.forward import attention, batches, forwards, mixers, rows, tiles
from studio.engine.forward.batches import Batch
from studio.engine.forward.fused import fp8
from studio.engine.forward.fused.block import FusedBlocks, can_fuse
from studio.engine.forward.kernels import Ops, ops_for
from studio.engine.forward.logprobs import Head, token_logprobs
from studio.engine.forward.offloading import OffloadedInputs
from studio.engine.forward.rows import PackedRow, Row
from studio.engine.forward.trial import Trial, open_trial
from studio.engine.model import streaming
from studio.engine.model.layers import blocks, device_of, unwrapped
from studio.engine.text.tokens import EncodedExample
from studio.errors import StudioError
from studio.models.families import ATTENTION_KINDS, PACKABLE_KINDS, family_of


class Network:
    """`model` stays an ordinary transformers or PEFT model.

    `refusals` has a sentence for each path that looked possible and failed its trial.
    """

    def __init__(self, model: PreTrainedModel | PeftModel, dtype: torch.dtype, *, fused: bool = True) -> None:
        self.model = model
        self.dtype = dtype
        self._inner = unwrapped(model)
        self._decoder = self._inner.get_decoder()
        self._blocks = list(blocks(self._inner))
        self.device: torch.device = device_of(model)
        self._width = self._inner.get_input_embeddings().weight.shape[1]
        self._use(ops_for(self.device) if fused else Ops())
        self.head = Head.of(self._inner, dtype)
        self._coarse = batches.is_launch_bound(self.device, self._width)
        self.packed = False
        self.checkpointing = False
        self.offloads_activations = False  # While checkpointing, each block's input waits in RAM.
        # Whether a pass may be captured as a CUDA graph. Streamed weights have another address each time.
        self.can_replay = self.device.type == "cuda" and not streaming.count(model)
        is_whole = not any(map(is_sharded, model.parameters()))
        self._tiled = [layer for block in self._blocks for layer in tiles.own_layers(block) if is_whole]
        self.refusals: list[str] = []
        self._own_logits = False
        self._fused: FusedBlocks | None = None
        training = model.training
        model.eval()
        try:
            self._choose_path(fused)
        finally:
            model.train(training)
        self.checkpointing = False

    @property
    def fused(self) -> bool:
        return self._fused is not None

    def unfuse(self) -> None:
        """Goes back to the model's own layers. Call it after altering them."""
        self._fused = None

    def use_fp8(self) -> None:
        """From now on, the fused layers make their frozen products in FP8."""
        ops = type(self.ops)(fp8=True)
        objection = fp8.objection(ops, self.dtype, self.device) if self.fused else "it needs the fused layers"
        if objection:
            cause = " ".join([f"FP8 cannot be used: {objection}.", *self.refusals])
            raise StudioError(cause, "Set precision to auto.", field="training.precision")
        self._use(ops)
        self.unfuse()  # Two sets of working copies are never held.
        self._fuse()

    def describe(self) -> str:
        layers = f"fused layers in {self.ops.name}" if self.fused else "the model's own layers"
        if not self.packed:
            return f"padded batches, which this architecture needs, {layers}"
        config = self._decoder.config
        values = config.to_dict()  # As an attribute, a size that differs by layer cannot be read.
        head_size = values.get("head_dim") or config.hidden_size // config.num_attention_heads
        kernel = attention.kernel_name(
            self.device, self.dtype, head_size, values.get("attn_logit_softcapping")
        )
        return f"examples packed without padding, {kernel}, {layers}"

    def set_checkpointing(self, on: bool) -> None:
        self.checkpointing = on

    def checkpointed_bytes(self, tokens: int) -> int:
        """The most that the blocks' inputs take."""
        return len(self._blocks) * tokens * self._width * self._inner.get_input_embeddings().weight.itemsize

    def stream_more(self, ram: int) -> bool:
        """Moves some more blocks into `ram` bytes of RAM, if it can. Their weights must never change."""
        moved = streaming.stream_more(self.model, ram)
        self.can_replay &= not moved
        hardware.release_memory()
        return moved

    def autocast(self) -> AbstractContextManager[None]:
        return hardware.autocast(self.device, self.dtype)

    def fast_products(self) -> AbstractContextManager[None]:
        """For passes of many tokens, forward and backward."""
        return hardware.onednn_products(self.device, self._inner.get_input_embeddings().weight.shape[1])

    def collate(self, examples: Sequence[EncodedExample]) -> Batch:
        return batches.collate(examples, self.device, packed=self.packed, coarse=self._coarse)

    def hidden(self, batch: Batch) -> Tensor:
        """[labelled tokens, width]: what `head` turns into the logits for `batch.targets`."""
        if batch.packing is not None:
            return self.hidden_of_row(PackedRow(batch.packing), batch.ids, batch.positions, batch.picks)
        inputs = {"input_ids": batch.ids, "attention_mask": batch.mask, "use_cache": False}
        own = [block.forward for block in self._blocks]
        with self.autocast(), self._running(batch.ids, own, nullcontext):
            states = self._inner(**inputs).logits if self._own_logits else self._decoder(**inputs)[0]
        return states.flatten(0, 1).index_select(0, batch.picks)

    def logprobs(self, batch: Batch) -> Tensor:
        """The log-probability of each of `batch.targets`, in fp32."""
        return token_logprobs(self.head, self.hidden(batch), batch.targets, self.ops)

    def hidden_of_row(self, row: Row, ids: Tensor, positions: Tensor, picks: Tensor | None) -> Tensor:
        """[tokens, width] of the `picks`, or of all tokens. `ids` and `positions` are [1, tokens]."""
        # The last block can leave out the other tokens, but that makes products of a new size.
        can_pick = self._fused and self._fused.can_pick and not self._coarse
        picks_early = can_pick and picks is not None and len(picks) > 0
        if self._fused:
            block_forwards = self._fused.forwards(row, picks if picks_early else None)
        else:
            block_forwards = [block.forward for block in self._blocks]
        with (
            self.autocast(),
            self._on(row),
            self._running(ids, block_forwards, partial(self._on, row, again=True)),
        ):
            inputs = {"input_ids": ids, "position_ids": positions, "packed_row": row}
            states = self._decoder(**inputs, use_cache=False)[0].squeeze(0)
        return states if picks is None or picks_early else states.index_select(0, picks)

    @contextmanager
    def _on(self, row: Row, *, again: bool = False) -> Iterator[None]:
        """Makes the model's own mixers keep the row's examples apart."""
        row.recomputing = again
        own = {} if self.fused else {one.module: partial(one.forward, row) for one in self._mixers}
        with rows.attending(self._decoder.config), forwards.replaced(own):
            yield

    def _running(
        self,
        ids: Tensor,
        block_forwards: list[forwards.Forward],
        again: Callable[[], AbstractContextManager[None]],
    ) -> AbstractContextManager[None]:
        in_tiles = {one: tiles.forward_of(one) for one in self._tiled} if tiles.is_long(ids.numel()) else {}

        @contextmanager
        def again_in_tiles() -> Iterator[None]:
            with again(), forwards.replaced(in_tiles):
                yield

        if self.checkpointing:
            offloaded = OffloadedInputs() if self.offloads_activations else None
            block_forwards = [forwards.checkpointed(one, again_in_tiles, offloaded) for one in block_forwards]
        return forwards.replaced(in_tiles | dict(zip(self._blocks, block_forwards, strict=True)))

    def _use(self, ops: Ops) -> None:
        self.ops = ops
        self._mixers = mixers.mixers_in(self._decoder, ops)

    def _can_pack(self) -> bool:
        """Whether every layer that mixes tokens is of a kind that can be given a packed row."""
        config = self._decoder.config
        kinds = set(family_of(config.model_type).layer_kinds(getattr(config, "layer_types", None), depth=1))
        if self._mixers:  # These families take a custom attention, though most don't declare it.
            return kinds <= PACKABLE_KINDS
        return (
            kinds <= ATTENTION_KINDS
            and not compat.is_recurrent(self._inner)
            and compat.takes_custom_attention(self._inner)
        )

    def _fuse(self) -> None:
        self._fused = FusedBlocks(self._decoder, self.ops, self.dtype, self.device)

    def _choose_path(self, fused: bool) -> None:
        self.packed = self._can_pack()
        fusable = self.packed and fused and can_fuse(self._decoder, self.dtype)
        # Layers that can be fused are plain ones, which keep no copies of their weights for the backward pass.
        self.checkpointing = not fusable
        with open_trial(self._inner, self.device, self.dtype, checkpointed=not fusable) as trial:
            if fusable and self._passes(trial, "The fused layers are not used", self._fuse):
                return
            self.unfuse()
            if self.packed and self._passes(trial, "Packed rows are not used"):
                return
            self.packed = False
            if self._passes(trial, "Chunked logits are not used"):
                return
        self._own_logits = True
        self.head = Head(nn.Identity(), self.dtype, self.head.vocabulary)

    def _passes(self, trial: Trial, refusal: str, prepare: Callable[[], None] | None = None) -> bool:
        """Tries the path as it is set up. If only Triton's kernels are at fault, it goes on with torch's."""
        objection = trial.objection(self, prepare)
        if not objection:
            return True
        ops = self.ops
        if type(ops) is not Ops:
            self._use(Ops())
            if not trial.objection(self, prepare):
                self.refusals.append(f"{ops.name}'s kernels are not used: {objection}.")
                return True
            self._use(ops)
        self.refusals.append(f"{refusal}: {objection}.")
        return False

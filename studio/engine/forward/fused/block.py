"""A fused block: a mixer, a feed-forward layer and whatever else its family has, in place of the block's `forward`.

It reads the transformers model's own weights. The model's decoder still embeds the tokens and calls each block.
"""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from studio.engine.forward.forwards import Forward
from studio.engine.forward.fused import sublayers
from studio.engine.forward.fused.parts import Builder, part
from studio.engine.forward.fused.projections import is_ordinary
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.mixers import mixers_in
from studio.engine.forward.rows import Row
from studio.engine.model import streaming
from studio.engine.model.layers import linears, plain
from studio.models.families import SLIDING_ATTENTION, family_of

_GELU = "gelu_pytorch_tanh"


def _activation(config: PreTrainedConfig) -> str:
    return getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")


def can_fuse(decoder: PreTrainedModel, dtype: torch.dtype) -> bool:
    config = decoder.config
    if not family_of(config.model_type).fusable or _activation(config) not in ("silu", _GELU):
        return False
    # A model that brings its own code may do anything under a known name.
    if not type(decoder).__module__.startswith("transformers.models."):
        return False
    if any(one.requires_grad for name, one in decoder.layers.named_parameters() if ".lora_" not in name):
        return False
    layers = (layer for _, layer in linears(decoder.layers))
    return all(is_ordinary(layer, dtype) for layer in layers if isinstance(plain(layer), nn.Linear))


class FusedBlocks:
    def __init__(self, decoder: PreTrainedModel, ops: Ops, dtype: torch.dtype, device: torch.device) -> None:
        config = decoder.config
        builder = partial(Builder, ops, dtype, device, config.hidden_size, _activation(config) == _GELU)
        listed = getattr(config, "layer_types", None)
        kinds = family_of(config.model_type).layer_kinds(listed, len(decoder.layers))
        self._blocks = [
            Block(layer, kind, config, builder())
            for layer, kind in zip(streaming.each(decoder.layers), kinds, strict=True)
        ]
        self.can_pick = self._blocks[-1].can_pick

    def forwards(self, row: Row, picks: Tensor | None) -> list[Forward]:
        """With `picks`, the last block gives only those tokens."""
        *others, last = self._blocks
        return [*(partial(block.forward, row, None) for block in others), partial(last.forward, row, picks)]


class Block:
    def __init__(self, layer: Any, kind: str, config: PreTrainedConfig, build: Builder) -> None:
        self._config = config
        self._sliding = kind == SLIDING_ATTENTION
        self._dtype = build.dtype
        self._copies = build.copies
        self._scalar: Tensor | None = part(layer, "layer_scalar")

        # `post_attention_layernorm` is the feed-forward layer's own norm, unless that has another.
        before_mixer = part(layer, "input_layernorm", "operator_norm")
        before_mlp = part(layer, "pre_feedforward_layernorm", "ffn_norm", "post_attention_layernorm")
        after_mixer = part(layer, "post_attention_layernorm")
        after_mlp = part(layer, "post_feedforward_layernorm")
        mixer_norms = (before_mixer, None if after_mixer is before_mlp else after_mixer)

        self._sublayers: list[Callable[[Tensor, sublayers.Inputs], Tensor]] = []
        recurrent = mixers_in(layer, build.ops)
        if recurrent:
            self._sublayers.append(sublayers.Recurrence(recurrent[0], *mixer_norms, build))
        else:
            self._sublayers.append(sublayers.Attention(layer.self_attn, *mixer_norms, build))
        mlp = part(layer, "mlp", "feed_forward")
        if hasattr(layer, "experts"):
            self._sublayers.append(sublayers.MlpBesideExperts(layer, before_mlp, after_mlp, build))
        else:
            feed_forward = sublayers.Experts if hasattr(mlp, "experts") else sublayers.GatedMlp
            self._sublayers.append(feed_forward(mlp, before_mlp, after_mlp, build))
        if hasattr(layer, "per_layer_input_gate"):
            self._sublayers.append(sublayers.PerLayerInput(layer, build))

    @property
    def can_pick(self) -> bool:
        """Whether all that follows the mixer can do without the other tokens. A router's loss counts every one."""
        return isinstance(self._sublayers[-1], sublayers.GatedMlp)

    def forward(
        self,
        row: Row,
        picks: Tensor | None,
        /,
        hidden_states: Tensor,
        per_layer_input: Tensor | None = None,
        *,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        shared_kv_states: MutableMapping[str, tuple[Tensor, Tensor]] | None = None,
        **_: object,
    ) -> Tensor:
        """`hidden_states` is [1, tokens, width], and so is the result. With `picks`, it has only those tokens."""
        # For all the blocks at once, it would keep the GPU waiting for its first product.
        if not row.recomputing and not row.follows_a_pass:
            self._copies.refresh()
        inputs = sublayers.Inputs(
            row=row,
            rope=position_embeddings and row.rope(*position_embeddings),
            # Read for each pass, as the model's own layers do, so that the trial can shrink it for both.
            window=self._config.sliding_window if self._sliding else None,
            shared_keys={} if shared_kv_states is None else shared_kv_states,
            per_layer_input=None if per_layer_input is None else per_layer_input.squeeze(0),
            wanted=not row.recomputing,
        )
        mixer, *others = self._sublayers
        x = mixer(hidden_states.squeeze(0).to(self._dtype), inputs)
        if picks is not None:
            x = x.index_select(0, picks)
        for sublayer in others:
            x = sublayer(x, inputs)
        if self._scalar is not None:
            x = x * self._scalar.to(x.dtype)
        return x[None]

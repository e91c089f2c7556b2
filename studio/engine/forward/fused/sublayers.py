"""What families put between the ends of a sublayer. Each takes x [tokens, width] and returns x plus its own output."""

from collections.abc import MutableMapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from studio.engine import compat
from studio.engine.forward import attention, tiles
from studio.engine.forward.fused.mlp import Mlp
from studio.engine.forward.fused.parts import Builder, part
from studio.engine.forward.kernels.normalized import normalized
from studio.engine.forward.kernels.ops import Ops, Rope, activate
from studio.engine.forward.mixers import Mixer
from studio.engine.forward.rows import Row
from studio.engine.model import experts


class Inputs(NamedTuple):
    """What a block gets besides x."""

    row: Row
    rope: Rope | None
    window: int | None
    shared_keys: MutableMapping[str, tuple[Tensor, Tensor]]  # and values, by layer kind
    per_layer_input: Tensor | None
    wanted: bool  # False while gradient checkpointing rebuilds what the backward pass needs


class Attention:
    """q, k and v can each have a norm. Qwen3.5 gates the output by the second half of each query head. In Gemma 4,
    a block can take its values from its keys' projection, or both from an earlier block."""

    def __init__(self, module: Any, before: nn.Module, after: nn.Module | None, build: Builder) -> None:
        self._module = module
        self._ops = build.ops
        layers = [part(module, name) for name in ("q_proj", "k_proj", "v_proj")]
        self._entry = build.entry(before, [layer for layer in layers if layer is not None])
        output = part(module, "o_proj", "out_proj")
        self._exit = build.exit(output, after)
        self._head_counts = [width // module.head_dim for width in self._entry.projections.widths]
        self._gated = self._entry.projections.widths[0] == 2 * output.in_features
        self._q_norm, self._k_norm, self._v_norm = (
            build.norm(part(module, f"{name}_norm", f"{name}_layernorm"), module.head_dim) for name in "qkv"
        )
        self._rotates = getattr(module, "use_rope", True)
        self._only_rotates = self._q_norm is None and not self._gated
        self._softcap = getattr(module, "attn_logit_softcapping", None)
        self._shares_keys = getattr(module, "store_full_length_kv", False)

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        module = self._module
        x, h = self._entry(x)
        heads = h.view(len(h), -1, module.head_dim)
        rope = inputs.rope if self._rotates else None
        if rope and self._only_rotates:  # In one launch: a small model's speed is bound by their number.
            heads = normalized(self._ops, heads, None, Rope(rope.cos, rope.sin, sum(self._head_counts[:2])))
            q, k, v = heads.split_with_sizes(self._head_counts, 1)
        else:
            q, *keys_and_values = heads.split_with_sizes(self._head_counts, 1)
            if self._gated:
                q, gate = q.unflatten(1, (-1, 2)).unbind(2)
            q = normalized(self._ops, q, self._q_norm, rope)
            k, v = self._keys_and_values(keys_and_values, rope, inputs)
        y = inputs.row.attend(q, k, v, attention.Form(module.scaling, inputs.window, self._softcap))
        if self._gated:
            y = y * gate.sigmoid()
        return self._exit(x, y.flatten(1))

    def _keys_and_values(
        self, projected: list[Tensor], rope: Rope | None, inputs: Inputs
    ) -> tuple[Tensor, Tensor]:
        if not projected:
            return inputs.shared_keys[self._module.layer_type]
        k = normalized(self._ops, projected[0], self._k_norm, rope)
        v = normalized(self._ops, projected[-1], self._v_norm)
        if self._shares_keys:
            inputs.shared_keys[self._module.layer_type] = (k, v)
        return k, v


class Recurrence:
    def __init__(self, mixer: Mixer, before: nn.Module, after: nn.Module | None, build: Builder) -> None:
        self._mixer = mixer
        self._entry = build.entry(before, mixer.inputs)
        self._exit = build.exit(mixer.module.out_proj, after)

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        x, h = self._entry(x)
        projected = h.split_with_sizes(self._entry.projections.widths, 1)
        return self._exit(x, self._mixer(inputs.row, *projected))


class GatedMlp:
    def __init__(self, module: nn.Module, before: nn.Module, after: nn.Module | None, build: Builder) -> None:
        self.entry = build.entry(before, [part(module, "gate_proj", "w1"), part(module, "up_proj", "w3")])
        self.exit = build.exit(part(module, "down_proj", "w2"), after, gated=True)
        self._mlp = Mlp(self.entry, self.exit)

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        forward = partial(self._mlp, wanted=inputs.wanted or inputs.per_layer_input is not None)
        return tiles.tiled(forward, [x], self._mlp.parameters, again=partial(self._mlp, wanted=False))


class _WeightedGlu(NamedTuple):
    ops: Ops
    gelu: bool

    @classmethod
    def of(cls, module: nn.Module, build: Builder) -> "_WeightedGlu | None":
        """None if the experts in the module have a gate of another kind."""
        is_plain = all(compat.has_plain_gate(one) for one in module.modules() if compat.is_experts(one))
        return cls(build.ops, build.gelu) if is_plain else None

    def forward(self, inner: Tensor, weights: Tensor) -> Tensor:
        return self.ops.weighted_glu(inner, weights, self.gelu)

    def backward(self, grad: Tensor, inner: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.ops.weighted_glu_backward_(grad, inner, weights, self.gelu)


class Experts:
    """The model's own router and experts, whose products are grouped already."""

    def __init__(self, module: nn.Module, before: nn.Module, after: nn.Module | None, build: Builder) -> None:
        self._module = module
        self._ops = build.ops
        self._before = build.norm(before)
        self._after = build.norm(after)
        self._glu = _WeightedGlu.of(module, build)
        has_shared_expert = len(list(module.children())) > 2  # besides the router and the routed ones
        self._ends_block = after is None and not has_shared_expert

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        with experts.fused(self._glu, ends_block=self._ends_block):
            y = self._module(normalized(self._ops, x, self._before)[None]).squeeze(0).to(x.dtype)
        return x + normalized(self._ops, y, self._after)


class MlpBesideExperts:
    """Gemma 4's mixture: y = x + norm(norm(mlp(norm(x))) + norm(experts(norm(x)))), and the router reads x itself."""

    def __init__(self, layer: Any, before: nn.Module, after: nn.Module | None, build: Builder) -> None:
        self._layer = layer
        self._ops = build.ops
        self._mlp = GatedMlp(layer.mlp, before, layer.post_feedforward_layernorm_1, build)
        self._before_experts = build.norm(layer.pre_feedforward_layernorm_2)
        self._after_experts = build.norm(layer.post_feedforward_layernorm_2)
        self._after = build.norm(after)
        self._glu = _WeightedGlu.of(layer, build)

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        x, h = self._mlp.entry(x)
        dense = self._mlp.exit(None, h)
        _, weights, choices = self._layer.router(x)
        with experts.fused(self._glu):
            routed = self._layer.experts(normalized(self._ops, x, self._before_experts), choices, weights)
        routed = normalized(self._ops, routed.to(x.dtype), self._after_experts)
        return x + normalized(self._ops, dense + routed, self._after)


class PerLayerInput:
    """In Gemma's E models, each block gates an embedding of its own: y = x + norm(out(f(gate(x)) * embedding))."""

    def __init__(self, layer: Any, build: Builder) -> None:
        self._gelu = build.gelu
        self._entry = build.entry(None, [layer.per_layer_input_gate])
        self._exit = build.exit(layer.per_layer_projection, layer.post_per_layer_input_norm)

    def __call__(self, x: Tensor, inputs: Inputs) -> Tensor:
        assert inputs.per_layer_input is not None
        x, gate = self._entry(x)
        return self._exit(x, activate(gate, self._gelu) * inputs.per_layer_input.to(x.dtype))

"""The forward pass of every family's routed experts, with their adapters.

For a token x, and each of its experts e with the router's weight w:

    h = gate(x·U_eᵀ + s (x·A_eᵀ)·B_eᵀ + u_e) · w
    y = Σ_e  h·D_eᵀ + s (h·A'_eᵀ)·B'_eᵀ + w d_e

PEFT would form U + s B·A for all the experts in each pass, and a gradient of that size. Here only the input of `gate`
is kept for the backward pass. The modules, and so the saved adapter, stay those of transformers and PEFT.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from studio.engine import compat
from studio.engine.model.packed import stack_of
from studio.engine.model.recomputing import recomputed
from studio.engine.model.routing import Per, Routing

_NAME = "whetstone"

# By the name of a stack: A [experts, rank, inputs], B [experts, outputs, rank] and the scaling, of each adapter on it
Adapters = Mapping[str, Sequence[tuple[Tensor, Tensor, float]]]


def find(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules of experts that run here. A model with any other kind keeps its own code for all."""
    found = {name: module for name, module in model.named_modules() if compat.is_experts(module)}
    return {} if any(getattr(one, "has_post_expert_norm", False) for one in found.values()) else found


def stack_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def install(model: nn.Module) -> None:
    """Makes this the ordinary forward pass of the model's experts. Call it again after adding an adapter."""
    found = set(find(model).values())
    for experts in found:
        compat.set_experts_name(experts, _NAME)
    wrappers: list[ParamWrapper] = [layer for layer in model.modules() if type(layer) is ParamWrapper]
    for layer in wrappers:
        base = layer.get_base_layer()
        if base in found and layer.parameter_name in stack_names(base):
            layer.__class__ = StackAdapter


def restore_wrappers(model: nn.Module) -> None:
    """Before a second adapter is added: PEFT knows its wrappers by the name of their class."""
    wrappers: list[ParamWrapper] = [layer for layer in model.modules() if isinstance(layer, StackAdapter)]
    for layer in wrappers:
        layer.__class__ = ParamWrapper


class StackAdapter(ParamWrapper):
    """Hands its factors down to the experts, through the wrapper of their other stack if there is one."""

    def forward(self, *args: Any, adapters: Adapters | None = None, **kwargs: Any) -> Tensor:
        own = {self.parameter_name: compat.expert_lora_parts(self)}
        return self.base_layer(*args, adapters={**(adapters or {}), **own}, **kwargs)


def _forward(
    experts: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Adapters | None = None,
) -> Tensor:
    """[tokens, width], from that and the router's two [tokens, active]. The names are those of transformers."""
    adapters = adapters or {}
    up, down = stack_names(experts)
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype

    def activate(inner: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """h, and all of y but its first term."""
        hidden = compat.expert_activation(experts, inner) * weights
        rest = None
        for lora_a, lora_b, scaling in adapters.get(down, ()):
            rest = routing.expand(scaling * routing.shrink(hidden, lora_a, Per.ROW), lora_b, Per.TOKEN, rest)
        if experts.has_bias:
            rest = routing.expand(weights, _bias(experts, down), Per.TOKEN, rest)
        return hidden, rest

    with torch.autocast(device, enabled=False):
        tokens = hidden_states.to(dtype)
        routing = Routing(top_k_index, len(getattr(experts, down)))
        weights = top_k_weights.reshape(-1, 1).index_select(0, routing.order).to(dtype)
        inner = routing.product(tokens, stack_of(experts, up), Per.TOKEN, Per.ROW)
        for lora_a, lora_b, scaling in adapters.get(up, ()):
            routing.expand(scaling * routing.shrink(tokens, lora_a, Per.TOKEN), lora_b, Per.ROW, inner)
        if experts.has_bias:
            routing.expand(torch.ones_like(weights), _bias(experts, up), Per.ROW, inner)
        hidden, rest = recomputed(activate, inner, weights)
        output = routing.product(hidden, stack_of(experts, down), Per.ROW, Per.TOKEN)
        return (output if rest is None else output + rest).to(hidden_states.dtype)


def _bias(experts: nn.Module, stack: str) -> Tensor:
    """[experts, outputs, 1]: it is added as a B of rank 1 is."""
    return getattr(experts, f"{stack}_bias")[..., None]


ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)

"""Runs every family's routed experts, with their adapters, by `expert_layers`.

The modules, and so the saved adapter, stay those of transformers and PEFT.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from studio.engine import compat
from studio.engine.model.expert_layers import Activation, Adapter, Layer, Pass
from studio.engine.model.packed import stack_of
from studio.engine.model.routing import Per, Routing

_NAME = "whetstone"

Adapters = Mapping[str, Sequence[Adapter]]  # by the name of their stack

_fusion: ContextVar[tuple[Activation | None, bool]] = ContextVar("fusion", default=(None, False))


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


@contextmanager
def fused(activation: Activation | None, *, ends_block: bool = False) -> Iterator[None]:
    """What a fused block knows about the experts that run meanwhile. `activation` must equal the family's own."""
    token = _fusion.set((activation, ends_block))
    try:
        yield
    finally:
        _fusion.reset(token)


@dataclass(frozen=True)
class _OwnActivation:
    experts: nn.Module

    def forward(self, inner: Tensor, weights: Tensor) -> Tensor:
        return compat.expert_activation(self.experts, inner) * weights

    def backward(self, grad: Tensor, inner: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        leaves = [one.detach().requires_grad_() for one in (inner, weights)]
        with torch.enable_grad():
            hidden = self.forward(*leaves)
        inner_grad, weights_grad = torch.autograd.grad(hidden, leaves, grad)
        return hidden.detach(), inner_grad, weights_grad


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
    up, down = stack_names(experts)
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
    routing = Routing(top_k_index, getattr(experts, down).shape[0])

    def layer(name: str, reads: Per, writes: Per) -> Layer:
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return Layer(routing, stack_of(experts, name), bias, (adapters or {}).get(name, ()), reads, writes)

    activation, ends_block = _fusion.get()
    first = layer(up, Per.TOKEN, Per.ROW)
    second = layer(down, Per.ROW, Per.TOKEN)
    one = Pass(first, activation or _OwnActivation(experts), second, ends_block)
    with torch.autocast(device, enabled=False):
        return one(hidden_states.to(dtype), top_k_weights).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)

"""Finds the parts of a loaded model: its blocks, their linear layers, and the model inside a PEFT one."""

import re
from collections.abc import Iterator
from typing import TypeAlias

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from studio.errors import StudioError
from studio.models.families import NOT_TEXT
from studio.models.targets import is_router

CausalLM: TypeAlias = PreTrainedModel | PeftModel


def unwrapped(model: CausalLM) -> PreTrainedModel:
    """The transformers model inside a PEFT one, with the adapter's layers still in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def blocks(model: CausalLM) -> nn.ModuleList:
    """The model's repeated layers."""
    count = model.config.get_text_config().num_hidden_layers
    decoder = unwrapped(model).get_decoder()
    return next(m for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m) == count)


def towers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, the outermost modules of a multimodal model that read pictures or sound."""
    found: dict[str, nn.Module] = {}
    if model.config.get_text_config() is model.config:
        return found
    for name, module in model.named_modules():
        if re.fullmatch(NOT_TEXT, name) and not name.startswith(tuple(f"{outer}." for outer in found)):
            found[name] = module
    return found


def device_of(model: CausalLM) -> torch.device:
    """Where it computes. Its embeddings may lie elsewhere."""
    return next(model.get_output_embeddings().parameters()).device


def context_length(config: PreTrainedConfig) -> int:
    """How many tokens the model can hold. Recurrent models state no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def is_quantized(model: nn.Module) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False))


def linears(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """By name. A LoRA layer counts as one, and its parts do not. Nor does the adapter of experts or a router."""
    for name, child in module.named_children():
        if isinstance(child, ParamWrapper):
            continue
        if isinstance(child, (nn.Linear, Conv1D, LoraLayer)):
            yield prefix + name, child
        else:
            yield from linears(child, f"{prefix}{name}.")


def routers_in(module: nn.Module) -> Iterator[nn.Module]:
    for owner in module.modules():
        children = dict(owner.named_children())
        if "experts" in children:
            yield from (children[name] for name in ("router", "gate") if name in children)


def compressible(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The `linears` that are pruned and rounded. Routers stay whole: a small error there picks other experts."""
    is_mixture = any(name.endswith(".experts") for name, _ in module.named_modules(prefix="block"))
    return (
        (name, one) for name, one in linears(module, prefix) if not (is_mixture and is_router(f".{name}"))
    )


def plain(layer: nn.Module) -> nn.Linear | Conv1D:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def matrix(layer: nn.Module) -> Tensor:
    """A view of the stored weight as [outputs, inputs]. GPT-2 stores it the other way round."""
    base = plain(layer)
    return base.weight.T if isinstance(base, Conv1D) else base.weight


def require_finite(tensor: Tensor, name: str, owner: str, field: str) -> None:
    if not tensor.isfinite().all():
        remedy = "Use an earlier checkpoint, or train again with a lower learning rate."
        raise StudioError(f"{name} of {owner} holds values that are not numbers.", remedy, field=field)

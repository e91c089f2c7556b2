"""Every private or undocumented part of a library that Whetstone relies on.

Tried with torch 2.11 and 2.13, transformers 5.17 and 5.27, peft 0.22 and bitsandbytes 0.50. Each function has a test
in tests/engine/test_compat.py, which fails when the library changes; pyproject.toml holds the upper bounds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


# torch


def cpu_has_amx() -> bool:
    """Whether the CPU has bf16 matrix units, and the system lets this process use them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each tensor, in one kernel launch."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def scale_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies every tensor in place, in one kernel launch."""
    torch._foreach_mul_(list(tensors), factor)


def allocate_moments(adam: torch.optim.AdamW, parameter: Tensor) -> None:
    """Gives a fused AdamW the state that it would create in its first step."""
    adam.state[parameter] = {
        "step": torch.zeros((), device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def step_unless(adam: torch.optim.AdamW, skip: Tensor) -> None:
    """A fused AdamW step that the kernel itself leaves out if `skip`, so that nothing waits for the GPU."""
    vars(adam).update(grad_scale=None, found_inf=skip.float())
    adam.step()


# transformers


def use_builtin_kernels(config: "PreTrainedConfig") -> None:
    """A config.json can name a Hub repository as its attention or experts, whose code would then be run."""
    config._attn_implementation = None
    config._experts_implementation = None


def name_weights_file(config: "PreTrainedConfig", name: str | None) -> None:
    """Makes `from_pretrained` read this file. With None it reads the usual ones, whatever config.json said."""
    vars(config).pop("transformers_weights", None)
    if name:
        config.transformers_weights = name


def forget_quantizer(model: "PreTrainedModel") -> None:
    """transformers marks a model from GGUF as quantized even when it has expanded it, and won't save it."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer:
        quantizer.remove_quantization_config(model)


# peft


def set_lora_dropout(layer: nn.Module, rate: float) -> None:
    """Also leaves the cast of the layer's input to autocast, which keeps no fp32 copy of it."""
    layer.get_submodule("lora_dropout").add_module("default", nn.Dropout(rate) if rate else nn.Identity())
    vars(layer)["cast_input_dtype_enabled"] = False


def adapter_layer_types() -> tuple[type[nn.Module], ...]:
    """The classes of the layers that PEFT puts in place of a model's own."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return BaseTunerLayer, AuxiliaryTrainingWrapper


_UNLOAD = "unload_and_optionally_merge_module"


def set_merge(layer: nn.Module, merge: Callable[..., nn.Module] | None) -> None:
    """PEFT calls `merge(merge=True, ...)` in place of the layer's own merge. None undoes that."""
    vars(layer).pop(_UNLOAD, None)
    if merge:
        vars(layer)[_UNLOAD] = merge


def merge_layer(layer: nn.Module) -> nn.Module:
    """Merges one adapted layer in place, as `merge_and_unload` would, and returns the plain layer."""
    unload = getattr(layer, _UNLOAD, None)
    if unload:
        return unload(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()  # type: ignore[operator]
    return layer.get_base_layer()  # type: ignore[operator]


def pattern_value(patterns: Mapping[str, float], layer: str, default: float) -> float:
    """What an adapter's `alpha_pattern` or `rank_pattern` gives the layer of this name."""
    from peft.utils.other import get_pattern_key

    return patterns.get(get_pattern_key(patterns, layer), default)


# bitsandbytes


def keep_trainable(layer: nn.Module) -> None:
    """For a 4-bit layer: on a CPU, a pass without gradients would repack its weight into a form that has no
    backward pass. Its weight also points back at it, which would keep both until the next collection."""
    vars(layer)["support_avx512bf16_for_cpu"] = False
    vars(layer.weight)["module"] = None


def int8_row_scales(layer: nn.Module) -> Tensor:
    """[outputs]: an 8-bit layer's weight is its stored integers times these."""
    return vars(layer.weight)["SCB"] / 127

"""Every private or undocumented part of a library that Whetstone relies on.

Tried with torch 2.11 and 2.13, transformers 5.17 and 5.27, peft 0.22 and bitsandbytes 0.50. Each function has a test
in tests/engine/test_compat.py, which fails when the library changes; pyproject.toml holds the upper bounds.
"""

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer, ParamWrapper
    from transformers import PreTrainedConfig, PreTrainedModel


# torch


def cpu_has_amx() -> bool:
    """Whether the CPU has bf16 matrix units, and the system lets this process use them."""
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bf16 itself, with AMX or with AVX-512."""
    return cpu_has_amx() or torch.cpu._is_avx512_bf16_supported()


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


def scaled(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    """Each tensor times its own factor, in one kernel launch."""
    return list(torch._foreach_mul(tensors, factors))


def copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, casting it, in one kernel launch."""
    torch._foreach_copy_(targets, sources)


def activation_backward_(grad: Tensor, x: Tensor, gelu: bool) -> None:
    """Overwrites `x` with its gradient, given the gradient of its SiLU, or of its GELU in the tanh form."""
    if gelu:
        torch.ops.aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=x)
    else:
        torch.ops.aten.silu_backward.grad_input(grad, x, grad_input=x)


def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    """y * (grad - Σ grad * y) along the last axis, in one pass."""
    return torch._softmax_backward_data(grad, y, -1, y.dtype)


def fp8_matmul(a: Tensor, b: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """scale * a @ b in `dtype`, from FP8. `b` is stored column after column."""
    return torch._scaled_mm(a, b, scale, _one(a.device), out_dtype=dtype, use_fast_accum=True)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


class Spans(NamedTuple):
    """Where the sequences lie in tensors of [tokens, heads, head size]. The bounds are int32.

    A sequence with fewer queries than keys has their ends lined up.
    """

    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


def _flash_options(scale: float | None, window: int | None) -> dict[str, object]:
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return {"dropout_p": 0.0, "is_causal": True, "scale": scale, **limits}


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    """Causal attention within each sequence, and the log of each query's sum of exp(score), as [heads, tokens].

    A query sees the last `window` keys, its own included. torch 2.11's public `varlen_attn` has no option for
    grouped key heads.
    """
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_forward(q, k, v, *spans, return_debug_mask=False, **options)[:2]


def flash_attention_backward(
    grad: Tensor, saved: Sequence[Tensor], spans: Spans, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. `saved` is q, k, v and the two results, from which the attention weights are made again."""
    no_dropout = grad.new_zeros(2, dtype=torch.int64).view(torch.uint64)
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_backward(
        grad, *saved, *spans, rng_state=no_dropout, unused=no_dropout, **options
    )


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float | None) -> Tensor:
    """As `flash_attention`, for any NVIDIA card, precision and head size. It needs a key head for each query head."""
    ends_lined_up = 2
    return torch.ops.aten._efficient_attention_forward(
        q[None],
        k[None],
        v[None],
        None,
        *spans,
        dropout_p=0.0,
        custom_mask_type=ends_lined_up,
        compute_log_sumexp=True,
        scale=scale,
    )[0].squeeze(0)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs more than its `forward`, in either pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def release_pinned_memory() -> None:
    """Hands back the pinned RAM that torch keeps for reuse. torch 2.11 has no public function for it."""
    torch._C._host_emptyCache()


def abandon_sharded_pass(model: nn.Module) -> None:
    """After an exception within a pass, FSDP would keep blocks gathered and never reduce their gradients."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if not isinstance(module, FSDPModule):
            continue
        if hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        else:  # torch 2.11
            state = module._get_fsdp_state()
            state._root_post_backward_final_callback()
            state._state_ctx.iter_forward_root = None


# kernels


def refuse_hub_kernels() -> None:
    """`get_kernel` downloads code from the Hub and runs it. bitsandbytes calls it unasked, as it is imported on some
    CPUs and in its first pass on a Mac, and so do some of transformers' families. All have code of their own too."""
    if find_spec("kernels"):  # transformers 5.27 brings it.
        vars(import_module("kernels"))["get_kernel"] = _no_kernel


def _no_kernel(repo_id: str, *_: object, **__: object) -> SimpleNamespace:
    if repo_id == "kernels-community/quantization-bitsandbytes":
        return SimpleNamespace(gemm_4bit_forward=None)  # An error would have it urge the user to install one.
    raise FileNotFoundError(f"Whetstone fetches no kernels from the Hub, so not {repo_id}.")


# transformers


def use_builtin_kernels(config: "PreTrainedConfig") -> None:
    """A config.json can name a Hub repository as its attention or experts, whose code would then be run."""
    config._attn_implementation = None
    config._experts_implementation = None


def attention_name(config: "PreTrainedConfig") -> str:
    """The attention function that the modules with this config call, by its name in `AttentionInterface`."""
    return config._attn_implementation_internal


def set_attention_name(config: "PreTrainedConfig", name: str) -> None:
    """Takes effect at once. The model's `set_attn_implementation` is too slow to call for each pass."""
    config._attn_implementation_internal = name


def is_experts(module: nn.Module) -> bool:
    """Whether the module holds stacks of experts, says how they are laid out, and calls `ExpertsInterface`."""
    return hasattr(type(module), "_apply_gate") and {"has_gate", "has_bias", "is_transposed"} <= set(
        vars(module)
    )


def set_experts_name(experts: nn.Module, name: str) -> None:
    """Of the function in `ExpertsInterface` that it calls, as do all the experts that share its config."""
    vars(experts)["config"]._experts_implementation_internal = name


def expert_activation(experts: nn.Module, inner: Tensor) -> Tensor:
    """What the family does between an expert's two products."""
    return experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)  # type: ignore[operator]


def has_plain_gate(experts: nn.Module) -> bool:
    """Whether that is `act_fn` of the first half, times the second half."""
    from transformers.integrations import moe

    return bool(experts.has_gate) and type(experts)._apply_gate is moe._default_apply_gate  # type: ignore[attr-defined]


def takes_custom_attention(model: "PreTrainedModel") -> bool:
    """Whether the model calls `AttentionInterface`, and hands it the keyword arguments that it was given."""
    return model.is_backend_compatible()


def is_recurrent(model: "PreTrainedModel") -> bool:
    """Whether some layer carries a state from token to token. transformers 5.17 has a flag for it; 5.27 has
    dropped the flag, and lists such layers in every config."""
    layer_kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return getattr(model, "_is_stateful", False) or "linear_attention" in layer_kinds


def differs_by_layer(config: "PreTrainedConfig", name: str) -> bool:
    """Whether `per_layer_config` gives some layers a value of their own for this setting."""
    overrides = config.to_dict().get("per_layer_config") or {}
    return any(name in layer for layer in overrides.values())


def expert_activations(experts: nn.Module, expert: int, x: Tensor) -> Tensor:
    """[tokens, width]: what one of a block's stacked experts hands to its down projection, given its input."""
    weight = experts.get_parameter("gate_up_proj")[expert].to(x)
    gate_up = x @ (weight if experts.is_transposed else weight.T)
    if experts.has_bias:
        gate_up += experts.get_parameter("gate_up_proj_bias")[expert].to(x)
    return expert_activation(experts, gate_up)


def silence_gguf_progress() -> None:
    """Makes the GGUF loader's progress bar obey `disable_progress_bar`, as transformers' other bars do."""
    from transformers import modeling_gguf_pytorch_utils
    from transformers.utils import logging

    modeling_gguf_pytorch_utils.tqdm = logging.tqdm


def name_weights_file(config: "PreTrainedConfig", name: str | None) -> None:
    """Makes `from_pretrained` read this file. With None it reads the usual ones, whatever config.json said."""
    vars(config).pop("transformers_weights", None)
    if name:
        config.transformers_weights = name


class _UndispatchedMap(dict[str, torch.device | str]):
    def values(self) -> list[torch.device | str]:  # type: ignore[override]
        return [self[""]]


def device_map_as_given(places: Mapping[str, torch.device | str]) -> dict[str, torch.device | str]:
    """A `device_map` that puts each weight where it says, and does no more. If its values showed a second device,
    accelerate would copy the host's modules to the first for each pass, and bitsandbytes would refuse."""
    return _UndispatchedMap(places)


def ignored_tensors(model: "PreTrainedModel") -> list[str]:
    """Patterns for the tensors that the family's checkpoints hold, and that transformers has no layers for."""
    return sorted(model._keys_to_ignore_on_load_unexpected or ())


def conversion_failures(error: BaseException) -> list[str]:
    """What went wrong as `from_pretrained` stacked or quantized weights. It logs those exceptions, running out of
    memory among them, and raises `error`, which names none."""
    reports = (frame.f_locals.get("loading_info") for frame, _ in traceback.walk_tb(error.__traceback__))
    return [text for report in reports for text in getattr(report, "conversion_errors", {}).values()]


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


def adapter_selector(model: nn.Module) -> Callable[[], None]:
    """A function that makes the adapters as active or disabled as they are now. PEFT's own take tens of
    milliseconds, and a server changes adapters between steps."""
    names = ("_active_adapter", "_disable_adapters")
    kinds = adapter_layer_types()
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    settings = [(vars(layer), {name: getattr(layer, name) for name in names}) for layer in layers]

    def select() -> None:
        for attributes, values in settings:
            attributes.update(values)

    return select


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


def _acting(layer: "LoraLayer") -> list[str]:
    names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    return [name for name in names if name in layer.lora_A]


def is_plain_lora(layer: "LoraLayer") -> bool:
    """Whether the layer, as it is just now, adds to its base's output at most one adapter's `scaling * B A x`.

    Dropout is of no account in an adapter that is not being trained.
    """
    names = _acting(layer)
    if layer.merged or len(names) > 1:
        return False
    return all(
        name not in layer.lora_variant
        and layer.lora_B[name].bias is None
        and (isinstance(layer.lora_dropout[name], nn.Identity) or not layer.lora_A[name].weight.requires_grad)
        for name in names
    )


def acting_lora_parts(layer: "LoraLayer") -> list[tuple[Tensor, Tensor, float]]:
    """As `lora_parts`, of only the adapters that act just now."""
    return [
        (layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in _acting(layer)
    ]


def lora_parts(layer: "LoraLayer") -> list[tuple[Tensor, Tensor, float]]:
    """A [rank, inputs], B [outputs, rank] and the scaling, of each adapter on the layer."""
    return [
        (layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in layer.lora_A
    ]


def _by_expert(lora_a: Tensor, lora_b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """PEFT joins the experts' factors along the rank: A expert by expert, and B rank by rank."""
    return lora_a.unflatten(0, (experts, -1)), lora_b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def lora_factors(layer: nn.Module, parameter: str) -> tuple[Tensor, Tensor, float] | None:
    """Views of A [rank, inputs] and B [outputs, rank], and the scaling, of the LoRA on one parameter of a layer.

    On stacked experts both have the expert first. PEFT nests a wrapper for each parameter that it adapts.
    """
    from peft.tuners.lora import LoraLayer

    while isinstance(layer, LoraLayer) and getattr(layer, "parameter_name", "weight") != parameter:
        layer = layer.base_layer
    if not isinstance(layer, LoraLayer):
        return None
    [(lora_a, lora_b, scaling)] = lora_parts(layer)
    weight = layer.get_base_layer().get_parameter(parameter)
    if weight.dim() == 3:
        lora_a, lora_b = _by_expert(lora_a, lora_b, len(weight))
    return lora_a, lora_b, scaling


def expert_lora_parts(layer: "ParamWrapper") -> list[tuple[Tensor, Tensor, float]]:
    """Views of A as [experts, rank, inputs] and of B as [experts, outputs, rank], and the scaling, of each adapter
    that acts on a stack just now."""
    return [
        (*_by_expert(lora_a, lora_b, layer.num_experts), scaling)
        for lora_a, lora_b, scaling in acting_lora_parts(layer)
    ]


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


def quantized_scales(weight: Tensor) -> list[Tensor]:
    """Those of a 4-bit weight, one for each 64 numbers. Any others are too few to matter."""
    state = vars(weight).get("quant_state")
    return [state.absmax] if state else []


def move_weight(weight: Tensor, device: torch.device) -> None:
    """In place, with all that bitsandbytes keeps beside it if it is in 4 or 8 bits."""
    weight.data = weight.data.to(device)
    parts = vars(weight)
    if parts.get("quant_state"):
        parts["quant_state"].to(device)
    if parts.get("SCB") is not None:
        parts.update(SCB=parts["SCB"].to(device), CB=weight.data)


def int8_row_scales(layer: nn.Module) -> Tensor:
    """[outputs]: an 8-bit layer's weight is its stored integers times these."""
    return vars(layer.weight)["SCB"] / 127

"""A transformers config as GGUF metadata, and back. The way back gives the model that llama.cpp would run."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import AutoConfig, LlamaConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from studio.engine.gguf.writer import Metadata
from studio.models.families import FULL_ATTENTION, SLIDING_ATTENTION, ConfigJson, GgufFamily, family_of_gguf

_FREQUENCY_DIVISORS = "rope_freqs.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
_LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (_FREQUENCY_DIVISORS, _SHORT_FACTORS, _LONG_FACTORS)

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ORIGINAL_CONTEXT = 8192
_HARMLESS_SOFTCAP = 1e4
# What llama.cpp assumes where a file doesn't say.
_DEFAULT_ROPE_BASE = 10_000.0
_DEFAULT_ATTENTION_SOFTCAP = 50.0


def _config_keys(family: GgufFamily) -> dict[str, str]:
    """By GGUF's key, for the values that are the same in both."""
    return {
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": family.mlp_key,
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
        "final_logit_softcapping": "final_logit_softcapping",
    }


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def assumed_query_scalar(config: PreTrainedConfig, family: GgufFamily) -> int:
    """llama.cpp divides attention scores by the root of this, whatever the config said."""
    if config.num_hidden_layers == family.largest_depth:
        return config.hidden_size // config.num_attention_heads
    return head_size(config)


def describe(config: PreTrainedConfig, family: GgufFamily) -> tuple[Metadata, dict[str, Tensor]]:
    """The keys under the architecture's name, and the tensors that hold RoPE scaling."""
    values = {key: getattr(config, name, None) for key, name in _config_keys(family).items()}
    values["vocab_size"] = config.vocab_size
    if not values["feed_forward_length"]:
        values["feed_forward_length"] = 4 * config.hidden_size
    if not family.rotary:
        return values, {}
    values["attention.key_length"] = head_size(config)
    values["attention.value_length"] = head_size(config)
    if family.window_period or family.needs_window_key:
        values["attention.sliding_window"] = config.sliding_window or 0
    if family.window_period:
        period = family.period_of(config.layer_types)
        if period != family.window_period:
            values["attention.sliding_window_pattern"] = period
    if family.always_softcaps:
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            values[key] = float(getattr(config, key) or _HARMLESS_SOFTCAP)
    rope, tensors = _describe_rope(config)
    return values | {f"rope.{key}": value for key, value in rope.items()}, tensors


def _describe_rope(config: PreTrainedConfig) -> tuple[Metadata, dict[str, Tensor]]:
    rope = config.rope_parameters.get(FULL_ATTENTION, config.rope_parameters)
    rope_type = rope["rope_type"]
    width = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    values: dict[str, object] = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}
    local = config.rope_parameters.get(SLIDING_ATTENTION)
    if local:
        values["freq_base_swa"] = float(local["rope_theta"])
    if rope_type == "default":
        return values, {}
    if rope_type == "llama3":
        return values, {_FREQUENCY_DIVISORS: _llama3_divisors(config, width)}
    values["scaling.type"] = rope_type
    values["scaling.original_context_length"] = rope.get(_ORIGINAL_CONTEXT)
    if rope_type != "longrope":
        values["scaling.factor"] = float(rope["factor"])
        return values, {}
    _, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
    values["scaling.attn_factor"] = float(attention_factor)
    return values, {
        _SHORT_FACTORS: torch.tensor(rope["short_factor"], dtype=torch.float32),
        _LONG_FACTORS: torch.tensor(rope["long_factor"], dtype=torch.float32),
    }


def _llama3_divisors(config: PreTrainedConfig, width: int) -> Tensor:
    """[width / 2]: what Llama 3's scaling divides each rotary frequency by."""
    unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return unscaled / scaled


def rebuild(
    metadata: Metadata, names: set[str], rope_tensors: Mapping[str, Tensor]
) -> PreTrainedConfig | None:
    """The config for a file with tensors of these `names`, or None for an architecture with no record."""
    architecture = metadata["general.architecture"]
    prefix = f"{architecture}."
    stored = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    record = family_of_gguf(architecture)
    family = record.gguf
    if not family or stored.get("expert_count"):
        return None
    values = {name: stored[key] for key, name in _config_keys(family).items() if key in stored}
    values["vocab_size"] = stored.get("vocab_size") or len(metadata["tokenizer.ggml.tokens"])
    values["tie_word_embeddings"] = "output.weight" not in names
    for token, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        values[f"{token}_token_id"] = metadata.get(f"tokenizer.ggml.{key}_token_id")
    if not family.rotary:
        return AutoConfig.for_model(record.model_types[0], **values)

    context = values["max_position_embeddings"]
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    if family.optional_biases:
        values["attention_bias"] = "blk.0.attn_q.bias" in names
        values["mlp_bias"] = "blk.0.ffn_up.bias" in names
    if family.always_softcaps:
        values["attn_logit_softcapping"] = stored.get("attn_logit_softcapping", _DEFAULT_ATTENTION_SOFTCAP)
    if family.window_period:
        values["sliding_window"] = stored.get("attention.sliding_window") or context
        values["layer_types"] = _layer_kinds(stored, family)
    rope = _rebuild_rope(stored, values, rope_tensors)
    if family.repeats_original_context:
        values[_ORIGINAL_CONTEXT] = rope.get(_ORIGINAL_CONTEXT, context)
    if family.local_rope:
        local = {"rope_type": "default", "rope_theta": stored.get("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
        rope = {FULL_ATTENTION: rope, SLIDING_ATTENTION: local}
    config = AutoConfig.for_model(record.model_types[0], rope_parameters=rope, **values)
    if family.query_scale:
        config.query_pre_attn_scalar = assumed_query_scalar(config, family)
    return config


def _layer_kinds(stored: Metadata, family: GgufFamily) -> list[str]:
    """The file has a period, or a flag for each block."""
    pattern = stored.get("attention.sliding_window_pattern", family.window_period)
    if isinstance(pattern, int):
        pattern = [index % pattern < pattern - 1 for index in range(stored["block_count"])]
    return [SLIDING_ATTENTION if windowed else FULL_ATTENTION for windowed in pattern]


def _rebuild_rope(stored: Metadata, values: ConfigJson, tensors: Mapping[str, Tensor]) -> ConfigJson:
    context = values["max_position_embeddings"]
    original_context = stored.get("rope.scaling.original_context_length", context)
    width = stored.get("rope.dimension_count") or values["head_dim"]
    rope = {"rope_type": "default", "rope_theta": stored.get("rope.freq_base", _DEFAULT_ROPE_BASE)}
    if width != values["head_dim"]:
        rope["partial_rotary_factor"] = width / values["head_dim"]

    divisors = tensors.get(_FREQUENCY_DIVISORS)
    if divisors is not None:
        # The file holds only the result of Llama 3's rule. Any other is still a factor for each frequency.
        llama3 = rope | _LLAMA3_ROPE
        llama3["factor"] = round(divisors.max().item(), 3)
        llama3[_ORIGINAL_CONTEXT] = _LLAMA3_ORIGINAL_CONTEXT
        if _llama3_divisors(LlamaConfig(rope_parameters=llama3, **values), width).allclose(
            divisors, rtol=1e-4
        ):
            return llama3
        tensors = {_SHORT_FACTORS: divisors, _LONG_FACTORS: divisors}
    if _SHORT_FACTORS in tensors and _LONG_FACTORS in tensors:
        return rope | {
            "rope_type": "longrope",
            _ORIGINAL_CONTEXT: original_context,
            "short_factor": tensors[_SHORT_FACTORS].tolist(),
            "long_factor": tensors[_LONG_FACTORS].tolist(),
            "attention_factor": stored.get("rope.scaling.attn_factor", 1.0),
            "factor": context / original_context,
        }

    rope_type = stored.get("rope.scaling.type", "linear")
    factor = stored.get("rope.scaling.factor")
    if factor and rope_type in ("linear", "yarn"):
        rope["rope_type"] = rope_type
        rope["factor"] = factor
        if rope_type == "yarn":
            rope[_ORIGINAL_CONTEXT] = original_context
    return rope

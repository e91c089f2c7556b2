"""A transformers config as GGUF metadata, and back. The way back gives the model that llama.cpp would run."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import AutoConfig, LlamaConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from studio.engine.gguf.writer import Metadata
from studio.models.architectures.record import (
    FULL_ATTENTION,
    KEY_HEADS,
    MLP_WIDTH,
    SLIDING_ATTENTION,
    WINDOW,
    WINDOW_PATTERN,
    Architecture,
    ConfigJson,
    Keys,
    Shape,
    period_of,
    periodic,
)
from studio.models.families import family_of_gguf

_FREQUENCY_DIVISORS = "rope_freqs.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
_LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (_FREQUENCY_DIVISORS, _SHORT_FACTORS, _LONG_FACTORS)

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_ORIGINAL_CONTEXT = 8192
_UNROTATED = 1e30  # a divisor that leaves no frequency
_DEFAULT_ROPE_BASE = 10_000.0  # what llama.cpp assumes where a file doesn't say

# The config's name for each key that means the same in every architecture.
_COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    MLP_WIDTH: "intermediate_size",
    "attention.head_count": "num_attention_heads",
    KEY_HEADS: "num_key_value_heads",
    "attention.key_length": "head_dim",
}
_FACTORS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
}


def settings_of(config: PreTrainedConfig) -> ConfigJson:
    """A text model's settings, under their usual names as well as the family's own."""
    settings = config.to_dict()
    for usual, own in config.attribute_map.items():
        settings.setdefault(usual, settings.get(own))
    settings["head_dim"] = (
        settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]
    )
    return settings


def assumed_query_scalar(settings: ConfigJson, architecture: Architecture) -> int:
    """llama.cpp divides attention scores by the root of this, whatever the config said."""
    if settings["num_hidden_layers"] == architecture.largest_depth:
        return settings["hidden_size"] // settings["num_attention_heads"]
    return settings["head_dim"]


def _floats(names: Mapping[str, str], settings: ConfigJson) -> Metadata:
    """A config can hold 12 where llama.cpp accepts only 12.0."""
    return {key: float(settings[name]) for key, name in names.items() if settings.get(name) is not None}


def _settings(names: Mapping[str, str], keys: Keys) -> Metadata:
    return {name: keys[key] for key, name in names.items() if key in keys}


def describe(config: PreTrainedConfig, architecture: Architecture) -> tuple[Metadata, dict[str, Tensor]]:
    """The keys under the architecture's name, and the tensors that hold RoPE scaling."""
    settings = settings_of(config)
    keys: Metadata = {key: settings.get(name) for key, name in {**_COUNTS, **architecture.counts}.items()}
    keys |= _floats({**_FACTORS, **architecture.factors}, settings)
    keys |= architecture.derive(settings)
    keys["vocab_size"] = settings["vocab_size"]
    if not architecture.rotary:
        del keys["attention.key_length"]
        return keys, {}
    keys["attention.value_length"] = keys["attention.key_length"]
    if architecture.window_period:
        keys[WINDOW] = settings["sliding_window"] or 0
        period = period_of(settings["layer_types"], architecture.window_period)
        if period != architecture.window_period:
            keys[WINDOW_PATTERN] = period
    keys |= _floats(architecture.rope_factors, settings["rope_parameters"])
    rope, tensors = _describe_rope(config, keys["attention.key_length"])
    return keys | {f"rope.{key}": value for key, value in rope.items()}, tensors


def _describe_rope(config: PreTrainedConfig, head_size: int) -> tuple[Metadata, dict[str, Tensor]]:
    rope = config.rope_parameters.get(FULL_ATTENTION, config.rope_parameters)
    rope_type = rope["rope_type"]
    width = int(head_size * rope.get("partial_rotary_factor", 1))
    values: dict[str, object] = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}
    local = config.rope_parameters.get(SLIDING_ATTENTION)
    if local:
        values["freq_base_swa"] = float(local["rope_theta"])
    if rope_type == "proportional":
        # The pairs and their frequencies are the whole head's, and only the first turn.
        divisors = torch.full([head_size // 2], _UNROTATED, dtype=torch.float32)
        divisors[: width // 2] = 1
        return values | {"dimension_count": head_size}, {_FREQUENCY_DIVISORS: divisors}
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
    metadata: Metadata, shapes: Mapping[str, Shape], rope_tensors: Mapping[str, Tensor]
) -> PreTrainedConfig:
    """The config for a file that `has_record`, with tensors of these `shapes`."""
    family = family_of_gguf(metadata["general.architecture"])
    architecture = family.gguf
    assert architecture
    prefix = f"{architecture.name}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    values = dict(architecture.assumes)
    values |= _settings({**_COUNTS, **_FACTORS, **architecture.counts, **architecture.factors}, keys)
    values["vocab_size"] = shapes["token_embd.weight"][0]
    values["tie_word_embeddings"] = "output.weight" not in shapes
    for token, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        values[f"{token}_token_id"] = metadata.get(f"tokenizer.ggml.{key}_token_id")
    if not architecture.rotary:
        return AutoConfig.for_model(family.model_types[0], **values)

    context = values["max_position_embeddings"]
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    if architecture.optional_biases:
        values["attention_bias"] = any(name.endswith("attn_q.bias") for name in shapes)
        values["mlp_bias"] = "blk.0.ffn_up.bias" in shapes
    if architecture.window_period:
        values["sliding_window"] = keys.get(WINDOW) or context
        values["layer_types"] = _layer_kinds(keys, architecture)
    if architecture.query_scale:
        values["query_pre_attn_scalar"] = assumed_query_scalar(values, architecture)
    rope = {**_rebuild_rope(keys, values, rope_tensors), **_settings(architecture.rope_factors, keys)}
    values |= architecture.recover(keys, shapes)
    rope |= values.pop("rope_parameters", {})
    if architecture.repeats_original_context:
        values[_ORIGINAL_CONTEXT] = rope.get(_ORIGINAL_CONTEXT, context)
    if architecture.local_rope:
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", _DEFAULT_ROPE_BASE)}
        rope = {FULL_ATTENTION: rope, SLIDING_ATTENTION: local}
    return AutoConfig.for_model(family.model_types[0], rope_parameters=rope, **values)


def has_record(metadata: Metadata) -> bool:
    """Mixtral's files have Llama's architecture, with experts that its record knows nothing of."""
    architecture = family_of_gguf(metadata["general.architecture"]).gguf
    if not architecture:
        return False
    return "expert_count" in architecture.counts or not metadata.get(f"{architecture.name}.expert_count")


def _layer_kinds(keys: Keys, architecture: Architecture) -> list[str]:
    """The file has a period, or a flag for each block."""
    pattern = keys.get(WINDOW_PATTERN, architecture.window_period)
    if isinstance(pattern, int):
        return periodic(pattern, keys["block_count"], SLIDING_ATTENTION)
    return [SLIDING_ATTENTION if windowed else FULL_ATTENTION for windowed in pattern]


def _rebuild_rope(stored: Keys, values: ConfigJson, tensors: Mapping[str, Tensor]) -> ConfigJson:
    context = values["max_position_embeddings"]
    original_context = stored.get("rope.scaling.original_context_length", context)
    width = stored.get("rope.dimension_count") or values["head_dim"]
    rope = {"rope_type": "default", "rope_theta": stored.get("rope.freq_base", _DEFAULT_ROPE_BASE)}
    if width != values["head_dim"]:
        rope["partial_rotary_factor"] = width / values["head_dim"]

    divisors = tensors.get(_FREQUENCY_DIVISORS)
    if divisors is not None and divisors.max() > _UNROTATED / 2:
        return rope | {
            "rope_type": "proportional",
            "partial_rotary_factor": float((divisors == 1).float().mean()),
        }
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

"""A transformers config as GGUF metadata, and back. The way back gives the model that llama.cpp would run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from studio.models.families import FAMILIES, Family, window_period

_NAMES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
}
_NO_CAP = 1e4  # For Gemma 2, llama.cpp always applies a cap.
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL = "original_max_position_embeddings"
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def assumed_query_scalar(config: Any, family: Family) -> int:
    """llama.cpp divides attention scores by the root of this, whatever the config said."""
    largest = config.num_hidden_layers == family.largest_depth
    return config.hidden_size // config.num_attention_heads if largest else head_size(config)


def describe(config: Any, family: Family) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys under the architecture's name, and the tensors that hold RoPE scaling."""
    values = {key: getattr(config, name, None) for key, name in _NAMES.items()}
    values["vocab_size"] = config.vocab_size
    if family.architecture == "gpt2":
        return values | {"feed_forward_length": config.n_inner or 4 * config.hidden_size}, {}
    values["attention.key_length"] = values["attention.value_length"] = head_size(config)
    if family.window_period or family.architecture == "phi3":
        values["attention.sliding_window"] = config.sliding_window or 0
    if family.window_period and (period := window_period(config.layer_types, family)) != family.window_period:
        values["attention.sliding_window_pattern"] = period
    if family.architecture == "gemma2":
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            values[key] = float(getattr(config, key) or _NO_CAP)
    rope, tensors = _describe_rope(config)
    return values | {f"rope.{key}": value for key, value in rope.items()}, tensors


def _describe_rope(config: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    width, kind = int(head_size(config) * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    values: dict[str, Any] = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}
    if local := config.rope_parameters.get("sliding_attention"):
        values["freq_base_swa"] = float(local["rope_theta"])
    if kind == "default":
        return values, {}
    if kind == "llama3":
        return values, {ROPE_TENSORS[0]: _divisors(config, width)}
    values |= {"scaling.type": kind, "scaling.original_context_length": rope.get(_ORIGINAL)}
    if kind != "longrope":
        return values | {"scaling.factor": float(rope["factor"])}, {}
    values["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    factors = (torch.tensor(rope[key], dtype=torch.float32) for key in ("short_factor", "long_factor"))
    return values, dict(zip(ROPE_TENSORS[1:], factors, strict=True))


def _divisors(config: Any, width: int) -> Tensor:
    """What Llama 3's scaling divides each rotary frequency by."""
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    return plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]


def rebuild(metadata: Mapping[str, Any], names: set[str], rope_tensors: Mapping[str, Tensor]) -> Any:
    """The config for a file with tensors of these `names`, or None for an architecture with no entry."""
    architecture = metadata["general.architecture"]
    kind = next((kind for kind, family in FAMILIES.items() if family.architecture == architecture), None)
    found = {
        key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")
    }
    if not kind or found.get("expert_count"):
        return None
    family = FAMILIES[kind]
    values = {name: found[key] for key, name in _NAMES.items() if key in found}
    values["vocab_size"] = found.get("vocab_size") or len(metadata["tokenizer.ggml.tokens"])
    values["tie_word_embeddings"] = "output.weight" not in names
    for token, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        values[f"{token}_token_id"] = metadata.get(f"tokenizer.ggml.{key}_token_id")
    if architecture == "gpt2":
        values["n_inner"] = values.pop("intermediate_size")
        return AutoConfig.for_model(kind, **values)
    values.setdefault("num_key_value_heads", values["num_attention_heads"])
    values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
    if architecture == "llama":
        values |= {"attention_bias": "blk.0.attn_q.bias" in names, "mlp_bias": "blk.0.ffn_up.bias" in names}
    if architecture == "gemma2":
        values["attn_logit_softcapping"] = found.get("attn_logit_softcapping", 50.0)
    if family.window_period:
        values["sliding_window"] = found.get("attention.sliding_window") or values["max_position_embeddings"]
        values["layer_types"] = _layer_types(found, family)
    rope = _rebuild_rope(found, values, rope_tensors)
    if architecture == "phi3":
        values[_ORIGINAL] = rope.get(_ORIGINAL, values["max_position_embeddings"])
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": found.get("rope.freq_base_swa", 10_000.0)}
        rope = {"full_attention": rope, "sliding_attention": local}
    config = AutoConfig.for_model(kind, rope_parameters=rope, **values)
    if family.query_scale:
        config.query_pre_attn_scalar = assumed_query_scalar(config, family)
    return config


def _layer_types(found: Mapping[str, Any], family: Family) -> list[str]:
    windowed = found.get("attention.sliding_window_pattern", family.window_period)
    if isinstance(windowed, int):
        windowed = [index % windowed < windowed - 1 for index in range(found["block_count"])]
    return ["sliding_attention" if one else "full_attention" for one in windowed]


def _rebuild_rope(
    found: Mapping[str, Any], values: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": found.get("rope.freq_base", 10_000.0)}
    width, context = found.get("rope.dimension_count", values["head_dim"]), values["max_position_embeddings"]
    if width != values["head_dim"]:
        rope["partial_rotary_factor"] = width / values["head_dim"]
    original = {_ORIGINAL: found.get("rope.scaling.original_context_length", context)}
    divisors, short, long = map(tensors.get, ROPE_TENSORS)
    if divisors is not None:
        # The file holds only the result of Llama 3's rule. Any other is still a factor for each frequency.
        usual = rope | _LLAMA3 | {"factor": round(divisors.max().item(), 3), _ORIGINAL: 8192}
        trial = AutoConfig.for_model("llama", rope_parameters=usual, **values)
        if _divisors(trial, width).allclose(divisors, rtol=1e-4):
            return usual
        short = long = divisors
    if short is not None and long is not None:
        factors = {"short_factor": short.tolist(), "long_factor": long.tolist()}
        scale = {"attention_factor": found.get("rope.scaling.attn_factor", 1.0)}
        return (
            rope
            | original
            | factors
            | scale
            | {"rope_type": "longrope", "factor": context / original[_ORIGINAL]}
        )
    kind = found.get("rope.scaling.type", "linear")
    if kind in ("linear", "yarn") and (factor := found.get("rope.scaling.factor")):
        return rope | {"rope_type": kind, "factor": factor} | (original if kind == "yarn" else {})
    return rope

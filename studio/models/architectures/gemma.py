"""Gemma 2, 3 and 4."""

from collections.abc import Mapping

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
    Place,
    Shape,
)

_GELU = ("gelu_pytorch_tanh", "gelu_new")
_ATTENTION_CAP = "attn_logit_softcapping"
_LOGIT_CAP = "final_logit_softcapping"
_HARMLESS_CAP = 1e4
# What llama.cpp assumes where a file doesn't say.
_DEFAULT_ATTENTION_CAP = 50.0
_DEFAULT_LOGIT_CAP = 30.0

GEMMA2 = Architecture(
    "gemma2",
    activations=_GELU,
    rope_types=("default",),
    # llama.cpp caps attention scores and logits, whether or not the model does.
    derive=lambda config: {cap: float(config[cap] or _HARMLESS_CAP) for cap in (_ATTENTION_CAP, _LOGIT_CAP)},
    recover=lambda keys, _: {_ATTENTION_CAP: keys.get(_ATTENTION_CAP, _DEFAULT_ATTENTION_CAP)},
    norm_offset=True,
    window_period=2,
    query_scale="attn_q",
    largest_depth=46,
    own_head=False,
)

GEMMA3 = Architecture(
    "gemma3",
    activations=_GELU,
    rope_types=("default", "linear"),
    local_rope=True,
    norm_offset=True,
    window_period=6,
    query_scale="attn_q_norm",
    largest_depth=62,
    ollama_tokenizers=("default",),
)


def _by_block(config: ConfigJson, name: str) -> list[int]:
    own = {int(index): values for index, values in (config.get("per_layer_config") or {}).items()}
    return [own.get(index, {}).get(name, config[name]) for index in range(config["num_hidden_layers"])]


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def _each(keys: Keys, key: str) -> list[int]:
    return keys[key] if isinstance(keys[key], list) else [keys[key]] * keys["block_count"]


def _gemma4_keys(config: ConfigJson) -> Keys:
    """Blocks with full attention have larger heads and may have fewer. The last block is always one of them."""
    shared = config["num_kv_shared_layers"]
    own = config["num_hidden_layers"] - shared
    narrow = config["intermediate_size"]
    wide = 2 * narrow if config["use_double_wide_mlp"] else narrow
    return {
        WINDOW_PATTERN: [kind == SLIDING_ATTENTION for kind in config["layer_types"]],
        KEY_HEADS: _one_or_each(_by_block(config, "num_key_value_heads")),
        MLP_WIDTH: _one_or_each([narrow] * own + [wide] * shared),
        "attention.key_length": _by_block(config, "head_dim")[-1],
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length_swa": config["head_dim"],
        "rope.dimension_count_swa": config["head_dim"],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        _LOGIT_CAP: float(config[_LOGIT_CAP] or 0),
    }


def _gemma4_settings(keys: Keys, shapes: Mapping[str, Shape]) -> ConfigJson:
    kinds = [SLIDING_ATTENTION if windowed else FULL_ATTENTION for windowed in keys[WINDOW_PATTERN]]
    key_heads = _each(keys, KEY_HEADS)
    widths = _each(keys, MLP_WIDTH)
    return {
        "layer_types": kinds,
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys["attention.key_length"],
        "num_key_value_heads": max(key_heads),
        "num_global_key_value_heads": key_heads[-1],
        "attention_k_eq_v": f"blk.{kinds.index(FULL_ATTENTION)}.attn_v.weight" not in shapes,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": keys["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": shapes["token_embd.weight"][0],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in shapes,
        _LOGIT_CAP: keys.get(_LOGIT_CAP, _DEFAULT_LOGIT_CAP) or None,
    }


def _unsupported_gemma4(config: ConfigJson) -> str | None:
    return "attention to later tokens" if config.get("use_bidirectional_attention") == "all" else None


GEMMA4 = Architecture(
    "gemma4",
    activations=_GELU,
    rope_types=("proportional",),
    assumes={"attention_bias": False},
    unsupported=_unsupported_gemma4,
    counts={
        WINDOW: "sliding_window",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    },
    derive=_gemma4_keys,
    recover=_gemma4_settings,
    local_rope=True,
    places={
        "layer_scalar": [Place("layer_output_scale.weight")],
        "router.scale": [Place("ffn_gate_inp.scale")],
        "router.per_expert_scale": [Place("ffn_down_exps.scale")],
        "experts.gate_up_proj": [Place("ffn_gate_up_exps.weight")],
        "experts.down_proj": [Place("ffn_down_exps.weight")],
    },
    tokenizer="gemma4",
    ollama_tokenizers=("gemma4",),
)

"""Qwen2, Qwen3 and Qwen3.5, dense and with experts."""

from collections.abc import Mapping
from dataclasses import replace

from studio.models.architectures.record import (
    LINEAR_ATTENTION,
    Architecture,
    ConfigJson,
    Keys,
    Place,
    Shape,
    experts,
    filters,
    period_of,
    periodic,
)

_EXPERT_COUNTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}

QWEN2 = Architecture("qwen2")
QWEN3 = Architecture("qwen3", ollama_tokenizers=("qwen2",))
QWEN3_MOE = Architecture(
    "qwen3moe",
    assumes={"norm_topk_prob": True, "decoder_sparse_step": 1},
    unsupported=lambda config: "blocks without experts" if config.get("mlp_only_layers") else None,
    counts=_EXPERT_COUNTS,
    places=experts("mlp.experts"),
    ollama_tokenizers=("qwen2",),
)

_ATTENTION_PERIOD = 4
_ROPE_SECTIONS = [11, 11, 10]


def _value_heads(config: ConfigJson, size: int) -> list[int]:
    """The model has together the value heads that share a key head. llama.cpp takes one of each group in turn."""
    heads = config["linear_num_value_heads"]
    shared = heads // config["linear_num_key_heads"]
    width = size // heads
    in_turn = sorted(range(heads), key=lambda head: head % shared)
    return [head * width + offset for head in in_turn for offset in range(width)]


def _queries_keys_values(config: ConfigJson, size: int) -> list[int]:
    start = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return [*range(start), *(start + row for row in _value_heads(config, size - start))]


def _delta_net_keys(config: ConfigJson) -> Keys:
    return {
        "full_attention_interval": period_of(config["layer_types"], _ATTENTION_PERIOD),
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "rope.dimension_sections": [*config["rope_parameters"].get("mrope_section", _ROPE_SECTIONS), 0][:4],
        # llama.cpp takes these two for granted. Ollama reads them.
        "ssm.v_head_reordered": True,
        "rope.mrope_interleaved": True,
    }


def _delta_net_settings(keys: Keys, _: Mapping[str, Shape]) -> ConfigJson:
    depth = keys["block_count"] - keys.get("nextn_predict_layers", 0)  # Those only draft further tokens.
    period = keys.get("full_attention_interval", _ATTENTION_PERIOD)
    return {
        "num_hidden_layers": depth,
        "layer_types": periodic(period, depth, LINEAR_ATTENTION),
        "linear_value_head_dim": keys["ssm.state_size"],
        "rope_parameters": {
            "mrope_section": keys["rope.dimension_sections"][:3],
            "mrope_interleaved": True,
            "partial_rotary_factor": keys["rope.dimension_count"] / keys["attention.key_length"],
        },
    }


def _unsupported_delta_net(config: ConfigJson) -> str | None:
    if config.get("linear_key_head_dim") != config.get("linear_value_head_dim"):
        return "keys and values of different sizes"
    if not period_of(config.get("layer_types") or (), _ATTENTION_PERIOD):
        return "uneven order of linear-attention blocks"
    return None


QWEN3_5 = Architecture(
    "qwen35",
    unsupported=_unsupported_delta_net,
    counts={
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    derive=_delta_net_keys,
    recover=_delta_net_settings,
    norm_offset=True,
    places={
        "linear_attn.in_proj_qkv.weight": [Place("attn_qkv.weight", outputs=_queries_keys_values)],
        "linear_attn.in_proj_z.weight": [Place("attn_gate.weight", outputs=_value_heads)],
        "linear_attn.in_proj_a.weight": [Place("ssm_alpha.weight", outputs=_value_heads)],
        "linear_attn.in_proj_b.weight": [Place("ssm_beta.weight", outputs=_value_heads)],
        "linear_attn.conv1d.weight": [
            Place("ssm_conv1d.weight", outputs=_queries_keys_values, shape=filters)
        ],
        "linear_attn.dt_bias": [Place("ssm_dt.bias", outputs=_value_heads)],
        "linear_attn.A_log": [Place("ssm_a", outputs=_value_heads, values="decay")],
        "linear_attn.norm.weight": [Place("ssm_norm.weight")],  # the one norm with no offset
        "linear_attn.out_proj.weight": [Place("ssm_out.weight", inputs=_value_heads)],
    },
    ollama_tokenizers=("qwen35", "qwen2"),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen35moe",
    counts={
        **QWEN3_5.counts,
        **_EXPERT_COUNTS,
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    places={**QWEN3_5.places, **experts("mlp.experts")},
)

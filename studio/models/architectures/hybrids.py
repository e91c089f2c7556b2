"""LFM2 and Granite. A file marks their convolutional and Mamba blocks by giving them no key heads."""

from collections.abc import Mapping
from dataclasses import replace

from studio.models.architectures.record import (
    FULL_ATTENTION,
    KEY_HEADS,
    LINEAR_ATTENTION,
    MLP_WIDTH,
    Architecture,
    ConfigJson,
    Keys,
    Place,
    Shape,
    experts,
    filters,
    gate_and_up,
)

_ATTENTION = (FULL_ATTENTION, "attention")  # Granite's published configs have the second.


def _key_heads(config: ConfigJson) -> list[int]:
    return [config["num_key_value_heads"] if kind in _ATTENTION else 0 for kind in config["layer_types"]]


def _layers(keys: Keys, other_kind: str) -> ConfigJson:
    return {
        "layer_types": [FULL_ATTENTION if heads else other_kind for heads in keys[KEY_HEADS]],
        "num_key_value_heads": max(keys[KEY_HEADS]),
    }


def _lfm2_keys(config: ConfigJson) -> Keys:
    """The config's width of the MLP can be the one from before transformers adjusts it."""
    width = config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        width = 2 * width // 3
        if config["block_ffn_dim_multiplier"] is not None:
            width = int(config["block_ffn_dim_multiplier"] * width)
            width += -width % config["block_multiple_of"]
    return {KEY_HEADS: _key_heads(config), MLP_WIDTH: width}


LFM2 = Architecture(
    "lfm2",
    assumes={"conv_bias": False},
    counts={"shortconv.l_cache": "conv_L_cache"},
    factors={"attention.layer_norm_rms_epsilon": "norm_eps"},
    derive=_lfm2_keys,
    recover=lambda keys, _: {**_layers(keys, "conv"), "block_auto_adjust_ff_dim": False},
    places={"conv.conv.weight": [Place("shortconv.conv.weight", shape=filters)]},
    tokenizer="lfm2",
)

GRANITE = Architecture(
    "granite",
    interleaved=True,
    optional_biases=True,
    factors={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)

_ROTATES = "rope.scaling.finetuned"
_MAMBA_EXPANSION = 2


def _mamba_keys(config: ConfigJson) -> Keys:
    return {
        KEY_HEADS: _key_heads(config),
        "ssm.inner_size": _MAMBA_EXPANSION * config["hidden_size"],
        _ROTATES: config["position_embedding_type"] == "rope",
    }


def _mamba_settings(keys: Keys, shapes: Mapping[str, Shape]) -> ConfigJson:
    return {
        **_layers(keys, LINEAR_ATTENTION),
        "position_embedding_type": "rope" if keys.get(_ROTATES, True) else "nope",
        "mamba_d_head": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
        "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in shapes),
        "num_local_experts": keys.get("expert_count", 0),
        "num_experts_per_tok": keys.get("expert_used_count", 0),
        "shared_intermediate_size": keys["expert_shared_feed_forward_length"]
        if keys.get("expert_count")
        else keys[MLP_WIDTH],
    }


def _column(shape: Shape) -> Shape:
    return *shape, 1


_MAMBA = {
    "mamba.conv1d.weight": [Place("ssm_conv1d.weight", shape=filters)],
    "mamba.dt_bias": [Place("ssm_dt.bias")],
    "mamba.A_log": [Place("ssm_a", values="decay", shape=_column)],
    "mamba.D": [Place("ssm_d", shape=_column)],
}
_SHARED_MLP_ALONE = {
    "shared_mlp.input_linear.weight": gate_and_up(""),
    "shared_mlp.output_linear.weight": [Place("ffn_down.weight")],
}
_GRANITE4_EXPERTS = replace(
    GRANITE,
    name="granitehybrid",
    # With several groups, llama.cpp would normalize each by itself, which transformers does not.
    assumes={"mamba_expand": _MAMBA_EXPANSION, "mamba_n_groups": 1, "mamba_proj_bias": False},
    counts={
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
    },
    derive=_mamba_keys,
    recover=_mamba_settings,
    places={
        **_MAMBA,
        **experts("block_sparse_moe.experts"),
        "block_sparse_moe.router.weight": [Place("ffn_gate_inp.weight")],
        "shared_mlp.input_linear.weight": gate_and_up("_shexp"),
        "shared_mlp.output_linear.weight": [Place("ffn_down_shexp.weight")],
    },
)
_GRANITE4_DENSE = replace(
    _GRANITE4_EXPERTS,
    counts={**_GRANITE4_EXPERTS.counts, MLP_WIDTH: "shared_intermediate_size"},
    places={**_MAMBA, **_SHARED_MLP_ALONE},
)
_GRANITE4_WITHOUT_MAMBA = replace(
    GRANITE,
    assumes={"position_embedding_type": "rope", "num_local_experts": 0},
    counts={MLP_WIDTH: "shared_intermediate_size"},
    places=_SHARED_MLP_ALONE,
)


def _granite4_variant(config: ConfigJson) -> Architecture | None:
    kinds = config.get("layer_types")
    if kinds and all(kind in _ATTENTION for kind in kinds):
        return _GRANITE4_WITHOUT_MAMBA
    return None if config.get("num_local_experts") else _GRANITE4_DENSE


GRANITE4 = replace(_GRANITE4_EXPERTS, variant=_granite4_variant)

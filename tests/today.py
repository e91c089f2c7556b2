"""Tiny random checkpoints of today's families, each in the class and the layout that its makers publish."""

import copy
from dataclasses import dataclass, field

from tests import tiny

VOCABULARY = 384  # The ids past the tokenizer's own stand for pictures and sound.


@dataclass(frozen=True)
class Published:
    """With `towers`, the checkpoint is multimodal, and `text` is its text_config. None removes a common setting."""

    model_type: str
    text: dict = field(default_factory=dict)
    towers: dict = field(default_factory=dict)


_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_TIED = {"tie_word_embeddings": True}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64, "intermediate_size": None}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def _rope(rope_type="default", **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e6, **values}}


def _yarn(**values):
    return _rope("yarn", factor=4.0, original_max_position_embeddings=128, **values)


def _qwen_vision(**values):
    sizes = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    return {"vision_config": sizes | values}


_QWEN_VISION = _qwen_vision(num_position_embeddings=16)
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_QWEN3_5 = _DELTA_NET | _rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN4 = _QWEN3_5 | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "hc_lowrank": 16,
    "indexer_n_heads": 2,
    "indexer_head_dim": 32,
    "indexer_budget": 2048,
}

_PER_LAYER_INPUTS = {
    "num_hidden_layers": 4,
    "layer_types": 2 * _WINDOWS["layer_types"],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4 = _WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_GEMMA4_LARGE = _GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_VISION = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
_GEMMA4_AUDIO = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 64,
    "subsampling_conv_channels": [16, 8],
}
_PATCHES = {"image_size": 28, "patch_size": 14}
_PIXTRAL = {"vision_config": _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 32}}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_NEMOTRON = _ROUTED | {
    "num_hidden_layers": None,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 64,
}
_GRANITE = _TIED | {
    "head_dim": None,
    "shared_intermediate_size": 128,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}

FAMILIES = {
    "qwen3": Published("qwen3", _TIED),
    "qwen3-moe": Published("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3-next": Published("qwen3_next", _DELTA_NET | _SHARED_EXPERT),
    "qwen3.5": Published("qwen3_5", _QWEN3_5 | _TIED, _QWEN_VISION | _TIED),
    "qwen3.5-moe": Published("qwen3_5_moe", _QWEN3_5 | _SHARED_EXPERT, _QWEN_VISION),
    "qwen4": Published("qwen4", _QWEN4, _QWEN_VISION),
    "qwen4-moe": Published("qwen4_moe", _QWEN4 | _SHARED_EXPERT, _QWEN_VISION),
    "qwen3-vl": Published(
        "qwen3_vl",
        _rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        _qwen_vision(num_position_embeddings=16, deepstack_visual_indexes=[0]),
    ),
    "qwen2.5-vl": Published(
        "qwen2_5_vl",
        _rope(mrope_section=[4, 2, 2]) | {"head_dim": None},
        _qwen_vision(fullatt_block_indexes=[0]),
    ),
    "gemma3": Published(
        "gemma3",
        _WINDOWS | {"query_pre_attn_scalar": 16},
        {"vision_config": _TOWER | _PATCHES | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    "gemma4-e": Published(
        "gemma4",
        _GEMMA4 | _PER_LAYER_INPUTS | {"use_double_wide_mlp": True},
        {"vision_config": _GEMMA4_VISION | {"use_clipped_linears": True}, "audio_config": _GEMMA4_AUDIO},
    ),
    "gemma4-dense": Published("gemma4", _GEMMA4_LARGE, {"vision_config": _GEMMA4_VISION}),
    "gemma4-moe": Published(
        "gemma4",
        _GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
        {"vision_config": _GEMMA4_VISION},
    ),
    "gemma4-unified": Published(
        "gemma4_unified",
        _GEMMA4_LARGE | {"hidden_size_per_layer_input": None},
        {
            "vision_config": {
                "patch_size": 4,
                "mm_embed_dim": 64,
                "mm_posemb_size": 16,
                "output_proj_dims": 64,
            },
            "audio_config": {"audio_embed_dim": 64},
        },
    ),
    "gpt-oss": Published(
        "gpt_oss",
        _WINDOWS
        | _yarn(beta_fast=32.0, beta_slow=1.0, truncate=False)
        | {"intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "mistral-small3": Published(
        "mistral3", {"model_type": "mistral"}, _PIXTRAL | {"tie_word_embeddings": False}
    ),
    "ministral3": Published(
        "mistral3",
        {"model_type": "ministral3"}
        | _TIED
        | _yarn(beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1),
        _PIXTRAL,
    ),
    "mixtral": Published("mixtral", {"num_local_experts": 8, "intermediate_size": 64}),
    "muse-glimmer": Published(
        "muse_glimmer",
        _WINDOWS,
        {
            "vision_config": _TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
            "out_hidden_size": 256,
            "projector_hidden_size": 64,
        },
    ),
    "lfm2": Published(
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": None},
    ),
    "lfm3": Published(
        "lfm3", _WINDOWS | {"num_hidden_layers": 3, "layer_types": ["conv", *_WINDOWS["layer_types"]]}
    ),
    "granite4-h": Published(
        "granitemoehybrid",
        _GRANITE | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    ),
    "smollm3": Published("smollm3", _TIED | {"no_rope_layers": [1, 0], "head_dim": None}),
    "phi4-mini": Published(
        "phi3",
        _TIED
        | {"head_dim": None, "original_max_position_embeddings": 128, "sliding_window": 1024}
        | _rope("longrope", partial_rotary_factor=0.75, short_factor=[1.0] * 6, long_factor=[2.0] * 6),
    ),
    "glm4.7-flash": Published(
        "glm4_moe_lite",
        _ROUTED
        | {"head_dim": None, "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 64}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32},
    ),
    "nemotron-h": Published("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "nemotron3-moe": Published("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "ME*E"}),
}


def config(name, **overrides):
    """`overrides` are settings of the text model."""
    from transformers import AutoConfig

    family = copy.deepcopy(FAMILIES[name])
    text = {key: value for key, value in (_COMMON | family.text | overrides).items() if value is not None}
    text["bos_token_id"] = None
    if not family.towers:
        return AutoConfig.for_model(family.model_type, **text)
    whole = AutoConfig.for_model(family.model_type, text_config=text, **family.towers)
    placeholders = [key for key in vars(whole) if key.endswith(("_token_id", "_token_index"))]
    for number, key in enumerate(placeholders, 1):
        if not key.startswith(("bos", "eos", "pad")):
            setattr(whole, key, text["vocab_size"] - number)
    return whole


def published_class(name):
    """The auto class that gives the class of the published checkpoint."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if FAMILIES[name].towers else AutoModelForCausalLM


def model(name, seed=0, **overrides):
    import torch

    torch.manual_seed(seed)
    made = published_class(name).from_config(config(name, **overrides), attn_implementation="eager")
    made.generation_config.eos_token_id = _COMMON["eos_token_id"]
    with torch.no_grad():
        for key, weight in made.named_parameters():
            if weight.ndim >= 2 and not weight.any():  # Zeros would hide the layer.
                weight.normal_(std=0.05)
            if key.endswith("norm.weight"):  # Equal weights would hide a norm that is mixed up with another.
                weight.add_(torch.randn_like(weight), alpha=0.1)
            if name.startswith("gemma4") and key.endswith("q_norm.weight"):
                weight.mul_(len(weight) ** -0.5)  # Its attention has no other scale.
    return made.eval()


def save(folder, name, seed=0, dtype="bfloat16", **overrides):
    import torch

    model(name, seed, **overrides).to(getattr(torch, dtype)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    if FAMILIES[name].towers:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}', encoding="utf-8")
    return folder

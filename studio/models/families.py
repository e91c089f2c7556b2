"""The model families that can be written as GGUF, and how llama.cpp runs each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    """`architecture` is llama.cpp's name. The rest says where it differs from transformers' Llama."""

    architecture: str
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    # Rotary pairs are neighbouring rows of Q and K, not the two halves of a head.
    interleaved: bool = False
    # Norm weights are stored with 1 added.
    norm_offset: bool = False
    # Every n-th block attends to everything, the others to a window. 0: llama.cpp applies no window.
    window_period: int = 0
    # The tensor that absorbs an attention scale other than llama.cpp's own.
    query_scale: str | None = None
    # With this many blocks, llama.cpp assumes the 27B model's attention scale.
    largest_depth: int = 0
    # Whether llama.cpp reads an output head apart from the embeddings.
    own_head: bool = True


_GELU = ("gelu_pytorch_tanh", "gelu_new")
_LLAMA = Family("llama", rope_types=("default", "linear", "yarn", "llama3", "longrope"), interleaved=True)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "gemma2": Family(
        "gemma2",
        _GELU,
        ("default",),
        norm_offset=True,
        window_period=2,
        query_scale="attn_q",
        largest_depth=46,
        own_head=False,
    ),
    "gemma3_text": Family(
        "gemma3",
        _GELU,
        ("default", "linear"),
        norm_offset=True,
        window_period=6,
        query_scale="attn_q_norm",
        largest_depth=62,
    ),
    "phi3": Family("phi3", rope_types=("default", "longrope")),
    "gpt2": Family("gpt2", _GELU),
}
FAMILY_NAMES = "Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3, Phi-3 and GPT-2"


def gguf_obstacle(config: Mapping[str, Any]) -> str | None:
    """Why the model with this config.json cannot be written as GGUF, or None if it can."""
    if config.get("model_type") == "gemma3":  # Its text model is written, without the vision tower.
        config = {**config.get("text_config", {}), "model_type": "gemma3_text"}
    family = FAMILIES.get(config.get("model_type", ""))
    if not family:
        kind = config.get("model_type", "such")
        return f"GGUF is unavailable for {kind} models: Whetstone writes it for {FAMILY_NAMES}."
    feature = _unsupported_feature(config, family)
    return feature and f"GGUF is unavailable for this model: llama.cpp would not follow its {feature}."


def _unsupported_feature(config: Mapping[str, Any], family: Family) -> str | None:
    for key in ("hidden_activation", "hidden_act", "activation_function"):
        if config.get(key):
            if config[key] not in family.activations:
                return f"{config[key]} activation"
            break
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get("full_attention", rope)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if {"su": "longrope"}.get(kind, kind) not in family.rope_types:
        return f"{kind} RoPE scaling"
    if family.window_period and window_period(config.get("layer_types") or (), family) is None:
        return "uneven order of sliding-window blocks"
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        return "attention scaling"
    return None


def window_period(layer_types: list[str] | tuple[()], family: Family) -> int | None:
    """The n for which every n-th block has full attention, if there is one."""
    full = [kind == "full_attention" for kind in layer_types]
    periods = (family.window_period, *range(1, len(full) + 2))
    return next((n for n in periods if full == [index % n == n - 1 for index in range(len(full))]), None)


# The modules of a multimodal checkpoint that read pictures or sound. Tuning on text leaves them alone.
NOT_TEXT = r".*(vision|visual|audio|multi_modal).*"


def common_name(tensor: str) -> str:
    """A tensor's name in any copy of a model. GPT-2's own files leave out the prefix that transformers writes."""
    return tensor.removeprefix("transformer.")

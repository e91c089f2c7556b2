"""One record for each model family: all that the planner, the fused layers and GGUF know of it by name.

The defaults describe transformers' Llama, unless a comment says otherwise, and stand for any family that has no
record. To add a family, add its record to `FAMILIES`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

ConfigJson = Mapping[str, Any]

# Layer kinds: how a block mixes tokens, by the names in a config's `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
ATTENTION_KINDS = frozenset({FULL_ATTENTION, SLIDING_ATTENTION})

# The modules of a multimodal checkpoint that read pictures or sound. Tuning on text leaves them alone.
NOT_TEXT = r".*(vision|visual|audio|multi_modal).*"


@dataclass(frozen=True)
class SizeKeys:
    """The keys of config.json that can hold each size. The first that is present counts."""

    depth: tuple[str, ...] = ("num_hidden_layers", "n_layer", "num_layers")
    hidden: tuple[str, ...] = ("hidden_size", "n_embd", "d_model")
    heads: tuple[str, ...] = ("num_attention_heads", "n_head")
    key_heads: tuple[str, ...] = ("num_key_value_heads",)
    head_size: tuple[str, ...] = ("head_dim",)
    mlp: tuple[str, ...] = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    experts: tuple[str, ...] = ("num_local_experts", "num_experts", "n_routed_experts")
    active_experts: tuple[str, ...] = ("num_experts_per_tok",)
    vocabulary: tuple[str, ...] = ("vocab_size",)
    context: tuple[str, ...] = ("max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class Widths:
    hidden: int
    query: int  # of all query heads
    key: int  # of all key heads; the values have the same
    mlp: int  # of one expert, where there are experts


# (inputs, outputs) of linear layers, by their names in a block.
Linears = dict[str, tuple[int, int]]
LinearsOf = Callable[[Widths], Linears]


def _attention(widths: Widths) -> Linears:
    return {
        "self_attn.q_proj": (widths.hidden, widths.query),
        "self_attn.k_proj": (widths.hidden, widths.key),
        "self_attn.v_proj": (widths.hidden, widths.key),
        "self_attn.o_proj": (widths.query, widths.hidden),
    }


def _stacked_attention(qkv: str, out: str) -> LinearsOf:
    return lambda widths: {
        qkv: (widths.hidden, widths.query + 2 * widths.key),
        out: (widths.query, widths.hidden),
    }


def _mlp(*ups: str, down: str, stacked: int = 1) -> LinearsOf:
    """Each of `ups` holds `stacked` projections."""
    return lambda widths: {
        **dict.fromkeys(ups, (widths.hidden, stacked * widths.mlp)),
        down: (widths.mlp, widths.hidden),
    }


_gated_mlp = _mlp("mlp.gate_proj", "mlp.up_proj", down="mlp.down_proj")


@dataclass(frozen=True)
class GgufFamily:
    """`architecture` is llama.cpp's name for the family. The rest says how llama.cpp runs it."""

    architecture: str
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    # False: positions are learned, and the file has no keys for RoPE or the heads' size.
    rotary: bool = True
    # Rotary pairs are neighbouring rows of Q and K, not the two halves of a head.
    interleaved: bool = False
    # Sliding-window blocks have a RoPE base of their own.
    local_rope: bool = False
    # The config repeats RoPE's original context length at its top level.
    repeats_original_context: bool = False
    # Norm weights are stored with 1 added.
    norm_offset: bool = False
    # Every n-th block attends to everything, the others to a window. 0: llama.cpp applies no window.
    window_period: int = 0
    # llama.cpp wants the window's key in the file, though it applies no window.
    needs_window_key: bool = False
    # llama.cpp caps attention scores and logits, whether or not the model does.
    always_softcaps: bool = False
    # The config says whether the linear layers have biases. A file says it by having them.
    optional_biases: bool = False
    # The tensor that absorbs an attention scale other than llama.cpp's own.
    query_scale: str | None = None
    # With this many blocks, llama.cpp assumes the 27B model's attention scale.
    largest_depth: int = 0
    # Whether llama.cpp reads an output head apart from the embeddings.
    own_head: bool = True
    # The config's key for the width of the MLP.
    mlp_key: str = "intermediate_size"

    def period_of(self, layer_kinds: Sequence[str]) -> int | None:
        """The n for which every n-th block has full attention, if there is one."""
        full = [kind == FULL_ATTENTION for kind in layer_kinds]
        for period in (self.window_period, *range(1, len(full) + 2)):
            if full == [index % period == period - 1 for index in range(len(full))]:
                return period
        return None


@dataclass(frozen=True)
class Family:
    label: str
    # As config.json has them: the text model's first, then those of multimodal models that hold it.
    model_types: tuple[str, ...]
    keys: SizeKeys = SizeKeys()
    # Whether the head is the embeddings where config.json doesn't say. Most families tie them; Llama doesn't.
    tied: bool = True
    learned_positions: bool = False
    softcapped_logits: bool = False

    # The kind of every block. None: config.json lists them, or else they have full attention.
    layer_kind: str | None = None
    attention: LinearsOf = _attention
    # The token mixers of other layer kinds. A kind that is not here is sized as attention.
    mixers: Mapping[str, LinearsOf] = field(default_factory=dict)
    mlp: LinearsOf = _gated_mlp
    # The activation is a chain of tensor operations, each of which keeps its input for the backward pass.
    unfused_activation: bool = False

    norm: Literal["rms", "layer"] = "rms"
    block_norms: int = 2
    head_norms: bool = False  # on queries and keys

    # Whether the fused layers compute what the family's blocks do. A trial still checks each model.
    fusable: bool = False
    gguf: GgufFamily | None = None

    def layer_kinds(self, listed: Sequence[str] | None, depth: int) -> list[str]:
        """The kind of each block, given the config's `layer_types`."""
        if self.layer_kind or not listed:
            return [self.layer_kind or FULL_ATTENTION] * depth
        return list(listed)

    def mixer(self, layer_kind: str) -> LinearsOf:
        return self.mixers.get(layer_kind, self.attention)


_GELU = ("gelu_pytorch_tanh", "gelu_new")
_LLAMA = Family(
    "Llama",
    ("llama",),
    tied=False,
    layer_kind=FULL_ATTENTION,
    fusable=True,
    gguf=GgufFamily(
        "llama",
        rope_types=("default", "linear", "yarn", "llama3", "longrope"),
        interleaved=True,
        optional_biases=True,
    ),
)

FAMILIES = [
    _LLAMA,
    replace(_LLAMA, label="Mistral", model_types=("mistral",), layer_kind=SLIDING_ATTENTION),
    Family("Qwen2", ("qwen2",), tied=False, fusable=True, gguf=GgufFamily("qwen2")),
    Family("Qwen3", ("qwen3",), tied=False, head_norms=True, fusable=True, gguf=GgufFamily("qwen3")),
    Family(
        "Gemma 2",
        ("gemma2",),
        softcapped_logits=True,
        block_norms=4,
        gguf=GgufFamily(
            "gemma2",
            activations=_GELU,
            rope_types=("default",),
            norm_offset=True,
            window_period=2,
            always_softcaps=True,
            query_scale="attn_q",
            largest_depth=46,
            own_head=False,
        ),
    ),
    Family(
        "Gemma 3",
        ("gemma3_text", "gemma3"),
        block_norms=4,
        head_norms=True,
        gguf=GgufFamily(
            "gemma3",
            activations=_GELU,
            rope_types=("default", "linear"),
            local_rope=True,
            norm_offset=True,
            window_period=6,
            query_scale="attn_q_norm",
            largest_depth=62,
        ),
    ),
    Family(
        "Phi-3",
        ("phi3",),
        tied=False,
        layer_kind=SLIDING_ATTENTION,
        attention=_stacked_attention("self_attn.qkv_proj", "self_attn.o_proj"),
        mlp=_mlp("mlp.gate_up_proj", down="mlp.down_proj", stacked=2),
        gguf=GgufFamily(
            "phi3", rope_types=("default", "longrope"), repeats_original_context=True, needs_window_key=True
        ),
    ),
    Family(
        "GPT-2",
        ("gpt2",),
        learned_positions=True,
        layer_kind=FULL_ATTENTION,
        attention=_stacked_attention("attn.c_attn", "attn.c_proj"),
        mlp=_mlp("mlp.c_fc", down="mlp.c_proj"),
        unfused_activation=True,
        norm="layer",
        gguf=GgufFamily("gpt2", activations=_GELU, rotary=False, mlp_key="n_inner"),
    ),
    # Each record below serves several families, and gives only the trait that matters most to their memory.
    Family(
        "Qwen3's successors",
        ("qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
        head_norms=True,
    ),
    Family(
        "Gemma 3's successors",
        ("gemma3n_text", "gemma4_text", "gemma4_unified_text"),
        block_norms=4,
        head_norms=True,
    ),
    Family(
        "Models with no gate in the MLP",
        ("bloom", "falcon", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj", "opt", "phi", "starcoder2"),
        mlp=_mlp("mlp.up_proj", down="mlp.down_proj"),
    ),
]
UNKNOWN = Family("Unknown", ())


def family_of(model_type: str | None) -> Family:
    return next((family for family in FAMILIES if model_type in family.model_types), UNKNOWN)


def family_of_gguf(architecture: str) -> Family:
    """The first of the families that llama.cpp runs under this name."""
    written = (family for family in FAMILIES if family.gguf and family.gguf.architecture == architecture)
    return next(written, UNKNOWN)


def text_config(config: ConfigJson) -> ConfigJson:
    """The text model's settings. A multimodal model's config.json has them in a section of their own."""
    return {**config, **(config.get("text_config") or {})}


def common_name(tensor: str) -> str:
    """A tensor's name in any copy of a model. GPT-2's own files leave out the prefix that transformers writes,
    and a multimodal class holds under `language_model` what its text-only class holds directly."""
    return tensor.removeprefix("transformer.").replace("language_model.", "")


def gguf_obstacle(config: ConfigJson) -> str | None:
    """Why the model with this config.json cannot be written as GGUF, or None if it can."""
    gguf = family_of(config.get("model_type")).gguf
    if not gguf:
        *others, last = (family.label for family in FAMILIES if family.gguf)
        model_type = config.get("model_type", "such")
        return f"GGUF is unavailable for {model_type} models: Whetstone writes it for {', '.join(others)} and {last}."
    feature = _unsupported_feature(text_config(config), gguf)
    return feature and f"GGUF is unavailable for this model: llama.cpp would not follow its {feature}."


def _unsupported_feature(config: ConfigJson, gguf: GgufFamily) -> str | None:
    activation = (
        config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function")
    )
    if activation and activation not in gguf.activations:
        return f"{activation} activation"
    rope: ConfigJson = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope = rope.get(FULL_ATTENTION) or rope
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if {"su": "longrope"}.get(rope_type, rope_type) not in gguf.rope_types:
        return f"{rope_type} RoPE scaling"
    if gguf.window_period and gguf.period_of(config.get("layer_types") or ()) is None:
        return "uneven order of sliding-window blocks"
    if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
        return "attention scaling"
    return None

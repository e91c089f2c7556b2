"""One record for each model family: all that the planner, the fused layers and GGUF know of it by name.

The defaults describe transformers' Llama, unless a comment says otherwise, and stand for any family that has no
record. To add a family, add its record to `FAMILIES`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from studio.models.architectures import gemma, gpt_oss, hybrids, llama, qwen
from studio.models.architectures.record import FULL_ATTENTION, SLIDING_ATTENTION, Architecture, ConfigJson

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
    gguf: Architecture | None = None

    def layer_kinds(self, listed: Sequence[str] | None, depth: int) -> list[str]:
        """The kind of each block, given the config's `layer_types`."""
        if self.layer_kind or not listed:
            return [self.layer_kind or FULL_ATTENTION] * depth
        return list(listed)

    def mixer(self, layer_kind: str) -> LinearsOf:
        return self.mixers.get(layer_kind, self.attention)


_LLAMA = Family(
    "Llama",
    ("llama",),
    tied=False,
    layer_kind=FULL_ATTENTION,
    fusable=True,
    gguf=llama.LLAMA,
)

FAMILIES = [
    _LLAMA,
    replace(_LLAMA, label="Mistral", model_types=("mistral",), layer_kind=SLIDING_ATTENTION),
    Family("Qwen2", ("qwen2",), tied=False, fusable=True, gguf=qwen.QWEN2),
    Family("Qwen3", ("qwen3",), tied=False, head_norms=True, fusable=True, gguf=qwen.QWEN3),
    Family(
        "Gemma 2",
        ("gemma2",),
        softcapped_logits=True,
        block_norms=4,
        gguf=gemma.GEMMA2,
    ),
    Family(
        "Gemma 3",
        ("gemma3_text", "gemma3"),
        block_norms=4,
        head_norms=True,
        gguf=gemma.GEMMA3,
    ),
    Family(
        "Phi-3",
        ("phi3",),
        tied=False,
        layer_kind=SLIDING_ATTENTION,
        attention=_stacked_attention("self_attn.qkv_proj", "self_attn.o_proj"),
        mlp=_mlp("mlp.gate_up_proj", down="mlp.down_proj", stacked=2),
        gguf=llama.PHI3,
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
        gguf=llama.GPT2,
    ),
    Family("Qwen3-MoE", ("qwen3_moe",), tied=False, head_norms=True, gguf=qwen.QWEN3_MOE),
    Family("Qwen3.5", ("qwen3_5_text", "qwen3_5"), head_norms=True, gguf=qwen.QWEN3_5),
    Family("Qwen3.5-MoE", ("qwen3_5_moe_text", "qwen3_5_moe"), head_norms=True, gguf=qwen.QWEN3_5_MOE),
    Family(
        "Gemma 4",
        ("gemma4_text", "gemma4_unified_text", "gemma4", "gemma4_unified"),
        block_norms=4,
        head_norms=True,
        gguf=gemma.GEMMA4,
    ),
    Family("gpt-oss", ("gpt_oss",), tied=False, gguf=gpt_oss.GPT_OSS),
    Family("Ministral 3", ("ministral3", "mistral3"), gguf=llama.MINISTRAL3),
    Family("LFM2", ("lfm2",), gguf=hybrids.LFM2),
    Family("SmolLM3", ("smollm3",), gguf=llama.SMOLLM3),
    Family("Granite", ("granite",), tied=False, gguf=hybrids.GRANITE),
    Family("Granite 4", ("granitemoehybrid",), gguf=hybrids.GRANITE4),
    # Each record below serves several families, and gives only the trait that matters most to their memory.
    Family(
        "Qwen3's successors",
        ("qwen3_next", "qwen3_vl_text", "qwen3_vl_moe_text"),
        head_norms=True,
    ),
    Family(
        "Gemma 3n",
        ("gemma3n_text",),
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
    written = (family for family in FAMILIES if family.gguf and family.gguf.name == architecture)
    return next(written, UNKNOWN)


def text_config(config: ConfigJson) -> ConfigJson:
    """The text model's settings. A multimodal model's config.json has them in a section of their own."""
    return {**config, **(config.get("text_config") or {})}


def common_name(tensor: str) -> str:
    """A tensor's name in any copy of a model. GPT-2's own files leave out the prefix that transformers writes,
    and a multimodal class holds under `language_model` what its text-only class holds directly."""
    return tensor.removeprefix("transformer.").replace("language_model.", "")


def architecture_of(config: ConfigJson) -> Architecture | None:
    """The record for the text model, which must be alone or in a multimodal model that its family lists."""
    text = text_config(config)
    found = family_of(config.get("model_type")).gguf and family_of(text.get("model_type")).gguf
    return found and (found.variant(text) or found)


def gguf_obstacle(config: ConfigJson) -> str | None:
    """Why the model with this config.json cannot be written as GGUF, or None if it can."""
    architecture = architecture_of(config)
    if not architecture:
        *others, last = (family.label for family in FAMILIES if family.gguf)
        model_type = config.get("model_type", "such")
        if family_of(model_type).gguf:
            model_type = text_config(config)["model_type"]
        return f"GGUF is unavailable for {model_type} models: Whetstone writes it for {', '.join(others)} and {last}."
    feature = architecture.unsupported_feature(text_config(config))
    return feature and f"GGUF is unavailable for this model: llama.cpp would not follow its {feature}."

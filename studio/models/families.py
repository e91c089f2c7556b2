"""One record for each model family: all that the fused layers and GGUF know of it by name.

The defaults stand for any family that has no record. To add a family, add its record to `FAMILIES`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from studio.models.architectures import gemma, gpt_oss, hybrids, llama, qwen
from studio.models.architectures.record import FULL_ATTENTION, SLIDING_ATTENTION, Architecture, ConfigJson

ATTENTION_KINDS = frozenset({FULL_ATTENTION, SLIDING_ATTENTION})
# With the recurrent kinds that take a packed row, and the other names that those models give their blocks.
PACKABLE_KINDS = ATTENTION_KINDS | {"linear_attention", "mamba", "conv", "attention", "mlp", "moe"}

# The modules of a multimodal checkpoint that read pictures or sound. Tuning on text leaves them alone.
NOT_TEXT = r".*(vision|visual|audio|multi_modal).*"


@dataclass(frozen=True)
class Family:
    label: str
    # As config.json has them: the text model's first, then those of multimodal models that hold it.
    model_types: tuple[str, ...]
    # The kind of every block. None: config.json lists them, or else they have full attention.
    layer_kind: str | None = None
    # Whether the fused layers compute what the family's blocks do. A trial still checks each model.
    fusable: bool = False
    gguf: Architecture | None = None

    def layer_kinds(self, listed: Sequence[str] | None, depth: int) -> list[str]:
        """The kind of each block, given the config's `layer_types`."""
        if self.layer_kind or not listed:
            return [self.layer_kind or FULL_ATTENTION] * depth
        return list(listed)


_LLAMA = Family("Llama", ("llama",), layer_kind=FULL_ATTENTION, fusable=True, gguf=llama.LLAMA)

FAMILIES = [
    _LLAMA,
    replace(_LLAMA, label="Mistral", model_types=("mistral",), layer_kind=SLIDING_ATTENTION),
    Family("Qwen2", ("qwen2",), fusable=True, gguf=qwen.QWEN2),
    Family("Qwen3", ("qwen3",), fusable=True, gguf=qwen.QWEN3),
    Family("Gemma 2", ("gemma2",), fusable=True, gguf=gemma.GEMMA2),
    Family("Gemma 3", ("gemma3_text", "gemma3"), fusable=True, gguf=gemma.GEMMA3),
    Family("Phi-3", ("phi3",), layer_kind=SLIDING_ATTENTION, gguf=llama.PHI3),
    Family("GPT-2", ("gpt2",), layer_kind=FULL_ATTENTION, gguf=llama.GPT2),
    Family("Qwen3-MoE", ("qwen3_moe",), fusable=True, gguf=qwen.QWEN3_MOE),
    Family("Qwen3.5", ("qwen3_5_text", "qwen3_5"), fusable=True, gguf=qwen.QWEN3_5),
    Family("Qwen3.5-MoE", ("qwen3_5_moe_text", "qwen3_5_moe"), fusable=True, gguf=qwen.QWEN3_5_MOE),
    Family("Qwen3-Next", ("qwen3_next",), fusable=True),
    Family(
        "Gemma 4",
        ("gemma4_text", "gemma4_unified_text", "gemma4", "gemma4_unified"),
        fusable=True,
        gguf=gemma.GEMMA4,
    ),
    Family("gpt-oss", ("gpt_oss",), gguf=gpt_oss.GPT_OSS),
    Family("Ministral 3", ("ministral3", "mistral3"), gguf=llama.MINISTRAL3),
    Family("LFM2", ("lfm2",), fusable=True, gguf=hybrids.LFM2),
    Family("SmolLM3", ("smollm3",), fusable=True, gguf=llama.SMOLLM3),
    Family("Granite", ("granite",), gguf=hybrids.GRANITE),
    Family("Granite 4", ("granitemoehybrid",), gguf=hybrids.GRANITE4),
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
    text = text_config(config)
    architecture = architecture_of(config)
    if not architecture:
        holder = config.get("model_type", "such")
        model_type = text["model_type"] if family_of(holder).gguf else holder
        return f"GGUF is unavailable for {model_type} models."
    feature = architecture.unsupported_feature(text)
    label = family_of(text["model_type"]).label
    return (
        feature and f"GGUF is unavailable for this {label} model: llama.cpp would not follow its {feature}."
    )

"""The [quantization] and [pruning] sections, the pruning and merging jobs, and the size presets."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, field_validator, model_validator

from studio.config.base import Section, setting, trust_setting
from studio.config.data import DataConfig

MAX_PATTERN_GROUP = 64
HELD_OUT_SHARE = 0.1
_PATTERN_HELP = "N:M keeps N of every M neighbouring weights, as in 2:4, and so sets the sparsity."


def parse_pattern(pattern: str | None) -> tuple[int, int] | None:
    """(kept, group) of "2:4"; None for unstructured pruning."""
    if pattern is None or pattern.strip().lower() in ("", "unstructured"):
        return None
    match = re.fullmatch(r"\s*(\d{1,3})\s*:\s*(\d{1,3})\s*", pattern)
    if not match or not 0 < int(match[1]) < int(match[2]) <= MAX_PATTERN_GROUP:
        raise ValueError(f"Write it as N:M, such as 2:4, with 0 < N < M <= {MAX_PATTERN_GROUP}.")
    return int(match[1]), int(match[2])


def _tidy_pattern(pattern: str | None) -> str | None:
    parsed = parse_pattern(pattern)
    return f"{parsed[0]}:{parsed[1]}" if parsed else None


def _share(sparsity: float, pattern: str | None) -> float:
    parsed = parse_pattern(pattern)
    return 1 - parsed[0] / parsed[1] if parsed else sparsity


PatternText = Annotated[str | None, AfterValidator(_tidy_pattern)]


class QuantizationConfig(Section):
    kind: Literal["none", "Q4_0", "Q8_0", "custom"] = setting(
        "none",
        "Quantization-aware training",
        "Train with rounded weights. With Q4_0 or Q8_0, that GGUF export holds exactly the weights trained.",
        binds=True,
    )
    bits: int = setting(
        8, "Bits", "Fewer bits round more coarsely.", only=("custom",), ge=2, le=8, binds=True
    )
    symmetric: bool = setting(
        True,
        "Symmetric",
        "Levels are centred on zero, rather than fitted to the range.",
        only=("custom",),
        binds=True,
    )
    granularity: Literal["tensor", "channel", "group"] = setting(
        "channel",
        "Granularity",
        "One scale for each matrix, each row, or each group in a row.",
        only=("custom",),
        binds=True,
    )
    group_size: int = setting(
        32,
        "Group size",
        "Weights that share a scale, with group granularity.",
        only=("custom",),
        ge=2,
        le=4096,
        binds=True,
    )


class PruningConfig(Section):
    kind: Literal["none", "gradual"] = setting(
        "none", "Pruning while training", "Gradual removes the smallest weights a few at a time.", binds=True
    )
    sparsity: float = setting(
        0.5,
        "Final sparsity",
        "The share of each layer's weights to remove.",
        only=("gradual",),
        gt=0,
        lt=1,
        binds=True,
    )
    pattern: PatternText = setting(None, "Pattern", _PATTERN_HELP, only=("gradual",), binds=True)
    schedule: Literal["cubic", "linear"] = setting(
        "cubic", "Pruning schedule", "Cubic prunes fast at first, then gently.", only=("gradual",), binds=True
    )
    start: float = setting(
        0.1,
        "Start",
        "The share of the run after which pruning begins.",
        only=("gradual",),
        ge=0,
        lt=1,
        binds=True,
    )
    end: float = setting(
        0.7,
        "End",
        "The share of the run by which the final sparsity is reached.",
        only=("gradual",),
        gt=0,
        le=1,
        binds=True,
    )
    keep_zeros: bool = setting(
        True,
        "Keep zeros",
        "When the model is a pruned one, its removed weights stay removed.",
        advanced=True,
        binds=True,
    )

    @property
    def target(self) -> float:
        return _share(self.sparsity, self.pattern)

    @model_validator(mode="after")
    def _starts_first(self) -> Self:
        if self.start >= self.end:
            raise ValueError("Pruning must start before it ends. Make start smaller than end.")
        return self


class PruneConfig(Section):
    """Prunes a model in one pass, without training."""

    source: str = setting(..., "Model", "A Hub name, a folder, a file or a run.", min_length=1)
    out: str = setting(..., "Save to", "A new or empty folder for the pruned model.", min_length=1)
    method: Literal["wanda", "sparsegpt", "magnitude", "depth"] = setting(
        "wanda", "Method", "Only depth makes the file smaller and the model faster; the others write zeros."
    )
    sparsity: float = setting(
        0.5, "Share to remove", "Of each layer's weights; with depth, of the blocks.", gt=0, lt=1
    )
    pattern: PatternText = setting(None, "Pattern", _PATTERN_HELP, only=("wanda", "sparsegpt", "magnitude"))
    data: str | None = setting(
        None,
        "Text",
        "Text like that which the model will see, to calibrate and score on. Empty: a run's own.",
    )
    columns: dict[str, str] = setting(
        {}, "Columns", "The column for each part. Empty: detected.", advanced=True
    )
    calibration_tokens: int = setting(
        32_768,
        "Calibration tokens",
        "More choose better weights, and take longer.",
        advanced=True,
        ge=2,
        le=2**24,
    )
    evaluation_tokens: int = setting(
        8192,
        "Held-out tokens",
        "Kept apart to measure perplexity; 0 skips it.",
        advanced=True,
        ge=0,
        le=2**24,
    )
    max_length: int = setting(512, "Length limit", "Tokens in one piece of text.", advanced=True, ge=2)
    device: str = setting("auto", "Device", "auto, cpu, mps or cuda:0.", advanced=True)
    seed: int = setting(42, "Seed", "The same seed picks the same text.", advanced=True, ge=0, lt=2**31)
    trust_remote_code: bool = trust_setting(advanced=True)

    @property
    def target(self) -> float:
        return _share(self.sparsity, self.pattern)

    def data_config(self) -> DataConfig | None:
        if not self.data:
            return None
        values = {"path": self.data, "columns": self.columns, "validation_split": HELD_OUT_SHARE}
        return DataConfig.parse({**values, "max_length": self.max_length})

    @model_validator(mode="after")
    def _pattern_fits(self) -> Self:
        if self.pattern and self.method == "depth":
            raise ValueError(
                "Depth pruning drops whole blocks, so it takes no pattern. Leave the pattern out."
            )
        if "sparsity" in self.model_fields_set and abs(self.sparsity - self.target) > 0.005:
            raise ValueError(
                f"The pattern {self.pattern} removes {self.target:.0%} of the weights, and the sparsity says "
                f"{self.sparsity:.0%}. Give one of the two."
            )
        return self


class MergeConfig(Section):
    """Merges models or adapters that share a base into one model."""

    sources: list[str] = setting(..., "Models", "Two or more models, adapters or runs.")
    out: str = setting(..., "Save to", "A new or empty folder for the merged model.", min_length=1)
    method: Literal["ties", "linear", "slerp", "dare"] = setting(
        "ties", "Method", "How the models' changes are combined."
    )
    base: str | None = setting(
        None, "Base", "The model that all were tuned from. Empty: the one that the adapters or runs name."
    )
    weights: list[float] | None = setting(
        None, "Weights", "One for each model; only their ratios count.", only=("linear", "ties", "dare")
    )
    t: float = setting(
        0.5, "Position", "0 gives the first model and 1 the second.", only=("slerp",), ge=0, le=1
    )
    density: float = setting(
        0.2, "Density", "The share of each model's largest changes to keep.", only=("ties",), gt=0, le=1
    )
    drop: float = setting(
        0.5, "Drop", "The share of each model's changes to drop at random.", only=("dare",), ge=0, lt=1
    )
    scale: float = setting(
        1.0,
        "Strength",
        "Multiplies the merged change from the base. The number of models makes the average a sum.",
        only=("linear", "ties", "dare"),
        gt=0,
        le=100,
    )
    seed: int = setting(42, "Seed", "The same seed drops the same changes.", only=("dare",), ge=0, lt=2**31)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "Precision",
        "Auto rounds nothing away: fp32 with adapters, else as the models are.",
        advanced=True,
    )
    trust_remote_code: bool = trust_setting(advanced=True)

    @field_validator("sources")
    @classmethod
    def _several(cls, sources: list[str]) -> list[str]:
        if len(sources) < 2 or not all(source.strip() for source in sources):
            raise ValueError("Give at least two models to merge.")
        return sources

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        if self.method == "slerp" and len(self.sources) != 2:
            raise ValueError("SLERP merges exactly two models. Use linear, ties or dare for more.")
        for name, info in type(self).model_fields.items():
            hints: Any = info.json_schema_extra
            if hints["only"] and self.method not in hints["only"] and getattr(self, name) != info.default:
                raise ValueError(
                    f"{name} is for {', '.join(hints['only'])}, not {self.method}. Leave it out."
                )
        if self.weights is not None:
            if len(self.weights) != len(self.sources):
                raise ValueError(f"Give one weight for each of the {len(self.sources)} models.")
            if min(self.weights) < 0 or not any(self.weights):
                raise ValueError("Weights cannot be negative, or all zero.")
        return self


@dataclass(frozen=True)
class Preset:
    """A Llama shape. Widths are multiples of 256, so that every GGUF type fits."""

    width: int
    blocks: int
    heads: int
    key_heads: int
    mlp_width: int
    vocabulary: int  # the most tokens that a tokenizer trained for it has

    def parameters(self, vocabulary: int | None = None) -> int:
        """With the preset's own vocabulary, or with that of a teacher or a given tokenizer."""
        attention = 2 * self.width * (self.width + self.width // self.heads * self.key_heads)
        block = attention + 3 * self.width * self.mlp_width + 2 * self.width
        return self.blocks * block + self.width + (vocabulary or self.vocabulary) * self.width

    def model_config(self, vocabulary: int | None = None) -> dict[str, Any]:
        """The shape as config.json has it."""
        return {
            "model_type": "llama",
            "hidden_size": self.width,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.mlp_width,
            "vocab_size": vocabulary or self.vocabulary,
            "tie_word_embeddings": True,
        }


PRESETS = {  # model = "new:tiny"
    "tiny": Preset(256, 4, 4, 2, 768, 4096),
    "small": Preset(512, 8, 8, 4, 1536, 8192),
    "medium": Preset(768, 12, 12, 4, 2048, 16_384),
}

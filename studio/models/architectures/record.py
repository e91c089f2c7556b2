"""What a record can say of an architecture. The defaults describe Qwen2, the plainest that llama.cpp has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

ConfigJson = Mapping[str, Any]
# A GGUF file's keys, without the architecture's name in front.
Keys = Mapping[str, Any]
Shape = tuple[int, ...]
# Given the config and the size of a dimension, the model's index for each of the file's.
Order = Callable[[ConfigJson, int], Sequence[int]]

# Layer kinds: how a block mixes tokens, by the names in a config's `layer_types`.
FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"

KEY_HEADS = "attention.head_count_kv"
MLP_WIDTH = "feed_forward_length"
WINDOW = "attention.sliding_window"
WINDOW_PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Place:
    """A tensor of the file, and how it is made from one of the model's. Each step can be undone."""

    name: str
    # The model has the inputs before the outputs.
    transposed: bool = False
    outputs: Order | None = None
    inputs: Order | None = None
    # "plus_one": x + 1. "decay": -exp(x).
    values: Literal["plus_one", "decay"] | None = None
    shape: Callable[[Shape], Shape] | None = None


# By a tensor's name within its block. A tensor with several places is split among them.
Places = Mapping[str, Sequence[Place]]


def first_half(_: ConfigJson, size: int) -> range:
    return range(size // 2)


def second_half(_: ConfigJson, size: int) -> range:
    return range(size // 2, size)


def filters(shape: Shape) -> Shape:
    """A depthwise convolution's [channels, 1, width], without the 1."""
    return shape[0], shape[-1]


def gate_and_up(suffix: str) -> list[Place]:
    return [
        Place(f"ffn_gate{suffix}.weight", outputs=first_half),
        Place(f"ffn_up{suffix}.weight", outputs=second_half),
    ]


def experts(module: str) -> Places:
    """transformers stacks all experts' gate and up projections in one tensor."""
    return {
        f"{module}.gate_up_proj": gate_and_up("_exps"),
        f"{module}.down_proj": [Place("ffn_down_exps.weight")],
    }


def period_of(layer_kinds: Sequence[str], likeliest: int) -> int | None:
    """The n for which every n-th block has full attention, if there is one."""
    full = [kind == FULL_ATTENTION for kind in layer_kinds]
    for period in (likeliest, *range(1, len(full) + 2)):
        if full == [index % period == period - 1 for index in range(len(full))]:
            return period
    return None


def periodic(period: int, depth: int, other_kind: str) -> list[str]:
    return [other_kind if (index + 1) % period else FULL_ATTENTION for index in range(depth)]


@dataclass(frozen=True)
class Architecture:
    """`name` is llama.cpp's name for the family. The rest says how llama.cpp runs it."""

    name: str
    activations: tuple[str, ...] = ("silu",)
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    # Settings for which llama.cpp has one value. A model with another is refused.
    assumes: ConfigJson = field(default_factory=dict)
    # Names any other feature of a model that llama.cpp would not follow.
    unsupported: Callable[[ConfigJson], str | None] = lambda config: None
    # The record for those of the family's models that llama.cpp wants in another form.
    variant: "Callable[[ConfigJson], Architecture | None]" = lambda config: None

    # Settings, beyond those that every architecture has. The first three give the config's name for a key.
    counts: Mapping[str, str] = field(default_factory=dict)
    factors: Mapping[str, str] = field(default_factory=dict)
    rope_factors: Mapping[str, str] = field(default_factory=dict)  # within `rope_parameters`
    # The keys that are worked out from the config, and the way back, given the shapes of the file's tensors.
    derive: Callable[[ConfigJson], Keys] = lambda config: {}
    recover: Callable[[Keys, Mapping[str, Shape]], ConfigJson] = lambda keys, shapes: {}
    # False: positions are learned, and the file has no keys for RoPE or the heads' size.
    rotary: bool = True
    # Sliding-window blocks have a RoPE base of their own.
    local_rope: bool = False
    # The config repeats RoPE's original context length at its top level.
    repeats_original_context: bool = False
    # Every n-th block attends to everything, the others to a window.
    window_period: int = 0
    # The config says whether the linear layers have biases. A file says it by having them.
    optional_biases: bool = False

    # Tensors that the `gguf` package has no name for, or that change in a way of their own.
    places: Places = field(default_factory=dict)
    # Rotary pairs are neighbouring rows of Q and K, not the two halves of a head.
    interleaved: bool = False
    # Norm weights are stored with 1 added.
    norm_offset: bool = False
    # The tensor that absorbs an attention scale other than llama.cpp's own.
    query_scale: str | None = None
    # With this many blocks, llama.cpp assumes the 27B model's attention scale.
    largest_depth: int = 0
    # Whether llama.cpp reads an output head apart from the embeddings.
    own_head: bool = True

    # llama.cpp's name for the family's own tokenizer, where several names would split text alike.
    tokenizer: str | None = None
    # Where Ollama has an engine of its own, it knows only these tokenizers and `window_period`, whatever the file says.
    ollama_tokenizers: tuple[str, ...] = ()

    @property
    def applies_window(self) -> bool:
        return bool(self.window_period) or WINDOW in self.counts

    def unsupported_feature(self, config: ConfigJson) -> str | None:
        """`config` is the text model's. A setting that it leaves out is taken to be right."""
        activation = (
            config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function")
        )
        if activation and activation not in self.activations:
            return f"{activation} activation"
        rope: ConfigJson = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope = rope.get(FULL_ATTENTION) or rope
        rope_type = rope.get("rope_type", rope.get("type", self.rope_types[0]))
        if {"su": "longrope"}.get(rope_type, rope_type) not in self.rope_types:
            return f"{rope_type} RoPE scaling"
        if self.window_period and not period_of(config.get("layer_types") or (), self.window_period):
            return "uneven order of sliding-window blocks"
        if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
            return "attention scaling"
        for name, value in self.assumes.items():
            if config.get(name, value) != value:
                return f"{name} of {config[name]}"
        return self.unsupported(config)

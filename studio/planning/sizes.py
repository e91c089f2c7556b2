"""A model's sizes, from its config.json and its family's record."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from studio.models.families import ConfigJson, Family, Linears, Widths, family_of, text_config

_MATRICES_PER_EXPERT = 3  # gate, up and down
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class BlockSizes:
    """The blocks of one layer kind. Every size is of one block."""

    count: int
    linears: Linears
    expert_parameters: int  # They are neither adapted nor quantized.
    active_expert_parameters: int  # of the experts that one token uses

    @property
    def linear_parameters(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears.values())

    def adapted(self, targets: str | Sequence[str]) -> list[tuple[int, int]]:
        """(inputs, outputs) of the linear layers that get an adapter."""
        if targets == "all-linear":
            return list(self.linears.values())
        wanted = {target.rpartition(".")[2] for target in targets}
        return [size for name, size in self.linears.items() if name.rpartition(".")[2] in wanted]


@dataclass(frozen=True)
class ModelSizes:
    family: Family
    blocks: tuple[BlockSizes, ...]
    width: int
    query_width: int
    key_width: int
    mlp_width: int  # of all the experts that one token uses
    vocabulary: int
    tied: bool
    context: int

    @classmethod
    def of(cls, config: ConfigJson) -> "ModelSizes":
        """Exact for transformers of the usual kinds; any other is treated as one of the same width."""
        values = text_config(config)
        family = family_of(values.get("model_type"))
        keys = family.keys

        def size(names: Sequence[str], default: int) -> int:
            return next((values[name] for name in names if isinstance(values.get(name), int)), default)

        hidden = size(keys.hidden, 1024)
        heads = size(keys.heads, 1)
        head_size = size(keys.head_size, hidden // heads)
        widths = Widths(
            hidden=hidden,
            query=heads * head_size,
            key=size(keys.key_heads, heads) * head_size,
            mlp=size(keys.mlp, 4 * hidden),
        )
        experts = size(keys.experts, 0)
        active_experts = size(keys.active_experts, 1)
        depth = size(keys.depth, 1)
        # Some configs list one period of a repeating pattern.
        layer_kinds = Counter(islice(cycle(family.layer_kinds(values.get("layer_types"), depth)), depth))
        return cls(
            family=family,
            blocks=tuple(
                _block_sizes(family, kind, count, widths, experts, active_experts)
                for kind, count in layer_kinds.items()
            ),
            width=hidden,
            query_width=widths.query,
            key_width=widths.key,
            mlp_width=widths.mlp * active_experts,
            vocabulary=size(keys.vocabulary, 32_000),
            tied=bool(values.get("tie_word_embeddings", family.tied)),
            context=size(keys.context, _NO_LIMIT),
        )

    @property
    def depth(self) -> int:
        return sum(block.count for block in self.blocks)

    @property
    def linear_parameters(self) -> int:
        return sum(block.count * block.linear_parameters for block in self.blocks)

    @property
    def largest_linear(self) -> int:
        sizes = (size for block in self.blocks for size in block.linears.values())
        return max((inputs * outputs for inputs, outputs in sizes), default=0)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.width

    @property
    def embedding_parameters(self) -> int:
        """With the head, and any learned positions."""
        positions = self.context * self.width if self.family.learned_positions else 0
        return self.head_parameters * (1 if self.tied else 2) + positions

    @property
    def parameters(self) -> int:
        """Norms and biases are left out: they are under a thousandth of a real model."""
        experts = sum(block.count * block.expert_parameters for block in self.blocks)
        return self.linear_parameters + experts + self.embedding_parameters

    @property
    def active_parameters(self) -> int:
        """The weights that one token is multiplied by."""
        experts = sum(block.count * block.active_expert_parameters for block in self.blocks)
        return self.linear_parameters + experts + self.head_parameters


def _block_sizes(
    family: Family, layer_kind: str, count: int, widths: Widths, experts: int, active_experts: int
) -> BlockSizes:
    mixer = family.mixer(layer_kind)(widths)
    if not experts:
        return BlockSizes(count, mixer | family.mlp(widths), 0, 0)
    one_expert = _MATRICES_PER_EXPERT * widths.hidden * widths.mlp
    return BlockSizes(count, mixer, experts * one_expert, active_experts * one_expert)

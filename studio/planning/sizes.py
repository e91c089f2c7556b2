"""A model's sizes, as the planner needs them. `engine/model/measuring.py` reads them off the model's own layers."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from studio.config import TuningConfig
from studio.models import targets
from studio.models.families import PACKABLE_KINDS, ConfigJson, Family, family_of, text_config
from studio.models.targets import Shapes, Target

Kind = Literal["attention", "delta_net", "state_space", "convolution", "mlp", "experts"]


@dataclass(frozen=True)
class Sublayer:
    """A part of a block that projects its input, works on the result, and projects that back: a token mixer, an
    MLP or an expert. Each width is in numbers for one token."""

    kind: Kind
    width: int  # of its input, and of its output
    projected: int  # the outputs of all its projections but the last
    inner: int  # the input of the last
    readers: int  # how many projections read its input
    nested: bool = False  # It lies within another part, as a shared expert does.
    uses: float = 1  # the chance that a token meets it, where each expert is a module of its own
    experts: int = 1  # in a stack
    active: int = 1  # of those, the ones that a token meets
    normed: int = 0  # what its own norms read
    heads: int = 1
    key: int = 0  # of all key heads; for a recurrent mixer, what its convolution reads
    state: int = 0  # a recurrent head's state is [state, inner / heads]
    chunk: int = 0  # the tokens that a recurrent mixer takes at once
    window: int = 0  # of sliding attention
    softcapped: bool = False
    has_sinks: bool = False
    borrows_keys: bool = False  # It attends to the keys and values of an earlier block.
    unfused_activation: bool = False  # a chain of tensor operations, each of which keeps its input

    @property
    def head_size(self) -> int:
        return self.inner // self.heads

    @property
    def gated(self) -> bool:
        """Whether attention projects a gate for its output, besides q, k and v."""
        return self.projected >= 2 * self.inner + 2 * self.key


@dataclass(frozen=True)
class BlockSizes:
    prefix: str  # of its layers' names
    sublayers: tuple[Sublayer, ...]
    normed: int  # what the norms between its sublayers read, for one token
    layer_norms: bool  # rather than RMS norms
    matrix_parameters: int

    @property
    def width(self) -> int:
        """Of the residual stream. Hyper-connections make it several times the head's."""
        return max((part.width for part in self.sublayers), default=0)


@dataclass(frozen=True, eq=False)
class ModelSizes:
    """Weights go by their names in the loaded model. A tied weight has two, and counts under the first."""

    config: ConfigJson
    shapes: Shapes
    tied: frozenset[str]  # the second names
    linears: Mapping[str, tuple[int, int]]  # (inputs, outputs) of each linear layer
    quantizable: frozenset[str]  # the linear layers' weights that a 4- or 8-bit base holds in so many bits
    packable: frozenset[str]  # and the stacks of experts
    towers: frozenset[str]  # the weights that read pictures and sound
    host_tables: frozenset[str]  # the lookup tables that stay off a GPU while they are frozen
    spare_embeddings: frozenset[str]  # and the smaller one that does so too, when blocks stream
    tables: frozenset[str]  # every lookup table
    blocks: tuple[BlockSizes, ...]
    active_parameters: int  # the weights that one token is multiplied by
    width: int  # of the hidden states that the head reads
    side_width: int  # of the linear layers' outputs between the embeddings and the blocks
    vocabulary: int
    context: int
    _adapted: dict[tuple[str, int, str, str], list[Target]] = field(default_factory=dict, repr=False)

    @property
    def family(self) -> Family:
        return family_of(text_config(self.config).get("model_type"))

    @functools.cached_property
    def packs(self) -> bool:
        """Whether its recurrent layers take packed rows, and so run the engine's own steps."""
        return PACKABLE_KINDS.issuperset(text_config(self.config).get("layer_types") or ())

    @property
    def softcapped_logits(self) -> bool:
        return bool(text_config(self.config).get("final_logit_softcapping"))

    def count(self, weights: Iterable[str]) -> int:
        return sum(math.prod(self.shapes[name]) for name in weights)

    @functools.cached_property
    def parameters(self) -> int:
        """All that is loaded, with any towers for pictures and sound."""
        return self.count(self.shapes.keys() - self.tied)

    @functools.cached_property
    def quantizable_parameters(self) -> int:
        return self.count(self.quantizable)

    @functools.cached_property
    def packable_parameters(self) -> int:
        return self.count(self.packable)

    @functools.cached_property
    def block_parameters(self) -> int:
        return sum(block.matrix_parameters for block in self.blocks)

    @functools.cached_property
    def streamable(self) -> list[tuple[int, int]]:
        """For each block, the numbers in its linear layers and in its stacks of experts."""

        def within(block: BlockSizes, weights: frozenset[str]) -> int:
            return self.count(name for name in weights - self.tied if name.startswith(block.prefix))

        return [(within(block, self.quantizable), within(block, self.packable)) for block in self.blocks]

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.width

    @functools.cached_property
    def largest_linear(self) -> int:
        """In the blocks."""
        prefixes = tuple(block.prefix for block in self.blocks)
        sizes = (size for name, size in self.linears.items() if name.startswith(prefixes))
        return max(map(math.prod, sizes), default=0)

    @functools.cached_property
    def largest_stack(self) -> int:
        return max((self.count([name]) for name in self.packable), default=0)

    def adapted(self, tuning: TuningConfig, prefix: str = "") -> list[Target]:
        """Those whose names begin with `prefix`. Remembered: the search for settings that fit asks many times."""
        key = (tuning.kind, tuning.rank, str(tuning.targets), prefix)
        if tuning.kind == "full":
            return []
        if key not in self._adapted and prefix:
            self._adapted[key] = [one for one in self.adapted(tuning) if one.name.startswith(prefix)]
        elif key not in self._adapted:
            self._adapted[key] = targets.adapted(self.shapes, self.config, tuning)
        return self._adapted[key]

    def inputs_and_outputs(self, target: Target) -> tuple[int, int]:
        return self.linears.get(target.name) or (target.shape[-2], target.shape[-1])

    @functools.cached_property
    def matrix_parameters(self) -> int:
        """Those that are neither vectors, nor in a lookup table or a tower."""
        others = self.tied | self.tables | self.towers
        return self.count(
            name for name, shape in self.shapes.items() if len(shape) > 1 and name not in others
        )

    def trained_parameters(self, tuning: TuningConfig) -> int:
        """Without the embeddings of any tokens that are new to the model: only its weights can show those."""
        if tuning.kind == "full":
            return self.parameters - self.count(self.towers)
        adapted = self.adapted(tuning)
        total = sum(target.parameters for target in adapted)
        if tuning.kind == "dora":  # a magnitude for each output
            total += sum(self.inputs_and_outputs(target)[1] for target in adapted)
        return total

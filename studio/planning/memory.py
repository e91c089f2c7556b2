"""Peak memory of a training step, counted from the tensors that the engine keeps. Sizes are in bytes."""

from dataclasses import dataclass, field

from studio.config import RunConfig
from studio.models.support import default_bits
from studio.planning.activations import FP32, HALF, MASK, Activations, MicroBatch
from studio.planning.kernels import EXPERT_NUMBERS_AT_ONCE, Kernels
from studio.planning.offloading import BLOCKS_AT_ONCE, streamed_blocks, tile_tokens
from studio.planning.sizes import BlockSizes, ModelSizes

RUNTIME = "Runtime"  # the part that is not tensors

# Bytes an element
_QUANTIZED = {4: 0.516, 8: 1.001}  # by bits, with the scales
_PACKED = {4: 0.531, 8: 1.002}  # Experts' scales stay in 16 bits.
_MOMENTS = 2 * FP32  # AdamW has two.
_MOMENTS_IN_8_BITS = 2 * (1 + FP32 / 256)  # with their scales
_LOGIT_UNDER_AUTOGRAD = 3 * FP32  # the logit, its log-softmax and a gradient
_LOGIT_WITH_TEACHER = 7 * FP32  # also both models' softened ones, and the divergence's terms
_DORA_WEIGHT = 2 * FP32  # DoRA builds the update and the merged weight to take its norms.

_HEAD_INPUT_TENSORS = 3  # the final norm's output, its labelled rows and their gradient
_GATHERED_BLOCKS = 2  # FSDP holds the running block and the next one whole.

# What a model needs on the device to answer, besides its weights. Streaming makes answers slow, so it begins only when
# little is left. Then a few blocks more cost little, and leave room for large batches.
_LEAST_TO_ANSWER = 2**29
_ENOUGH_TO_ANSWER = 3 * 2**29

# Logits in a chunk: enough that the head's product runs at full speed.
_CHUNK_LOGITS = 2**24
_CUDA_CHUNK_LOGITS = 2**26
_CUDA_CHUNK_LOGITS_IN_PLACE = 2**27
_CHUNK_ALIGNMENT = 64  # rows

_CUBLAS_WORKSPACES = 64 * 2**20
_PROCESS = 600 * 2**20  # the GPU's context, or Python itself
_BYTES_PER_WASTED_BYTE = 10  # An allocator leaves gaps between activations.


def chunk_rows(vocabulary: int, device_kind: str, *, in_place: bool) -> int:
    """How many tokens' logits are held at once."""
    logits = _CHUNK_LOGITS
    if device_kind == "cuda":
        logits = _CUDA_CHUNK_LOGITS_IN_PLACE if in_place else _CUDA_CHUNK_LOGITS
    return max(1, logits // vocabulary // _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT


@dataclass(frozen=True)
class MemorySettings:
    """The choices that decide memory, with every "auto" resolved."""

    device_kind: str
    precision: str
    micro_batch_tokens: int
    gradient_checkpointing: bool
    shards: int = 1
    kernels: Kernels = field(default_factory=Kernels)
    offload_activations: bool = False
    streamed_blocks: int = 0


def is_constrained(config: RunConfig) -> bool:
    """Whether the layers compute with rounded or pruned copies of their weights."""
    return config.quantization.kind != "none" or config.pruning.kind != "none"


def needs_floats(config: RunConfig, *, sharded: bool) -> bool:
    """Whether the run changes or divides the base's weights, which cannot be done in 4 or 8 bits."""
    return config.tuning.kind == "full" or is_constrained(config) or sharded


def can_stream(config: RunConfig, *, sharded: bool) -> bool:
    """Only weights that never change can stream."""
    return not needs_floats(config, sharded=sharded)


def moment_bytes(sizes: ModelSizes, config: RunConfig) -> int:
    """Of the optimizer's state. Vectors and lookup tables keep theirs in fp32."""
    trained = sizes.trained_parameters(config.tuning)
    if config.training.optimizer == "adamw":
        return _MOMENTS * trained
    narrow = sizes.matrix_parameters if config.tuning.kind == "full" else trained
    return int(_MOMENTS_IN_8_BITS * narrow + _MOMENTS * (trained - narrow))


def is_fused(sizes: ModelSizes, config: RunConfig) -> bool:
    plain_lora = config.tuning.kind == "lora" and not config.tuning.dropout
    return config.training.fused and plain_lora and not is_constrained(config) and sizes.family.fusable


@dataclass(frozen=True)
class FrozenBase:
    """The weights under an adapter. See `TrainedModel` for `expanded` and `whole_experts`."""

    sizes: ModelSizes
    bits: int
    itemsize: int  # of the weights that are not quantized
    expanded: bool = False
    whole_experts: bool = False

    @property
    def linear_bits(self) -> int:
        return self.bits if self.expanded or self.bits < 16 else default_bits(self.sizes.config)

    def on_device(self, device_kind: str, streamed: int = 0) -> int:
        sizes = self.sizes
        linear = sizes.quantizable_parameters
        stacked = sizes.packable_parameters
        total = (sizes.parameters - linear - stacked) * self.itemsize + self._bytes(linear, stacked)
        if device_kind != "cuda":
            return total
        tables = sizes.host_tables | sizes.spare_embeddings if streamed else sizes.host_tables
        away = sorted(self._streamed_bytes(streamed))[:-BLOCKS_AT_ONCE]
        return total - sizes.count(tables | sizes.towers) * self.itemsize - sum(away)

    def in_ram(self, streamed: int) -> int:
        """What stays on the host anyway is mapped from its file, and is not counted."""
        return sum(self._streamed_bytes(streamed))

    def blocks_to_stream(self, room: int, ram: int) -> int | None:
        """How many must, for the model to answer with `room` on a GPU. None if it doesn't fit even so."""
        expanded = 2 * self.itemsize * self.sizes.largest_linear if self.linear_bits < 16 else 0
        room -= max(expanded, self.itemsize * self.sizes.largest_stack if self.bits < 16 else 0)
        if self.on_device("cuda") + _LEAST_TO_ANSWER <= room:
            return 0
        counts = [count for count in range(len(self.sizes.blocks) + 1) if self.in_ram(count) <= ram]
        enough = (count for count in counts if self.on_device("cuda", count) + _ENOUGH_TO_ANSWER <= room)
        count = next(enough, counts[-1])
        return count if self.on_device("cuda", count) < room else None

    def _streamed_bytes(self, count: int) -> list[int]:
        streamable = self.sizes.streamable if count else []
        return [self._bytes(*streamable[block]) for block in streamed_blocks(count, len(streamable))]

    def _bytes(self, linear: int, stacked: int) -> int:
        stacked_itemsize = self.itemsize if self.whole_experts else _PACKED.get(self.bits, self.itemsize)
        return int(linear * _QUANTIZED.get(self.linear_bits, self.itemsize) + stacked * stacked_itemsize)


def frozen_bytes(sizes: ModelSizes, bits: int, itemsize: int, device_kind: str) -> int:
    """On the device, with no block streamed."""
    return FrozenBase(sizes, bits, itemsize).on_device(device_kind)


def in_ram(
    sizes: ModelSizes, config: RunConfig, settings: MemorySettings, micro_batch: MicroBatch
) -> dict[str, int]:
    """Bytes that one device keeps in RAM, by part."""
    step = _Step(sizes, config, settings, micro_batch, None)
    parts = {
        "Streamed blocks": step.base.in_ram(settings.streamed_blocks),
        "Activations": sum(map(step.block_input, sizes.blocks)) if settings.offload_activations else 0,
    }
    return {name: size for name, size in parts.items() if size}


def estimate(
    sizes: ModelSizes,
    config: RunConfig,
    settings: MemorySettings,
    micro_batch: MicroBatch,
    teacher: ModelSizes | None = None,
) -> dict[str, int]:
    """Bytes on one device by part."""
    step = _Step(sizes, config, settings, micro_batch, teacher)
    activations = step.activations()
    parts = {
        "Weights": step.weights(),
        "Gradients and optimizer": step.gradients_and_moments(),
        "Activations": activations,
    }
    if teacher:
        weights = frozen_bytes(teacher, config.objective.teacher_bits, step.itemsize, settings.device_kind)
        hidden_states = micro_batch.tokens * teacher.width * step.itemsize
        parts["Teacher"] = weights + hidden_states
    parts[RUNTIME] = _PROCESS + activations // _BYTES_PER_WASTED_BYTE
    return parts


class _Step:
    def __init__(
        self,
        sizes: ModelSizes,
        config: RunConfig,
        settings: MemorySettings,
        micro_batch: MicroBatch,
        teacher: ModelSizes | None,
    ) -> None:
        self.sizes = sizes
        self.config = config
        self.tuning = config.tuning
        self.settings = settings
        self.micro_batch = micro_batch
        self.teacher = teacher
        self.tokens = micro_batch.tokens
        self.autocast = settings.precision != "fp32"
        self.itemsize = HALF if self.autocast else FP32  # of an activation or a frozen weight
        self.full = config.tuning.kind == "full"
        expanded = needs_floats(config, sharded=settings.shards > 1)
        self.base = FrozenBase(sizes, config.tuning.base_bits, self.itemsize, expanded)
        self.fused = is_fused(sizes, config) and settings.shards == 1
        self.trained = sizes.trained_parameters(config.tuning)
        has_tiles = settings.gradient_checkpointing and settings.shards == 1 and self.tokens > 0
        self.kept = Activations(
            sizes,
            config.tuning,
            micro_batch,
            self.itemsize,
            self.fused,
            settings.kernels,
            settings.device_kind,
            tile_share=tile_tokens(self.tokens) / self.tokens if has_tiles else 1,
        )

    def weights(self) -> int:
        total = FP32 * self.trained
        if not self.full:
            total += self.base.on_device(self.settings.device_kind, self.settings.streamed_blocks)
        elif self.settings.device_kind != "cuda":
            total += FP32 * self.sizes.count(self.sizes.towers)
        if self.fused:
            total += self.itemsize * self._working_copies()
        if self.settings.shards == 1:
            return total
        gathered = _GATHERED_BLOCKS * self._share_in_blocks() / len(self.sizes.blocks)
        return int(total * (self._share_on_device() + gathered))

    def _working_copies(self) -> int:
        """Of the adapters in fused layers. Those that read one input have their B matrices along one diagonal."""
        adapters = sum(target.parameters for target in self.sizes.adapted(self.tuning) if not target.routed)
        parts = (part for block in self.sizes.blocks for part in block.sublayers if not part.nested)
        return adapters + self.tuning.rank * sum((part.readers - 1) * part.projected for part in parts)

    def gradients_and_moments(self) -> int:
        total = FP32 * self.trained + moment_bytes(self.sizes, self.config)
        return self._sharded(total)

    def _sharded(self, total: int) -> int:
        """One device's part of something that each trained number has."""
        if self.settings.shards == 1:
            return total
        return int(total * (self._share_on_device() if self.full else 1 / self.settings.shards))

    def _share_in_blocks(self) -> float:
        return self.sizes.block_parameters / self.sizes.parameters

    def _share_on_device(self) -> float:
        """Only the blocks are sharded."""
        in_blocks = self._share_in_blocks()
        return 1 - in_blocks + in_blocks / self.settings.shards

    def block_input(self, block: BlockSizes) -> int:
        return self.tokens * max(self.sizes.width, block.width) * (FP32 if self.full else self.itemsize)

    def activations(self) -> int:
        sizes = self.sizes
        offloads = self.settings.offload_activations and self.settings.device_kind == "cuda"
        kept = self.tokens * self.kept.outside_blocks()
        if offloads:  # the input that is on its way
            kept += max(map(self.block_input, sizes.blocks))
        backward = 0
        for block in sizes.blocks:  # While one goes backward, those before it still keep theirs.
            saved = self.tokens * self.kept.saved(block) + self._weight_copies(block)
            backward = max(backward, kept + saved + self.tokens * self.kept.passing(block))
            checkpointed = (0 if offloads else self.block_input(block)) + self.tokens * self.kept.held(block)
            kept += checkpointed if self.settings.gradient_checkpointing else saved
        peak = max(kept + self._head(), backward + self._expanded_weights() + self._fp8_copies())
        if self.full and not self.micro_batch.accumulates:  # Gradients appear only as the activations go.
            gradients = self._sharded(FP32 * self.trained)
            peak = max(peak - gradients, FP32 * sizes.head_parameters)
        return peak + (_CUBLAS_WORKSPACES if self.settings.device_kind == "cuda" else 0)

    def _head(self) -> int:
        sizes = self.sizes
        distills = self.config.objective.kind == "distill"
        by_hand = not (self.full or distills)  # rather than by autograd
        in_place = by_hand and self.settings.kernels.triton
        if in_place:
            per_logit = self.itemsize
        elif by_hand:  # with a copy in fp32, and a cap's slope
            per_logit = self.itemsize + FP32 * (self.autocast + sizes.softcapped_logits)
        elif self.teacher:
            per_logit = _LOGIT_WITH_TEACHER
        else:
            per_logit = _LOGIT_UNDER_AUTOGRAD
        rows = min(self.tokens, chunk_rows(sizes.vocabulary, self.settings.device_kind, in_place=in_place))
        total = rows * sizes.vocabulary * per_logit
        total += self.tokens * sizes.width * (FP32 + _HEAD_INPUT_TENSORS * self.itemsize)
        if self.full:  # the head's own gradient, before it is added to the rest
            total += sizes.head_parameters * (FP32 + HALF if self.autocast else FP32)
        return total

    def _expanded_weights(self) -> int:
        """The most that are held in floating point at once, for one product."""
        sizes = self.sizes
        if self.tuning.kind == "dora":
            return _DORA_WEIGHT * sizes.largest_linear
        if self.base.linear_bits == 16:
            return 0
        linear = sizes.largest_linear * (2 if self.fused else 1)  # Fused, gate and up are one matrix.
        stack = sizes.largest_stack if self.tuning.base_bits in _PACKED else 0
        experts = stack if self.settings.kernels.grouped else min(stack, EXPERT_NUMBERS_AT_ONCE)
        return self.itemsize * max(linear, experts)

    def _fp8_copies(self) -> int:
        """Of both factors of the largest product, in a byte each."""
        if self.settings.precision != "fp8":
            return 0
        parts = (part for block in self.sizes.blocks for part in block.sublayers if not part.nested)
        rows = int(self.tokens * self.kept.tile_share) + self.sizes.width
        return rows * max(part.projected for part in parts)

    def _weight_copies(self, block: BlockSizes) -> int:
        """Autocast's 16-bit copies of trained weights, and a constraint's altered weights with their masks."""
        if self.full:
            return HALF * block.matrix_parameters if self.autocast else 0
        total = 0
        if self.autocast:
            cast = (target for target in self.kept.adapted(block) if target.routed or not self.fused)
            total += HALF * sum(target.parameters for target in cast)
        if is_constrained(self.config):
            total += (self.itemsize + MASK) * block.matrix_parameters
        return total

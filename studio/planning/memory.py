"""Peak memory of a training step, counted from the tensors that the engine keeps. Sizes are in bytes."""

from dataclasses import dataclass, field

from studio.config import RunConfig
from studio.models.support import default_bits
from studio.planning.activations import FP32, HALF, MASK, Activations, MicroBatch
from studio.planning.kernels import EXPERT_NUMBERS_AT_ONCE, Kernels
from studio.planning.sizes import BlockSizes, ModelSizes

RUNTIME = "Runtime"  # the part that is not tensors

# Bytes an element
_QUANTIZED = {4: 0.516, 8: 1.001}  # by bits, with the scales
_PACKED = {4: 0.531, 8: 1.002}  # Experts' scales stay in 16 bits.
_GRADIENT_AND_MOMENTS = 3 * FP32  # AdamW has two moments.
_LOGIT_UNDER_AUTOGRAD = 3 * FP32  # the logit, its log-softmax and a gradient
_LOGIT_WITH_TEACHER = 7 * FP32  # also both models' softened ones, and the divergence's terms
_DORA_WEIGHT = 2 * FP32  # DoRA builds the update and the merged weight to take its norms.

_HEAD_INPUT_TENSORS = 3  # the final norm's output, its labelled rows and their gradient
_GATHERED_BLOCKS = 2  # FSDP holds the running block and the next one whole.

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


def is_constrained(config: RunConfig) -> bool:
    """Whether the layers compute with rounded or pruned copies of their weights."""
    return config.quantization.kind != "none" or config.pruning.kind != "none"


def needs_floats(config: RunConfig, *, sharded: bool) -> bool:
    """Whether the run changes or divides the base's weights, which cannot be done in 4 or 8 bits."""
    return config.tuning.kind == "full" or is_constrained(config) or sharded


def is_fused(sizes: ModelSizes, config: RunConfig) -> bool:
    plain_lora = config.tuning.kind == "lora" and not config.tuning.dropout
    return config.training.fused and plain_lora and not is_constrained(config) and sizes.family.fusable


def _linear_bits(sizes: ModelSizes, bits: int, *, expanded: bool) -> int:
    return bits if expanded or bits < 16 else default_bits(sizes.config)


def frozen_bytes(
    sizes: ModelSizes, bits: int, itemsize: int, device_kind: str, *, expanded: bool = False
) -> int:
    """On the device. `itemsize` is of the weights that are not quantized. See `TrainedModel.expanded`."""
    on_host = sizes.count(sizes.host_tables | sizes.towers) if device_kind == "cuda" else 0
    linear = sizes.quantizable_parameters
    stacked = sizes.packable_parameters
    whole = sizes.parameters - on_host - linear - stacked
    linear_itemsize = _QUANTIZED.get(_linear_bits(sizes, bits, expanded=expanded), itemsize)
    return int(whole * itemsize + linear * linear_itemsize + stacked * _PACKED.get(bits, itemsize))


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
        self.expanded = needs_floats(config, sharded=settings.shards > 1)
        self.fused = is_fused(sizes, config) and settings.shards == 1
        self.trained = sizes.trained_parameters(config.tuning)
        self.kept = Activations(
            sizes,
            config.tuning,
            micro_batch,
            self.itemsize,
            self.fused,
            settings.kernels,
            settings.device_kind,
        )

    def weights(self) -> int:
        total = FP32 * self.trained
        if not self.full:
            total += frozen_bytes(
                self.sizes,
                self.tuning.base_bits,
                self.itemsize,
                self.settings.device_kind,
                expanded=self.expanded,
            )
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
        total = _GRADIENT_AND_MOMENTS * self.trained
        if self.settings.shards == 1:
            return total
        return int(total * (self._share_on_device() if self.full else 1 / self.settings.shards))

    def _share_in_blocks(self) -> float:
        return self.sizes.block_parameters / self.sizes.parameters

    def _share_on_device(self) -> float:
        """Only the blocks are sharded."""
        in_blocks = self._share_in_blocks()
        return 1 - in_blocks + in_blocks / self.settings.shards

    def activations(self) -> int:
        sizes = self.sizes
        kept = self.tokens * self.kept.outside_blocks()
        backward = 0
        for block in sizes.blocks:  # While one goes backward, those before it still keep theirs.
            saved = self.tokens * self.kept.saved(block) + self._weight_copies(block)
            backward = max(backward, kept + saved + self.tokens * self.kept.passing(block))
            block_input = self.tokens * max(sizes.width, block.width) * (FP32 if self.full else self.itemsize)
            checkpointed = block_input + self.tokens * self.kept.held(block)
            kept += checkpointed if self.settings.gradient_checkpointing else saved
        peak = max(kept + self._head(), backward + self._expanded_weights())
        if self.full and not self.micro_batch.accumulates:  # Gradients appear only as the activations go.
            gradients = self.gradients_and_moments() * FP32 // _GRADIENT_AND_MOMENTS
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
        if _linear_bits(sizes, self.tuning.base_bits, expanded=self.expanded) == 16:
            return 0
        linear = sizes.largest_linear * (2 if self.fused else 1)  # Fused, gate and up are one matrix.
        stack = sizes.largest_stack if self.tuning.base_bits in _PACKED else 0
        experts = stack if self.settings.kernels.grouped else min(stack, EXPERT_NUMBERS_AT_ONCE)
        return self.itemsize * max(linear, experts)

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

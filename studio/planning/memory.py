"""Peak memory of a training step, counted from the tensors that the engine keeps. Sizes are in bytes."""

from dataclasses import dataclass

from studio.config import RunConfig
from studio.planning.sizes import BlockSizes, ModelSizes

RUNTIME = "Runtime"  # the part that is not tensors

# Bytes an element
_FP32 = 4
_HALF = 2
_MASK = 1
_QUANTIZED = {4: 0.516, 8: 1.001}  # by bits, with the scales
_GRADIENT_AND_MOMENTS = 3 * _FP32  # AdamW has two moments.
_LOGIT_UNDER_AUTOGRAD = 3 * _FP32  # the logit, its log-softmax and a gradient
_LOGIT_WITH_TEACHER = 7 * _FP32  # also both models' softened ones, and the divergence's terms
_DORA_WEIGHT = 2 * _FP32  # DoRA builds the update and the merged weight to take its norms.

# Tensors that autograd keeps in a block of the model's own
_MLP_TENSORS = 4  # gate, activation, up and their product
_UNFUSED_ACTIVATION_FP32_TENSORS = 3
_UNFUSED_ACTIVATION_TENSORS = 2
_TRAINED_NORM_FP32_TENSORS = {"rms": 2, "layer": 1}  # An RMS norm keeps its input and the normalized one.
_SUBLAYERS = 2  # attention and the MLP, each with an input of the model's width

# Gradients that exist together during one block's backward pass
_MLP_GRADIENTS = 3
_FUSED_MLP_GRADIENTS = 1  # The others overwrite their activations.
_RESIDUAL_GRADIENTS = 3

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
    flash: bool = False


@dataclass(frozen=True)
class MicroBatch:
    """The largest micro-batch."""

    tokens: int  # in the packed row
    shared: float  # the share of its examples' tokens that shared starts have kept out of the row
    accumulates: bool  # Gradients of an earlier one are held meanwhile.


def is_constrained(config: RunConfig) -> bool:
    """Whether the layers compute with rounded or pruned copies of their weights."""
    return config.quantization.kind != "none" or config.pruning.kind != "none"


def is_fused(sizes: ModelSizes, config: RunConfig) -> bool:
    plain_lora = config.tuning.kind == "lora" and not config.tuning.dropout
    return config.training.fused and plain_lora and not is_constrained(config) and sizes.family.fusable


def trained_parameters(sizes: ModelSizes, config: RunConfig) -> int:
    tuning = config.tuning
    if tuning.kind == "full":
        return sizes.parameters
    total = 0
    for block in sizes.blocks:
        for inputs, outputs in block.adapted(tuning.targets):
            magnitudes = outputs if tuning.kind == "dora" else 0
            total += block.count * (tuning.rank * (inputs + outputs) + magnitudes)
    return total


def frozen_bytes(sizes: ModelSizes, bits: int, itemsize: int) -> int:
    """`itemsize` is of the weights that are not quantized."""
    linear = sizes.linear_parameters
    return int(linear * _QUANTIZED.get(bits, itemsize) + (sizes.parameters - linear) * itemsize)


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
        hidden_states = micro_batch.tokens * teacher.width * step.itemsize
        parts["Teacher"] = frozen_bytes(teacher, config.objective.teacher_bits, step.itemsize) + hidden_states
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
        self.itemsize = _HALF if self.autocast else _FP32  # of an activation or a frozen weight
        self.full = config.tuning.kind == "full"
        self.fused = is_fused(sizes, config) and settings.shards == 1
        self.trained = trained_parameters(sizes, config)

    def weights(self) -> int:
        total = _FP32 * self.trained
        if not self.full:
            total += frozen_bytes(self.sizes, self.tuning.base_bits, self.itemsize)
        if self.fused:  # the adapter's working copies
            total += self.itemsize * self.trained
        if self.settings.shards == 1:
            return total
        gathered = _GATHERED_BLOCKS * self._share_in_blocks() / self.sizes.depth
        return int(total * (self._share_on_device() + gathered))

    def gradients_and_moments(self) -> int:
        total = _GRADIENT_AND_MOMENTS * self.trained
        if self.settings.shards == 1:
            return total
        return int(total * (self._share_on_device() if self.full else 1 / self.settings.shards))

    def _share_in_blocks(self) -> float:
        return 1 - self.sizes.embedding_parameters / self.sizes.parameters

    def _share_on_device(self) -> float:
        """Only the blocks are sharded."""
        in_blocks = self._share_in_blocks()
        return 1 - in_blocks + in_blocks / self.settings.shards

    def activations(self) -> int:
        sizes = self.sizes
        saved = [(block.count, self._saved(block)) for block in sizes.blocks]
        backward = self._block_backward()
        if self.settings.gradient_checkpointing:
            block_input = self.tokens * sizes.width * (_FP32 if self.full else self.itemsize)
            kept = sizes.depth * block_input
            backward += max((size for _, size in saved), default=0)
        else:
            kept = sum(count * size for count, size in saved)
        peak = kept + max(self._head(), backward)
        if self.full and not self.micro_batch.accumulates:  # Gradients appear only as the activations go.
            gradients = self.gradients_and_moments() * _FP32 // _GRADIENT_AND_MOMENTS
            peak = max(peak - gradients, _FP32 * sizes.head_parameters)
        return peak + (_CUBLAS_WORKSPACES if self.settings.device_kind == "cuda" else 0)

    def _head(self) -> int:
        sizes = self.sizes
        distills = self.config.objective.kind == "distill"
        in_place = not (self.full or distills or sizes.family.softcapped_logits)
        if in_place:
            per_logit = self.itemsize
        elif self.teacher:
            per_logit = _LOGIT_WITH_TEACHER
        else:
            per_logit = _LOGIT_UNDER_AUTOGRAD
        rows = min(self.tokens, chunk_rows(sizes.vocabulary, self.settings.device_kind, in_place=in_place))
        total = rows * sizes.vocabulary * per_logit
        total += self.tokens * sizes.width * (_FP32 + _HEAD_INPUT_TENSORS * self.itemsize)
        if self.full:  # the head's own gradient, before it is added to the rest
            total += sizes.head_parameters * (_FP32 + _HALF if self.autocast else _FP32)
        return total

    def _block_backward(self) -> int:
        """What one block's backward pass needs besides its saved tensors."""
        sizes = self.sizes
        mlp_gradients = _FUSED_MLP_GRADIENTS if self.fused else _MLP_GRADIENTS
        per_token = mlp_gradients * sizes.mlp_width + _RESIDUAL_GRADIENTS * sizes.width
        total = self.tokens * per_token * self.itemsize
        if self.tuning.kind == "dora":
            total += _DORA_WEIGHT * sizes.largest_linear
        elif self.tuning.base_bits in _QUANTIZED:
            dequantized = 2 if self.fused else 1  # Fused, gate and up are one matrix.
            total += dequantized * sizes.largest_linear * self.itemsize
        return total

    def _saved(self, block: BlockSizes) -> int:
        """What one block keeps for its backward pass."""
        if self.fused:
            per_token = self._saved_by_fused_layers(block)
        elif self.full:
            per_token = self._saved_by_mlp() + self._saved_for_full_tuning(block)
        else:
            per_token = self._saved_by_mlp() + self._saved_for_adapters(block)
        return self.tokens * (self._saved_by_attention() + per_token) + self._weight_copies(block)

    # These five are for one token.

    def _saved_by_attention(self) -> int:
        sizes = self.sizes
        flash = self.settings.flash
        shared = self.micro_batch.shared
        # Without flash attention the output is kept twice, and on a GPU each query head gets a copy of its keys.
        queries_and_outputs = (2 if flash else 3) * sizes.query_width
        key_width = sizes.key_width if flash or self.settings.device_kind == "cpu" else sizes.query_width
        keys_and_values = 2 * key_width / (1 - shared)
        # Fused, the keys and values lie in one tensor with the queries, and stay after they are copied.
        copied = self.fused and (shared or key_width != sizes.key_width)
        originals = 2 * sizes.key_width if copied else 0
        return int(self.itemsize * (queries_and_outputs + keys_and_values + originals))

    def _saved_by_fused_layers(self, block: BlockSizes) -> int:
        gate_and_up = 2 * self.sizes.mlp_width
        inputs = _SUBLAYERS * self.sizes.width
        return self.itemsize * (inputs + gate_and_up + self._head_norm_width() + self._low_rank_width(block))

    def _saved_by_mlp(self) -> int:
        per_unit = _MLP_TENSORS * self.itemsize
        if self.sizes.family.unfused_activation:
            per_unit = _UNFUSED_ACTIVATION_FP32_TENSORS * _FP32 + _UNFUSED_ACTIVATION_TENSORS * self.itemsize
        return self.sizes.mlp_width * per_unit

    def _saved_for_full_tuning(self, block: BlockSizes) -> int:
        norms = _TRAINED_NORM_FP32_TENSORS[self.sizes.family.norm] * _FP32 * self._norm_width()
        # Under autocast, each layer that reads a sublayer's input keeps its own 16-bit copy of it.
        inputs = len(block.linears) - _SUBLAYERS if self.autocast else _SUBLAYERS
        return norms + inputs * self.sizes.width * self.itemsize

    def _saved_for_adapters(self, block: BlockSizes) -> int:
        adapted = block.adapted(self.tuning.targets)
        inputs = _SUBLAYERS * self.sizes.width
        total = _FP32 * self._norm_width() + self.itemsize * (inputs + self._low_rank_width(block))
        if (
            self.tuning.dropout
        ):  # Each adapter keeps its dropped input and the mask, in place of the shared input.
            total += (self.itemsize + _MASK) * sum(width for width, _ in adapted)
            total -= self.itemsize * (inputs + self.sizes.mlp_width)
        if self.tuning.kind == "dora":  # the base's output and the adapter's
            total += 2 * self.itemsize * sum(width for _, width in adapted)
        return total

    def _weight_copies(self, block: BlockSizes) -> int:
        """Autocast's 16-bit copies of trained weights, and a constraint's altered weights with their masks."""
        if self.fused:
            return 0
        if self.full:
            return _HALF * block.linear_parameters if self.autocast else 0
        total = 0
        if self.autocast:
            total += _HALF * self.tuning.rank * sum(map(sum, block.adapted(self.tuning.targets)))
        if is_constrained(self.config):
            total += (self.itemsize + _MASK) * block.linear_parameters
        return total

    def _head_norm_width(self) -> int:
        return self.sizes.query_width + self.sizes.key_width if self.sizes.family.head_norms else 0

    def _norm_width(self) -> int:
        return self.sizes.family.block_norms * self.sizes.width + self._head_norm_width()

    def _low_rank_width(self, block: BlockSizes) -> int:
        return self.tuning.rank * len(block.adapted(self.tuning.targets))

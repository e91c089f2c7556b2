"""Peak memory of a training step, counted from the tensors that the engine keeps."""

from dataclasses import dataclass

from studio.config import RunConfig
from studio.planning.sizes import FUSED_FAMILIES, ModelSizes

RUNTIME = "Runtime"  # the part that is not tensors
_BYTES_A_WEIGHT = {4: 0.516, 8: 1.001}  # with their scales
_CUBLAS_WORKSPACES = 64 * 2**20


def chunk_rows(vocabulary: int, device_kind: str, *, in_place: bool) -> int:
    """How many tokens' logits are held at once: enough that the head's product runs at full speed."""
    numbers = 2**24 if device_kind != "cuda" else 2**27 if in_place else 2**26
    return max(64, numbers // vocabulary // 64 * 64)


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

    tokens: int  # in the row
    shared: float  # the share of its examples' tokens that sharing has kept out of the row
    accumulates: bool  # Gradients of an earlier one are held meanwhile.


def is_fused(shape: ModelSizes, config: RunConfig) -> bool:
    plain_lora = config.tuning.kind == "lora" and not config.tuning.dropout
    unaltered = config.quantization.kind == config.pruning.kind == "none"
    return config.training.fused and plain_lora and unaltered and shape.family in FUSED_FAMILIES


def trained_parameters(shape: ModelSizes, config: RunConfig) -> int:
    tuning = config.tuning
    if tuning.kind == "full":
        return shape.parameters
    sizes = shape.adapted(tuning.targets)
    magnitudes = sum(outputs for _, outputs in sizes) if tuning.kind == "dora" else 0
    return shape.blocks * (tuning.rank * sum(map(sum, sizes)) + magnitudes)


def frozen_bytes(shape: ModelSizes, bits: int, number: int) -> int:
    linear = shape.linear_parameters
    return int(linear * _BYTES_A_WEIGHT.get(bits, number) + (shape.parameters - linear) * number)


def _kept_in_a_block(
    shape: ModelSizes, config: RunConfig, setup: MemorySettings, shared: float, fused: bool
) -> tuple[int, int]:
    """Bytes that a block keeps for its backward pass: for each token, and whatever the tokens."""
    width, query, key, mlp = shape.width, shape.query_width, shape.key_width, shape.mlp_width
    number = 4 if setup.precision == "fp32" else 2
    # Without flash attention the output is kept twice, and on a GPU each query head gets a copy of its keys.
    keys = query if setup.device_kind != "cpu" and not setup.flash else key
    copied = 2 * key if fused and (shared or keys != key) else 0
    attention = int(number * ((2 if setup.flash else 3) * query + 2 * keys / (1 - shared) + copied))
    head_norms = query + key if shape.family.startswith(("qwen3", "gemma3")) else 0
    adapted = shape.adapted(config.tuning.targets)
    narrow = number * config.tuning.rank * len(adapted)
    if fused:
        return attention + number * (2 * width + 2 * mlp + head_norms) + narrow, 0
    norms = (4 if shape.family.startswith("gemma") else 2) * width + head_norms
    weights = sum(inputs * outputs for inputs, outputs in shape.linears.values())
    # GPT-2 spells its GELU out, mostly in fp32.
    per_token = attention + mlp * (12 + 2 * number if shape.family == "gpt2" else 4 * number)
    if config.tuning.kind == "full":
        # Under autocast, each layer keeps its own 16-bit copy of its input and of its weight.
        copies = len(shape.linears) - 2 if number == 2 else 2
        return per_token + (
            4 if shape.family == "gpt2" else 8
        ) * norms + number * copies * width, 2 * weights if number == 2 else 0
    per_token += 4 * norms + number * 2 * width + narrow
    fixed = 2 * config.tuning.rank * sum(map(sum, adapted)) if number == 2 else 0
    if config.tuning.dropout:
        per_token += sum((number + 1) * inputs for inputs, _ in adapted) - number * (2 * width + mlp)
    if config.tuning.kind == "dora":
        per_token += 2 * number * sum(outputs for _, outputs in adapted)
    if config.quantization.kind != "none" or config.pruning.kind != "none":
        fixed += (number + 1) * weights
    return per_token, fixed


def estimate(
    shape: ModelSizes,
    config: RunConfig,
    setup: MemorySettings,
    piece: MicroBatch,
    teacher: ModelSizes | None = None,
) -> dict[str, int]:
    """Bytes on one device by part."""
    tokens = piece.tokens
    number = 4 if setup.precision == "fp32" else 2
    full, fused = config.tuning.kind == "full", is_fused(shape, config) and setup.shards == 1
    trained = trained_parameters(shape, config)
    weights = 4 * trained + (0 if full else frozen_bytes(shape, config.tuning.base_bits, number))
    weights += number * trained if fused else 0
    training_state = 12 * trained
    if setup.shards > 1:  # The embeddings are not sharded, and two blocks are whole at any time.
        spread = 1 - shape.embedding_parameters / shape.parameters
        weights = int(weights * (1 - spread + spread / setup.shards + 2 * spread / shape.blocks))
        training_state = int(
            training_state * (1 - spread + spread / setup.shards if full else 1 / setup.shards)
        )

    per_token, fixed = _kept_in_a_block(shape, config, setup, piece.shared, fused)
    block, stream = tokens * per_token + fixed, tokens * shape.width * (4 if full else number)
    kept = shape.blocks * (stream if setup.gradient_checkpointing else block)

    in_place = not full and config.objective.kind != "distill" and shape.family != "gemma2"
    logits = (
        min(tokens, chunk_rows(shape.vocabulary, setup.device_kind, in_place=in_place)) * shape.vocabulary
    )
    head = logits * (number if in_place else 28 if teacher else 12) + tokens * shape.width * (4 + 3 * number)
    if full:  # the head's own gradient, before it is added to the rest
        head += (4 + 2 * (number == 2)) * shape.vocabulary * shape.width
    backward = tokens * number * ((1 if fused else 3) * shape.mlp_width + 3 * shape.width)
    backward += block if setup.gradient_checkpointing else 0
    largest = max(inputs * outputs for inputs, outputs in shape.linears.values())
    if config.tuning.kind == "dora":
        backward += 8 * largest
    elif config.tuning.base_bits < 16:  # the expanded weights; fused, gate and up together
        backward += largest * number * (2 if fused else 1)

    passing = kept + max(head, backward)
    if full and not piece.accumulates:  # Gradients appear only as the activations go.
        passing = max(passing - training_state // 3, 4 * shape.vocabulary * shape.width)
    parts = {
        "Weights": weights,
        "Gradients and optimizer": training_state,
        "Activations": passing + (_CUBLAS_WORKSPACES if setup.device_kind == "cuda" else 0),
    }
    if teacher:
        parts["Teacher"] = (
            frozen_bytes(teacher, config.objective.teacher_bits, number) + tokens * teacher.width * number
        )
    # The GPU's context or Python itself, and the gaps that an allocator leaves.
    return parts | {RUNTIME: 600 * 2**20 + parts["Activations"] // 10}

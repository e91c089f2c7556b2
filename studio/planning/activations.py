"""What one block keeps for its backward pass, in bytes, from the widths of its own layers."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from studio.config import TuningConfig
from studio.models import targets
from studio.models.targets import Target
from studio.planning.sizes import BlockSizes, ModelSizes, Sublayer

# Bytes an element
FP32 = 4
HALF = 2
MASK = 1

# Tensors that autograd keeps in a block of the model's own
_UNFUSED_ACTIVATION_FP32_TENSORS = 3
_UNFUSED_ACTIVATION_TENSORS = 2
_TRAINED_RMS_NORM_FP32_TENSORS = 2  # its input, and the normalized one
# What transformers' chunked recurrences keep for each number of the five widths in `_saved_by_recurrence`, by the
# size of an activation. They work in fp32 and leave dozens of tensors, so these are measured, not counted.
_RECURRENCE_BYTES = {
    ("delta_net", FP32): (9, 27, 47, 20, 4),
    ("delta_net", HALF): (4, 26, 38, 14, 8),
    ("state_space", FP32): (12, 28, 20, 12, 8),
    ("state_space", HALF): (4, 28, 12, 8, 4),
}

# Gradients that exist together during one block's backward pass
_INNER_GRADIENTS = 3
_FUSED_INNER_GRADIENTS = 1  # The others overwrite their activations.
_RESIDUAL_GRADIENTS = 3


@dataclass(frozen=True)
class Activations:
    """One way of running a model's blocks."""

    sizes: ModelSizes
    tuning: TuningConfig
    itemsize: int  # of an activation
    fused: bool
    flash: bool
    on_cpu: bool
    shared: float  # the share of the examples' tokens that shared starts have kept out of the row

    def saved(self, block: BlockSizes) -> int:
        """For one token."""
        if self.fused:
            total = sum(part.uses * self._saved_when_fused(part) for part in block.sublayers)
        else:
            total = sum(part.uses * self._saved_by_own_layers(part) for part in block.sublayers)
            total += self._saved_by_norms(block)
        return int(total + self._saved_by_adapters(block))

    def gradients(self, block: BlockSizes) -> int:
        """What the block's backward pass needs besides its saved tensors, for one token."""
        inner = max((part.uses * part.inner for part in block.sublayers), default=0)
        count = _FUSED_INNER_GRADIENTS if self.fused else _INNER_GRADIENTS
        return int(self.itemsize * (count * inner + _RESIDUAL_GRADIENTS * self.sizes.width))

    def adapted(self, block: BlockSizes) -> Sequence[Target]:
        return [target for target in self.sizes.adapted(self.tuning) if target.name.startswith(block.prefix)]

    def _saved_when_fused(self, part: Sublayer) -> float:
        if part.kind == "attention":
            return self.itemsize * (part.width + part.normed) + self._saved_by_attention(part)
        return self.itemsize * (part.width + part.projected)

    def _saved_by_own_layers(self, part: Sublayer) -> float:
        # Under autocast, each trained layer that reads the input keeps its own 16-bit copy of it.
        copies = part.readers if self.tuning.kind == "full" and self.itemsize == HALF else 1
        total = self.itemsize * copies * part.width
        if part.kind == "attention":
            return total + self._saved_by_attention(part)
        if part.chunk:
            return total + self._saved_by_recurrence(part)
        if part.kind == "convolution":  # the convolution's input and output, and the gated output
            return total + self.itemsize * (part.projected + 3 * part.inner)
        if part.kind == "experts":  # Its output is kept for the gradient of its routing weight.
            total += self.itemsize * part.width
        return total + self._saved_by_mlp(part)

    def _saved_by_mlp(self, part: Sublayer) -> int:
        if part.unfused_activation:
            return part.inner * (
                _UNFUSED_ACTIVATION_FP32_TENSORS * FP32 + _UNFUSED_ACTIVATION_TENSORS * self.itemsize
            )
        # Gate, up, the activation and their product; or with no gate, up and the activation.
        return self.itemsize * 2 * part.projected

    def _saved_by_attention(self, part: Sublayer) -> float:
        # Without flash attention the output is kept twice, and on a GPU each query head gets a copy of its keys.
        queries_and_outputs = (2 if self.flash else 3) * part.inner
        key_width = part.key if self.flash or self.on_cpu else part.inner
        copied = self.shared or key_width != part.key
        keys_and_values = 0 if part.borrows_keys and not copied else 2 * key_width / (1 - self.shared)
        # Fused, the keys and values lie in one tensor with the queries, and stay after they are copied.
        originals = 2 * part.key if self.fused and copied and not part.borrows_keys else 0
        gate = max(0, part.projected - part.inner - 2 * part.key)
        return self.itemsize * (queries_and_outputs + keys_and_values + originals + 2 * gate)

    def _saved_by_recurrence(self, part: Sublayer) -> float:
        widths = (
            part.key,
            part.inner,
            part.heads * part.state,  # keys, or Mamba's B
            part.heads * part.chunk,  # a row of each head's [chunk, chunk] matrix
            part.inner * part.state / part.chunk,  # a state for each chunk
        )
        return sum(map(operator.mul, _RECURRENCE_BYTES[part.kind, self.itemsize], widths))

    def _saved_by_norms(self, block: BlockSizes) -> int:
        normed = block.normed + sum(part.normed for part in block.sublayers)
        is_trained_rms = self.tuning.kind == "full" and not block.layer_norms
        return FP32 * normed * (_TRAINED_RMS_NORM_FP32_TENSORS if is_trained_rms else 1)

    def _saved_by_adapters(self, block: BlockSizes) -> float:
        adapted = self.adapted(block)
        active_experts = targets.active_experts(self.sizes.config)
        low_rank = sum(target.rank * (active_experts if target.is_stack else 1) for target in adapted)
        total = self.itemsize * low_rank
        layers = [self.sizes.inputs_and_outputs(target) for target in adapted if not target.routed]
        if (
            self.tuning.dropout
        ):  # Each adapter keeps its dropped input and the mask, in place of the shared input.
            total += (self.itemsize + MASK) * sum(inputs for inputs, _ in layers)
            for part in block.sublayers:
                if part.kind != "experts":
                    total -= self.itemsize * (part.width + (part.inner if part.kind == "mlp" else 0))
        if self.tuning.kind == "dora":  # the base's output and the adapter's
            total += 2 * self.itemsize * sum(outputs for _, outputs in layers)
        return total

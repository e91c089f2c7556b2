"""What a block keeps for its backward pass, and needs during it, from the widths of its own layers.

Each figure is bytes for one token of the packed row. Each term is a tensor of `engine/forward/`, of
`engine/model/expert_layers.py` or of the model's own layers.
"""

import operator
from dataclasses import dataclass

from studio.config import TuningConfig
from studio.models.targets import Target
from studio.planning.kernels import CHUNK, Kernels
from studio.planning.sizes import BlockSizes, ModelSizes, Sublayer

# Bytes an element
INT64 = 8
FP32 = 4
HALF = 2
MASK = 1

_UNFUSED_ACTIVATION_FP32_TENSORS = 3
_UNFUSED_ACTIVATION_TENSORS = 2
_TRAINED_RMS_NORM_FP32_TENSORS = 2  # its input, and the normalized one
_FEED_FORWARD = ("mlp", "experts")
_ROUTING_TABLES = 7
_TORCH_GLU_BACKWARD_TENSORS = 5
_RESIDUAL_GRADIENTS = 3
_NORM_BACKWARD_FP32_TENSORS = 3  # in torch; Triton's kernel needs none

# Scans in torch work in fp32 and leave dozens of tensors, so these are measured, not counted: the bytes for each
# number of the five widths in `_scan_in_torch`. transformers' own are kept; ours last for one layer's backward pass.
_TRANSFORMERS_SCAN = {"delta_net": (4, 26, 38, 14, 8), "state_space": (4, 28, 12, 8, 4)}
_OUR_SCAN = {"delta_net": (7, 17, 17, 40, 8), "state_space": (9, 6, 7, 20, 8)}


@dataclass(frozen=True)
class MicroBatch:
    """The largest micro-batch."""

    tokens: int  # in the packed row
    length: int  # of the example that an average token is in
    shared: float = 0.0  # the share of its examples' tokens that shared starts have kept out of the row
    accumulates: bool = True  # Gradients of an earlier one are held meanwhile.


@dataclass(frozen=True)
class Activations:
    """One way of running a model's blocks."""

    sizes: ModelSizes
    tuning: TuningConfig
    micro_batch: MicroBatch
    itemsize: int  # of an activation
    fused: bool
    kernels: Kernels
    device_kind: str
    tile_share: float = 1  # of the row, that passes through a feed-forward layer at once

    def saved(self, block: BlockSizes) -> int:
        total = sum(part.uses * self._saved_by(part) for part in block.sublayers if not self._is_tiled(part))
        return int(total + self._saved_by_norms(block) + self._saved_by_adapters(block))

    def held(self, block: BlockSizes) -> int:
        """What a checkpointed block keeps besides its input: the experts' tables and low ranks, for each row."""
        if self.tile_share < 1:
            return 0
        return INT64 * _ROUTING_TABLES * _active_experts(block) + self._expert_low_ranks(block)

    def passing(self, block: BlockSizes) -> int:
        """The most that the block's backward pass needs besides its saved tensors. By the time that it reaches the
        mixer, those of the feed-forward layers are gone."""
        later = [part for part in block.sublayers if part.kind in _FEED_FORWARD]
        whole = [part for part in later if not self._is_tiled(part)]
        gone = sum(part.uses * self._saved_by(part) for part in whole)
        needs = [self._passing_in(part) - gone for part in block.sublayers if part not in later]
        needs += [self._passing_in(part) if part in whole else self._in_a_tile(part) for part in later]
        in_norm = 0 if self.fused and self.kernels.triton else _NORM_BACKWARD_FP32_TENSORS * FP32
        # Routed experts have freed theirs before the backward pass reaches a norm.
        routed = sum(self._saved_by(part) for part in whole if part.kind == "experts")
        largest = max([in_norm * block.width - routed, *needs])
        return int(largest + self.itemsize * _RESIDUAL_GRADIENTS * block.width)

    def outside_blocks(self) -> int:
        """An input for every block, such as Gemma's: itself, its norm's input and two gradients."""
        return self.sizes.side_width * (FP32 + 3 * self.itemsize)

    def adapted(self, block: BlockSizes) -> list[Target]:
        return self.sizes.adapted(self.tuning, block.prefix)

    @property
    def _whole(self) -> float:
        """Keys and states need each example whole, with its own copy of a shared start."""
        return 1 / (1 - self.micro_batch.shared)

    def _is_tiled(self, part: Sublayer) -> bool:
        return self.tile_share < 1 and part.kind in _FEED_FORWARD

    def _in_a_tile(self, part: Sublayer) -> float:
        return self.tile_share * (self._saved_by(part) + self._passing_in(part))

    def _is_fused(self, part: Sublayer) -> bool:
        return self.fused and not part.nested

    def _saved_by(self, part: Sublayer) -> float:
        if part.kind == "attention":
            total = self._saved_by_attention(part)
        elif part.kind == "mlp":
            total = self._saved_by_mlp(part)
        elif part.kind == "experts":
            total = self._saved_by_experts(part)
        else:
            total = self._saved_by_mixer(part)
        if self._is_fused(part):  # It keeps its norm's input, and computes its own again.
            return total
        # Under autocast, each trained layer that reads the input keeps its own 16-bit copy of it.
        copies = part.readers if self.tuning.kind == "full" and self.itemsize == HALF else 1
        return total + self.itemsize * copies * part.width

    def _saved_by_mlp(self, part: Sublayer) -> int:
        if self._is_fused(part):
            return self.itemsize * part.projected
        if part.unfused_activation:
            in_fp32 = _UNFUSED_ACTIVATION_FP32_TENSORS * FP32
            return part.inner * (in_fp32 + _UNFUSED_ACTIVATION_TENSORS * self.itemsize)
        # Gate, up, the activation and their product; or with no gate, up and the activation.
        return self.itemsize * 2 * part.projected

    def _saved_by_experts(self, part: Sublayer) -> float:
        routing = FP32 * part.experts + INT64 * _ROUTING_TABLES * part.active
        return routing + self.itemsize * part.active * part.projected

    def _saved_by_attention(self, part: Sublayer) -> float:
        flash = self._has_flash(part)
        scores = self._scores(part)
        masked = part.has_sinks or 0 < part.window < self.micro_batch.length
        by_example = not flash and (self.device_kind != "cuda" or masked or scores > 0)
        repeats_keys = not flash and (self.device_kind != "cpu" or part.has_sinks or scores > 0)

        numbers: float = 2 * part.inner  # the queries and the output
        if by_example and not scores:  # The examples' outputs are joined in a copy.
            numbers += part.inner
        if by_example and not scores and (masked or self.micro_batch.shared):  # the mask
            numbers += self.micro_batch.length
        if repeats_keys or self.micro_batch.shared or not part.borrows_keys:
            numbers += 2 * self._whole * (part.inner if repeats_keys else part.key)
        if part.gated:  # the sigmoid, and its product with the output
            numbers += 2 * part.inner
        if self.fused and part.normed:  # The heads' norms keep their inputs, which lie in one tensor.
            numbers += part.projected
        # The softmax in fp32, its copy in the values' type, and the tanh of a cap
        copies = (self.itemsize != FP32) + 1
        return self.itemsize * numbers + scores * (FP32 + copies * self.itemsize)

    def _has_flash(self, part: Sublayer) -> bool:
        return part.head_size <= self.kernels.flash_head and not part.softcapped

    def _scores(self, part: Sublayer) -> int:
        """How many are held, where no kernel can do without."""
        return part.heads * self.micro_batch.length if part.softcapped else 0

    def _saved_by_mixer(self, part: Sublayer) -> float:
        if part.chunk and not self.sizes.packs:
            return self._scan_in_torch(part, _TRANSFORMERS_SCAN[part.kind], part.chunk)
        if part.kind == "convolution":
            own = part.inner if self.kernels.triton else 2 * part.inner  # its output, and torch's input
        elif part.kind == "delta_net":  # the convolved q, k and v, q and k again with unit length, and y
            own = 2 * part.key + (part.heads * CHUNK if self._scans_in_triton else 0)
        else:  # the convolved x, B and C, x dt, and y
            own = part.key + 2 * part.inner
        return self.itemsize * (self._whole * (part.projected + own) + part.inner)

    @property
    def _scans_in_triton(self) -> bool:
        return self.kernels.triton and self.itemsize == HALF

    def _scan_in_torch(self, part: Sublayer, factors: tuple[int, ...], chunk: int) -> float:
        widths = (
            part.key,
            part.inner,
            part.heads * part.state,  # keys, or Mamba's B
            part.heads * chunk,  # a row of each head's [chunk, chunk] matrix
            part.inner * part.state / chunk,  # a state for each chunk
        )
        return sum(map(operator.mul, factors, widths))

    def _passing_in(self, part: Sublayer) -> float:
        if part.kind == "mlp":  # Fused, the gradients overwrite the activations.
            in_place = self._is_fused(part) and self.kernels.triton
            return self.itemsize * part.inner * (1 if in_place else 3)
        if part.kind == "attention":  # the gradients of y, q, k and v, and then those of q, k and v joined
            return self.itemsize * (part.inner + 2 * part.projected) + 2 * FP32 * self._scores(part)
        if part.kind == "experts":
            in_products = 2 * part.width  # A row's gradient has two orders.
            if self.fused:  # The gradient of the gate's input overwrites it.
                in_activation = part.inner * (1 if self.kernels.triton else _TORCH_GLU_BACKWARD_TENSORS)
            else:
                in_products += part.projected
                in_activation = 2 * part.projected + 2 * part.inner
            return self.itemsize * part.active * max(in_products, in_activation)
        gradients = self.itemsize * self._whole * 2 * part.projected
        if not part.chunk or not self.sizes.packs:
            return gradients
        # An example's last chunk is half empty.
        chunked = self._whole * (1 + CHUNK / 2 / self.micro_batch.length)
        if not self._scans_in_triton:
            return max(gradients, chunked * self._scan_in_torch(part, _OUR_SCAN[part.kind], CHUNK))
        states = 2 * chunked * part.inner * part.state / CHUNK  # and their gradients
        return max(
            gradients, self.itemsize * (states + self._whole * (4 * part.inner + 2 * part.heads * part.state))
        )

    def _saved_by_norms(self, block: BlockSizes) -> int:
        if self.fused:
            return self.itemsize * block.normed
        normed = block.normed + sum(part.normed for part in block.sublayers)
        is_trained_rms = self.tuning.kind == "full" and not block.layer_norms
        return FP32 * normed * (_TRAINED_RMS_NORM_FP32_TENSORS if is_trained_rms else 1)

    def _expert_low_ranks(self, block: BlockSizes) -> int:
        ranks = sum(target.rank for target in self.adapted(block) if target.is_stack)
        return self.itemsize * _active_experts(block) * ranks

    def _saved_by_adapters(self, block: BlockSizes) -> float:
        adapted = self.adapted(block)
        layers = [target for target in adapted if not target.routed]
        total = self.itemsize * sum(target.rank for target in layers)
        total += self._expert_low_ranks(block)
        sizes = [self.sizes.inputs_and_outputs(target) for target in layers]
        if self.tuning.dropout:
            # Each adapter keeps its dropped input and the mask, in place of the shared input.
            total += (self.itemsize + MASK) * sum(inputs for inputs, _ in sizes)
            for part in block.sublayers:
                if part.kind != "experts":
                    total -= self.itemsize * (part.width + (part.inner if part.kind == "mlp" else 0))
        if self.tuning.kind == "dora":  # the base's output and the adapter's
            total += 2 * self.itemsize * sum(outputs for _, outputs in sizes)
        return total


def _active_experts(block: BlockSizes) -> int:
    return max((part.active for part in block.sublayers if part.kind == "experts"), default=0)

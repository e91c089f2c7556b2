"""A stack of experts' matrices in 4 or 8 bits, from which any of them can be expanded alone.

4 bits are bitsandbytes' NF4, with a scale for each 64 numbers. 8 bits are integers, with a scale for each row. A scale
is the largest magnitude among its numbers, so their own dtype holds it exactly.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from studio.planning.kernels import EXPERT_NUMBERS_AT_ONCE

_BLOCK = 64
_INT8_LARGEST = 127


@dataclass(frozen=True)
class PackedStack:
    """Like a tensor of `shape`, it is indexed by a slice of the experts, or by a tensor of their numbers."""

    codes: Tensor  # uint8 [experts, bytes] in 4 bits; int8 [experts, outputs, inputs] in 8
    scales: Tensor  # [experts, blocks or outputs], in the dtype of the weights
    shape: torch.Size  # [experts, outputs, inputs]

    @classmethod
    def of(cls, weights: Tensor, bits: int) -> "PackedStack":
        pack = _pack_8bit if bits == 8 else _pack_4bit
        pieces = [pack(piece) for piece in weights.split(experts_at_once(weights.shape))]
        codes, scales = map(torch.cat, zip(*pieces, strict=True))
        return cls(codes, scales, weights.shape)

    def __getitem__(self, experts: slice | Tensor) -> Tensor:
        codes = self.codes[experts]
        scales = self.scales[experts]
        if codes.dtype == torch.int8:
            dense = torch.empty_like(codes, dtype=self.scales.dtype)
            return torch.mul(codes, scales.float()[..., None] / _INT8_LARGEST, out=dense)
        from studio.engine.model import four_bit

        count, blocks = scales.shape
        _, outputs, inputs = self.shape
        dense = self.scales.new_empty(count * blocks, _BLOCK)
        state = four_bit.QuantState(
            scales.flatten(), shape=dense.shape, blocksize=_BLOCK, quant_type="nf4", dtype=dense.dtype
        )
        four_bit.expand(codes.view(-1, 1), state, dense)
        return dense.as_strided((count, outputs, inputs), (blocks * _BLOCK, inputs, 1))

    def to(self, device: torch.device) -> "PackedStack":
        return PackedStack(self.codes.to(device), self.scales.to(device), self.shape)

    def keep_in(self, module: nn.Module, name: str) -> None:
        """Beside the parameter `name`, which is a `placeholder`."""
        module.register_buffer(f"{name}_codes", self.codes, persistent=False)
        module.register_buffer(f"{name}_scales", self.scales, persistent=False)


def experts_at_once(shape: torch.Size) -> int:
    """How many to hold expanded at a time."""
    return max(1, EXPERT_NUMBERS_AT_ONCE // shape[1:].numel())


def placeholder(weights: Tensor) -> nn.Parameter:
    """One byte with the shape of `weights`, which is all that PEFT needs. A product with it raises an error."""
    byte = weights.new_zeros((), dtype=torch.uint8)
    return nn.Parameter(byte.expand(weights.shape), requires_grad=False)


def stack_of(experts: nn.Module, name: str) -> Tensor | PackedStack:
    """[experts, outputs, inputs], whichever way round the family stores it."""
    weights = oriented(experts, getattr(experts, name))
    if weights.is_floating_point():
        return weights
    return PackedStack(getattr(experts, f"{name}_codes"), getattr(experts, f"{name}_scales"), weights.shape)


def stored_tensors(experts: nn.Module, name: str) -> list[Tensor]:
    """What holds the numbers of a stack."""
    weights = getattr(experts, name)
    if weights.is_floating_point():
        return [weights]
    return [getattr(experts, f"{name}_codes"), getattr(experts, f"{name}_scales")]


def oriented(experts: nn.Module, weights: Tensor) -> Tensor:
    """From the family's own order of axes to [experts, outputs, inputs], or back."""
    return weights.mT if experts.is_transposed else weights


def _pack_4bit(weights: Tensor) -> tuple[Tensor, Tensor]:
    from bitsandbytes import functional

    numbers = weights.flatten(1)
    numbers = F.pad(numbers, (0, -numbers.shape[1] % _BLOCK))  # No block spans two experts.
    codes, state = functional.quantize_4bit(numbers, blocksize=_BLOCK, quant_type="nf4")
    return codes.view(len(weights), -1), state.absmax.view(len(weights), -1).to(weights.dtype)


def _pack_8bit(weights: Tensor) -> tuple[Tensor, Tensor]:
    scales = weights.abs().amax(-1)
    levels = weights / scales.float()[..., None] * _INT8_LARGEST
    return levels.nan_to_num_().round_().to(torch.int8).contiguous(), scales

"""Frozen linear layers with LoRA that read the same input, forward and backward without autograd.

With x [tokens, inputs], W [outputs, inputs], A [rank, inputs], B [outputs, rank] and LoRA's scaling s:

    forward     h = x Aᵀ             y = x Wᵀ + h (sB)ᵀ + bias
    backward    dh = dy (sB)         dx = dy W + dh A
                dA = dhᵀ x           dB = s dyᵀ h

h [tokens, rank] is called `low_rank`, dy `grad` and dh `low_rank_grad`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from studio.engine import compat

# By name, so that bitsandbytes is imported only for a model that uses it.
_QUANTIZED_LAYERS = ("Linear4bit", "Linear8bit")


def _base(layer: nn.Module) -> nn.Linear:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer  # type: ignore[return-value]


def is_ordinary(layer: nn.Module, dtype: torch.dtype) -> bool:
    """Whether the layer is a frozen linear one, bare or with nothing but plain LoRA on it."""
    base = _base(layer)
    if any("forward" in vars(module) or compat.has_hooks(module) for module in (layer, base)):
        return False
    dense = type(base) is nn.Linear and base.weight.dtype == dtype
    if not dense and type(base).__name__ not in _QUANTIZED_LAYERS:
        return False
    if any(parameter.requires_grad for parameter in base.parameters()):
        return False
    return base is layer or compat.is_plain_lora(layer)


def _matmul_to_fp32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return (a @ b).float()


class _Adapter(NamedTuple):
    lora_a: Tensor
    lora_b: Tensor
    scaling: float
    place: tuple[slice, slice]  # of B, in the block-diagonal matrix


class Projections:
    """Several layers run as one: their weights and A matrices stacked, their B matrices along a diagonal.

    A product costs the processor about as long to launch as a small one takes the GPU, so fewer is faster.
    """

    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        self._bases = [_base(layer) for layer in layers]
        first = self._bases[0]
        self.widths = [base.out_features for base in self._bases]
        self._stacked = self._stack() if all(type(base) is nn.Linear for base in self._bases) else None
        biases: list[Tensor] = [base.bias for base in self._bases if base.bias is not None]
        self._bias = torch.cat(biases).to(dtype) if biases else None

        self._adapters: list[_Adapter] = []
        outputs = 0
        rank = 0
        for layer, width in zip(layers, self.widths, strict=True):
            if isinstance(layer, LoraLayer):
                [(lora_a, lora_b, scaling)] = compat.lora_parts(layer)
                place = (slice(outputs, outputs + width), slice(rank, rank + len(lora_a)))
                self._adapters.append(_Adapter(lora_a, lora_b, scaling, place))
                rank += len(lora_a)
            outputs += width
        self._a_parameters = [adapter.lora_a for adapter in self._adapters]
        self._ranks = [len(lora_a) for lora_a in self._a_parameters]
        self.parameters = [*self._a_parameters, *(adapter.lora_b for adapter in self._adapters)]

        # Working copies of the fp32 parameters, and each layer's view of them.
        self._lora_a = torch.zeros(rank, first.in_features, dtype=dtype, device=first.weight.device)
        self._scaled_b = self._lora_a.new_zeros(outputs, rank)
        self._a_views = list(self._lora_a.split(self._ranks)) if rank else []
        self._b_views = [self._scaled_b[adapter.place] for adapter in self._adapters]

    def _stack(self) -> Tensor:
        """The layers keep working, on views of the stack, so no weight is held twice."""
        if len(self._bases) == 1:
            return self._bases[0].weight.detach()
        stacked = torch.cat([base.weight.detach() for base in self._bases])
        for base, view in zip(self._bases, stacked.split(self.widths), strict=True):
            base.weight.data = view
        return stacked

    def _weight(self) -> Tensor:
        """W. Quantized layers are dequantized for each use."""
        if self._stacked is not None:
            return self._stacked
        from studio.engine.model.low_bit import dense_weight

        stacked = self._lora_a.new_empty(sum(self.widths), self._lora_a.shape[1])
        for base, view in zip(self._bases, stacked.split(self.widths), strict=True):
            if type(base) is nn.Linear:  # A checkpoint can leave its most sensitive layers in 16 bits.
                view.copy_(base.weight)
            else:
                dense_weight(base, view)
        return stacked

    def low_rank(self, x: Tensor) -> Tensor | None:
        """h, or None without adapters. It begins a pass, so it brings the working copies up to date."""
        if not self._adapters:
            return None
        compat.copy_(self._a_views, self._a_parameters)
        for adapter, view in zip(self._adapters, self._b_views, strict=True):
            torch.mul(adapter.lora_b, adapter.scaling, out=view)
        return x @ self._lora_a.T

    def forward(self, x: Tensor, low_rank: Tensor | None) -> Tensor:
        """y. The frozen product is added to the adapter's as it is computed, which saves a pass over it."""
        weight = self._weight().T
        y = x @ weight if low_rank is None else (low_rank @ self._scaled_b.T).addmm_(x, weight)
        return y if self._bias is None else y.add_(self._bias)

    def low_rank_grad(self, grad: Tensor) -> Tensor | None:
        """dh"""
        return grad @ self._scaled_b if self._adapters else None

    def input_grad(self, grad: Tensor, low_rank_grad: Tensor | None) -> Tensor:
        """dx"""
        weight = self._weight()
        if low_rank_grad is None:
            return grad @ weight
        return (low_rank_grad @ self._lora_a).addmm_(grad, weight)

    def parameter_grads(
        self, x: Tensor, low_rank: Tensor | None, grad: Tensor, low_rank_grad: Tensor | None
    ) -> list[Tensor]:
        """Each dA and then each dB, in fp32: the order of `parameters`."""
        if low_rank is None or low_rank_grad is None:
            return []
        a_grads = _matmul_to_fp32(low_rank_grad.T, x)
        b_grads = _matmul_to_fp32(grad.T, low_rank)
        return [
            *a_grads.split_with_sizes(self._ranks),
            *(b_grads[adapter.place] * adapter.scaling for adapter in self._adapters),
        ]

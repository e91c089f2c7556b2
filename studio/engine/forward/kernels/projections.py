"""Frozen linear layers with LoRA that read the same input, forward and backward without autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


def _base(layer: Any) -> Any:
    return layer.get_base_layer() if isinstance(layer, LoraLayer) else layer


def _is_ordinary(layer: Any) -> bool:
    """Whether the layer is a frozen linear one, bare or with nothing but plain LoRA on it."""
    base = _base(layer)
    if any("forward" in vars(one) or one._forward_hooks or one._forward_pre_hooks for one in (layer, base)):
        return False
    known = type(base) is nn.Linear or type(base).__name__ in ("Linear4bit", "Linear8bit")
    if not known or any(parameter.requires_grad for parameter in base.parameters()):
        return False
    return base is layer or (
        list(layer.lora_A) == ["default"]
        and not (layer.lora_variant or layer.merged or layer.disable_adapters)
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
    )


def can_stack(layers: Sequence[Any]) -> bool:
    bases = [_base(layer) for layer in layers]
    return all(map(_is_ordinary, layers)) and len({(type(base), base.bias is None) for base in bases}) == 1


def _product32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return (a @ b).float()


class Projections:
    """Several layers run as one: their weights and A matrices stacked, their B matrices along a diagonal.

    A product costs the processor about as long to launch as a small one takes the GPU, so fewer is faster.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._bases = [_base(layer) for layer in layers]
        first = self._bases[0]
        self.widths: list[int] = [base.out_features for base in self._bases]
        self._stacked = self._stack() if type(first) is nn.Linear else None
        self._bias = None if first.bias is None else torch.cat([base.bias for base in self._bases]).to(dtype)

        self._downs: list[Tensor] = []
        self._ups: list[tuple[Tensor, float, tuple[slice, slice]]] = []  # B, its scale, its place in `_up`
        row = rank = 0
        for layer, width in zip(layers, self.widths, strict=True):
            if isinstance(layer, LoraLayer):
                place = slice(row, row + width), slice(rank, rank := rank + layer.r["default"])
                self._downs.append(layer.lora_A["default"].weight)
                self._ups.append((layer.lora_B["default"].weight, layer.scaling["default"], place))
            row += width
        self.parameters = [*self._downs, *(up for up, _, _ in self._ups)]
        # Working copies of the fp32 parameters.
        self._down = torch.zeros(rank, first.in_features, dtype=dtype, device=first.weight.device)
        self._up = self._down.new_zeros(row, rank)
        self._ranks = [len(down) for down in self._downs]
        self._down_parts = list(self._down.split(self._ranks)) if rank else []
        self._up_parts = [self._up[place] for _, _, place in self._ups]

    def _stack(self) -> Tensor:
        """The layers keep working, on views of the stack, so no weight is held twice."""
        if len(self._bases) == 1:
            return self._bases[0].weight.detach()
        stacked = torch.cat([base.weight.detach() for base in self._bases])
        for base, part in zip(self._bases, stacked.split(self.widths), strict=True):
            base.weight.data = part
        return stacked

    def _weight(self) -> Tensor:
        if self._stacked is not None:
            return self._stacked
        from studio.engine.model.low_bit import dense_weight

        stacked = self._down.new_empty(sum(self.widths), self._down.shape[1])
        for base, part in zip(self._bases, stacked.split(self.widths), strict=True):
            dense_weight(base, part)
        return stacked

    def narrow(self, x: Tensor) -> Tensor | None:
        """Begins a pass. Returns the low-rank activations: all that the backward pass needs besides `x`."""
        if not self._downs:
            return None
        torch._foreach_copy_(self._down_parts, self._downs)
        for (up, scale, _), part in zip(self._ups, self._up_parts, strict=True):
            torch.mul(up, scale, out=part)
        return x @ self._down.T

    def forward(self, x: Tensor, narrow: Tensor | None) -> Tensor:
        # The frozen product is added to the adapter's part as it is computed, which saves a pass over it.
        weight = self._weight().T
        y = x @ weight if narrow is None else (narrow @ self._up.T).addmm_(x, weight)
        return y if self._bias is None else y.add_(self._bias)

    def narrow_backward(self, grad: Tensor) -> Tensor | None:
        return grad @ self._up if self._downs else None

    def input_grad(self, grad: Tensor, narrow_grad: Tensor | None) -> Tensor:
        weight = self._weight()
        return grad @ weight if narrow_grad is None else (narrow_grad @ self._down).addmm_(grad, weight)

    def parameter_grads(
        self, x: Tensor, narrow: Tensor | None, grad: Tensor, narrow_grad: Tensor | None
    ) -> list[Tensor]:
        """In the order of `parameters`."""
        if narrow is None or narrow_grad is None:
            return []
        downs, ups = _product32(narrow_grad.T, x), _product32(grad.T, narrow)
        return [*downs.split_with_sizes(self._ranks), *(ups[place] * scale for _, scale, place in self._ups)]

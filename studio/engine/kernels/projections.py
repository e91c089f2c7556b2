"""Frozen linear layers with LoRA that read the same input, forward and backward by hand."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


def is_ordinary(layer: Any) -> bool:
    """Whether the layer is a frozen linear one, bare or with nothing but plain LoRA on it."""
    base = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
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


def _weight(base: Any, dtype: torch.dtype) -> Tensor:
    if type(base) is nn.Linear:
        return base.weight
    from studio.engine.quantized import dense_weight

    return dense_weight(base, dtype)


def _product32(a: Tensor, b: Tensor) -> Tensor:
    return (
        torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda and a.dtype != torch.float32 else (a @ b).float()
    )


class Projections:
    """The layers' A matrices are stacked, so that one product serves them all. Each output starts as the
    adapter's part, and the frozen product is added to it as it is computed, which saves a pass over it."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self._bases = [layer.get_base_layer() if isinstance(layer, LoraLayer) else layer for layer in layers]
        adapted = {n: layer for n, layer in enumerate(layers) if isinstance(layer, LoraLayer)}
        downs = [layer.lora_A["default"].weight for layer in adapted.values()]
        ups = [layer.lora_B["default"].weight for layer in adapted.values()]
        self.parameters: list[Tensor] = [*downs, *ups]
        self._places = list(adapted)
        self._ranks = [len(down) for down in downs]
        # Working copies in the compute type, which the decoder refreshes before each pass.
        self.copies: list[Tensor] = []
        if adapted:
            self._down = torch.cat([down.detach() for down in downs]).to(dtype)
            self._ups = [torch.empty_like(up, dtype=dtype) for up in ups]
            self.copies = [*self._down.split(self._ranks), *self._ups]
            scales = [
                layer.scaling["default"] for layer in adapted.values() for _ in range(layer.r["default"])
            ]
            self._scales = torch.tensor(scales, device=self._down.device)

    def narrow(self, x: Tensor) -> Tensor | None:
        """The adapters' low-rank activations: all that the backward pass needs besides `x`."""
        return (x @ self._down.T).mul_(self._scales) if self._places else None

    def forward(self, x: Tensor, narrow: Tensor | None) -> list[Tensor]:
        parts = {}
        if narrow is not None:
            parts = dict(
                zip(self._places, zip(narrow.split(self._ranks, 1), self._ups, strict=True), strict=True)
            )
        outputs = []
        for n, base in enumerate(self._bases):
            weight = _weight(base, x.dtype).T
            y = (parts[n][0] @ parts[n][1].T).addmm_(x, weight) if n in parts else x @ weight
            outputs.append(y if base.bias is None else y.add_(base.bias))
        return outputs

    def narrow_backward(self, grads: Sequence[Tensor]) -> Tensor | None:
        if not self._places:
            return None
        parts = [grads[n] @ up for n, up in zip(self._places, self._ups, strict=True)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).mul_(self._scales)

    def input_grad(self, grads: Sequence[Tensor], narrow_grad: Tensor | None) -> Tensor:
        total = None if narrow_grad is None else narrow_grad @ self._down
        for base, grad in zip(self._bases, grads, strict=True):
            weight = _weight(base, grad.dtype)
            total = grad @ weight if total is None else total.addmm_(grad, weight)
        assert total is not None
        return total

    def parameter_grads(
        self, x: Tensor, narrow: Tensor | None, grads: Sequence[Tensor], narrow_grad: Tensor | None
    ) -> list[Tensor]:
        """In the order of `parameters`."""
        if narrow is None or narrow_grad is None:
            return []
        ups = [
            _product32(grads[n].T, part)
            for n, part in zip(self._places, narrow.split(self._ranks, 1), strict=True)
        ]
        return [*_product32(narrow_grad.T, x).split(self._ranks), *ups]

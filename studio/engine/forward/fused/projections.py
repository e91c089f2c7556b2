"""Frozen linear layers with LoRA that read the same input, forward and backward without autograd.

With x [tokens, inputs], W [outputs, inputs], A [rank, inputs], B [outputs, rank] and LoRA's scaling s:

    forward     h = x (sA)ᵀ          y = x Wᵀ + h Bᵀ + bias
    backward    dh = dy B            dx = dy W + dh (sA)
                dA = s dhᵀ x         dB = dyᵀ h

h [tokens, rank] is called `low_rank`, dy `grad` and dh `low_rank_grad`.
"""

from collections.abc import Sequence

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from studio.engine import compat
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.kernels.products import Scaled, Update, fp8_scale

# By name, so that bitsandbytes is imported only for a model that uses it.
_QUANTIZED_LAYERS = ("Linear4bit", "Linear8bit")
# Up to here, a product's time is that of launching it and reading its weight.
FEW_TOKENS = 32
_FP8_ALIGNMENT = 16  # of both sides of a matrix, for cuBLAS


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


def _is_followed_by(a: Tensor, b: Tensor) -> bool:
    same_storage = a.untyped_storage() is b.untyped_storage()
    adjacent = a.storage_offset() + a.numel() == b.storage_offset()
    return same_storage and adjacent and a.is_contiguous() and b.is_contiguous()


def _update(low_rank: Tensor | None, factor: Tensor) -> Update | None:
    return None if low_rank is None else Update(low_rank, factor)


def _matmul_to_fp32(a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return (a @ b).float()


class WorkingCopies:
    """sA and B of a block's adapters in the compute dtype, brought up to date by a few launches for them all."""

    def __init__(self) -> None:
        self._a_parameters: list[Tensor] = []
        self._b_parameters: list[Tensor] = []
        self._scalings: list[float] = []
        self._scaled_as: list[Tensor] = []
        self._bs: list[Tensor] = []

    def add(self, lora_a: Tensor, lora_b: Tensor, scaling: float, scaled_a: Tensor, b: Tensor) -> None:
        self._a_parameters.append(lora_a)
        self._b_parameters.append(lora_b)
        self._scalings.append(scaling)
        self._scaled_as.append(scaled_a)
        self._bs.append(b)

    @torch.no_grad()
    def refresh(self) -> None:
        if self._scalings:
            compat.copy_(self._scaled_as, compat.scaled(self._a_parameters, self._scalings))
            compat.copy_(self._bs, self._b_parameters)


class Projections:
    """Several layers run as one: their weights and A matrices stacked, their B matrices along a diagonal.

    A product costs the processor about as long to launch as a small one takes the GPU, so fewer is faster.
    """

    def __init__(
        self, layers: Sequence[nn.Module], dtype: torch.dtype, copies: WorkingCopies, ops: Ops
    ) -> None:
        self._ops = ops
        self._bases = [_base(layer) for layer in layers]
        first = self._bases[0]
        self.widths = [base.out_features for base in self._bases]
        self._stacked = self._stack() if all(type(base) is nn.Linear for base in self._bases) else None
        self._four_bits = all(type(base).__name__ == "Linear4bit" for base in self._bases)
        biases: list[Tensor] = [base.bias for base in self._bases if base.bias is not None]
        self.bias = torch.cat(biases).to(dtype) if biases else None
        aligned = all(side % _FP8_ALIGNMENT == 0 for side in (first.in_features, sum(self.widths)))
        self._fp8 = ops.fp8 and aligned
        self._fp8_scale: Tensor | None = None

        adapters = {
            number: parts
            for number, layer in enumerate(layers)
            if isinstance(layer, LoraLayer)
            for parts in compat.acting_lora_parts(layer)
        }
        self.parameters = [adapter[0] for adapter in adapters.values()]
        self.ranks = [len(lora_a) for lora_a in self.parameters]
        self.parameters += [adapter[1] for adapter in adapters.values()]
        self.scalings = [adapter[2] for adapter in adapters.values()]
        rank = sum(self.ranks)
        self.scaled_a = torch.zeros(rank, first.in_features, dtype=dtype, device=first.weight.device)
        self.b = self.scaled_a.new_zeros(sum(self.widths), rank)
        self._a_t = self.scaled_a.T
        self._b_t = self.b.T
        self._row_scalings = self.scaled_a.new_empty(rank, 1, dtype=torch.float32)
        self._b_places = []  # as `as_strided` takes them
        start = 0
        for number, (lora_a, lora_b, scaling) in adapters.items():
            rows = slice(start, start + len(lora_a))
            place = (lora_b.shape, (rank, 1), sum(self.widths[:number]) * rank + start)
            copies.add(lora_a, lora_b, scaling, self.scaled_a[rows], self.b.as_strided(*place))
            self._row_scalings[rows] = scaling
            self._b_places.append(place)
            start = rows.stop

    def _stack(self) -> Tensor:
        """The layers keep working, on views of the stack, so no weight is held twice."""
        weights = [base.weight.detach() for base in self._bases]
        first = weights[0]
        if len(weights) == 1:
            return first
        if all(map(_is_followed_by, weights, weights[1:])):  # Another network on this base has stacked them.
            return first.as_strided((sum(self.widths), first.shape[1]), first.stride())
        stacked = torch.cat(weights)
        for base, view in zip(self._bases, stacked.split(self.widths), strict=True):
            base.weight.data = view
        return stacked

    def _weight(self) -> Tensor:
        """W. Quantized layers are dequantized for each use."""
        if self._stacked is not None:
            return self._stacked
        from studio.engine.model.low_bit import dense_weight

        stacked = self.scaled_a.new_empty(sum(self.widths), self.scaled_a.shape[1])
        for base, view in zip(self._bases, stacked.split_with_sizes(self.widths), strict=True):
            if type(base) is nn.Linear:  # A checkpoint can leave its most sensitive layers in 16 bits.
                view.copy_(base.weight)
            else:
                dense_weight(base, view)
        return stacked

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """y + residual, where no gradient is wanted. A few tokens would gain nothing from FP8."""
        if len(x) > FEW_TOKENS:
            return self.forward(x, self.low_rank(x), residual)
        if self._four_bits and x.is_cuda:
            from studio.engine.model.low_bit import packed_product

            update = _update(self.low_rank(x), self._b_t)
            return self._ops.finish_(Scaled(packed_product(self._bases, x)), update, self.bias, residual)
        return self._ops.linear_of_few(x, self._weight(), self.scaled_a, self.b, self.bias, residual)

    def frozen(self, x: Tensor | Scaled, *, backward: bool = False) -> Scaled:
        """x Wᵀ, or going `backward`, x W."""
        weight = self._weight()
        matrix = weight if backward else weight.T
        if isinstance(x, Tensor):
            if not self._fp8:
                return Scaled(x.mm(matrix))
            x = self._ops.quantize(x)
        # Not sooner: a weight that is streamed is on the device only in its turn.
        if self._fp8_scale is None:
            self._fp8_scale = fp8_scale(torch.linalg.vector_norm(weight, torch.inf))
        return self._ops.fp8_product(x, matrix, self._fp8_scale)

    def low_rank(self, x: Tensor) -> Tensor | None:
        """h, or None without adapters."""
        return x.mm(self._a_t) if self.ranks else None

    def forward(self, x: Tensor | Scaled, low_rank: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """y + residual"""
        update = _update(low_rank, self._b_t)
        if self._fp8 or isinstance(x, Scaled):
            return self._ops.finish_(self.frozen(x), update, self.bias, residual)
        return self._ops.linear(x, self._weight().T, update, self.bias, residual)

    def low_rank_grad(self, grad: Tensor) -> Tensor | None:
        """dh"""
        return grad.mm(self.b) if self.ranks else None

    def input_grad(self, grad: Tensor | Scaled, low_rank_grad: Tensor | None) -> Tensor:
        """dx"""
        update = _update(low_rank_grad, self.scaled_a)
        if self._fp8 or isinstance(grad, Scaled):
            return self._ops.finish_(self.frozen(grad, backward=True), update, None, None)
        return self._ops.linear(grad, self._weight(), update, None, None)

    def a_grads(self, x: Tensor, low_rank_grad: Tensor) -> Sequence[Tensor]:
        grads = _matmul_to_fp32(low_rank_grad.T, x).mul_(self._row_scalings)
        return [grads] if len(self.ranks) == 1 else grads.split_with_sizes(self.ranks)

    def b_grads(self, grad: Tensor, low_rank: Tensor) -> Sequence[Tensor]:
        grads = _matmul_to_fp32(grad.T, low_rank)
        return [grads] if len(self.widths) == 1 else [grads.as_strided(*place) for place in self._b_places]

    def parameter_grads(
        self, x: Tensor, low_rank: Tensor | None, grad: Tensor, low_rank_grad: Tensor | None
    ) -> list[Tensor]:
        """Each dA and then each dB, in fp32: the order of `parameters`."""
        if low_rank is None or low_rank_grad is None:
            return []
        return [*self.a_grads(x, low_rank_grad), *self.b_grads(grad, low_rank)]

"""Products with a frozen matrix, and what is added to them, in plain torch.

In FP8 both factors are rounded to e4m3: 3 bits of mantissa, and numbers up to 448. Each token's row has a scale of its
own, so that no example affects another. The matrix has one scale, so that it is the same matrix in both directions.
Scales are powers of two, and add no rounding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from studio.engine import compat

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0
SMALLEST_SCALE = 2.0**-100  # for a row of zeros


class Scaled(NamedTuple):
    """Stands for values * scales[:, None]."""

    values: Tensor  # [tokens, width]
    scales: Tensor | None = None  # [tokens], in fp32


class Update(NamedTuple):
    """An adapter's part of a product: low_rank @ factor."""

    low_rank: Tensor  # [tokens, rank]
    factor: Tensor  # [rank, width]


def fp8_scale(largest: Tensor) -> Tensor:
    """The least power of two that brings this magnitude within FP8's range."""
    return (largest.float() / FP8_LARGEST).clamp_(min=SMALLEST_SCALE).log2_().ceil_().exp2_()


class ProductOps:
    def linear(
        self, x: Tensor, matrix: Tensor, update: Update | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """y = x @ matrix + update + bias + residual. The large product adds itself to the small one as it goes."""
        y = x.mm(matrix) if update is None else torch.mm(*update).addmm_(x, matrix)
        return _plus_(y, bias, residual)

    def linear_of_few(
        self, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """y = x Wᵀ + (x Aᵀ) Bᵀ + bias + residual, for a few tokens. The rank may be 0."""
        return self.linear(x, weight.T, Update(x.mm(a.T), b.T) if len(a) else None, bias, residual)

    def finish_(
        self, product: Scaled, update: Update | None, bias: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        """y = product + update + bias + residual"""
        y = product.values if product.scales is None else product.values.mul_(product.scales[:, None])
        return _plus_(y if update is None else y.addmm_(*update), bias, residual)

    def quantize(self, x: Tensor) -> Scaled:
        scales = fp8_scale(torch.linalg.vector_norm(x, torch.inf, dim=1))
        return Scaled((x / scales[:, None].to(x.dtype)).to(FP8), scales)

    def quantize_matrix(self, matrix: Tensor, scale: Tensor) -> Tensor:
        """matrix / scale in FP8, column after column, which is how the card reads it."""
        return (matrix / scale).to(FP8).T.contiguous().T

    def fp8_product(self, x: Scaled, matrix: Tensor, scale: Tensor) -> Scaled:
        """x @ matrix. The rows' scales are left to the next step, since cuBLAS is fastest without them."""
        rounded = self.quantize_matrix(matrix, scale)
        if matrix.is_cuda:
            return Scaled(compat.fp8_matmul(x.values, rounded, scale, matrix.dtype), x.scales)
        return Scaled(x.values.to(matrix.dtype).mm(rounded.to(matrix.dtype)).mul_(scale), x.scales)


def _plus_(y: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            y.add_(term)
    return y

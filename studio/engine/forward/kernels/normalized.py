"""`Ops.normalize` as a step that autograd can differentiate."""

from typing import Any

import torch
from torch import Tensor

from studio.engine.forward.kernels.ops import Norm, Ops, Rope


def normalized(ops: Ops, x: Tensor, norm: Norm | None, rope: Rope | None = None) -> Tensor:
    """The result is never a view of x, so it doesn't keep alive a larger tensor that x is a part of."""
    return x.contiguous() if norm is None and rope is None else _Normalize.apply(ops, x, norm, rope)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, x: Tensor, norm: Norm | None, rope: Rope | None) -> Tensor:
        ctx.step = (ops, norm, rope)
        ctx.save_for_backward(x if norm else None)
        return ops.normalize(x, norm, rope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops, norm, rope = ctx.step
        return None, ops.normalize_backward(grad.contiguous(), *ctx.saved_tensors, norm, rope), None, None

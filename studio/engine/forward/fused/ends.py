"""The two ends that every sublayer shares, each one autograd function. A family supplies what lies between.

    x ─┬─ Entry: norm, projections ─ ... ─ Exit: gated product, projection, norm ─ + ─ y
       └───────────────────────────────────────────────────────────────────────────┘

They keep only what is dear to recompute: the norms' outputs and the gated product are not kept. Each step's own
derivative is given in `ops` and `projections`; the functions here chain them. Below, dz is the gradient of z, and
f' takes the gradient of f's output to that of its input.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from studio.engine.forward.fused.projections import Projections
from studio.engine.forward.kernels.ops import Norm, Ops
from studio.engine.forward.kernels.products import Scaled

if TYPE_CHECKING:

    class _Context(FunctionCtx):
        entry: Entry
        exit: Exit
        saved_tensors: tuple[Tensor, ...]
        needs_input_grad: tuple[bool, ...]


@dataclass(frozen=True)
class Entry:
    """x [tokens, width] to h [tokens, the projections' widths together].

        forward     h = projections(norm(x))
        backward    dx = norm'(projections'(dh)) + residual_grad

    It also hands x on, so that x's gradient from the residual path is added in the norm's own pass.
    """

    ops: Ops
    norm: Norm | None
    projections: Projections

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.is_grad_enabled():
            return x, self.projections(self.normed(x))
        return _Entry.apply(self, x, *self.projections.parameters)

    def normed(self, x: Tensor) -> Tensor:
        return self.ops.normalize(x, self.norm) if self.norm else x

    def x_grad(
        self, x: Tensor, grad: Tensor | Scaled, low_rank_grad: Tensor | None, residual_grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """norm(x), which was not kept, and dx."""
        normed_grad = self.projections.input_grad(grad, low_rank_grad)
        if self.norm:
            return self.ops.prenorm_backward_(normed_grad, x, self.norm, residual_grad.contiguous())
        return x, normed_grad.add_(residual_grad)


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, entry: Entry, x: Tensor, *_parameters: Tensor) -> tuple[Tensor, Tensor]:
        normed = entry.normed(x)
        low_rank = entry.projections.low_rank(normed)
        ctx.entry = entry
        ctx.save_for_backward(x, low_rank)  # type: ignore[arg-type]
        return x, entry.projections.forward(normed, low_rank)

    @staticmethod
    def backward(ctx: _Context, residual_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        entry = ctx.entry
        projections = entry.projections
        x, low_rank = ctx.saved_tensors
        low_rank_grad = projections.low_rank_grad(grad)
        if not ctx.needs_input_grad[1]:  # The first block's x comes from frozen embeddings.
            return None, None, *projections.parameter_grads(entry.normed(x), low_rank, grad, low_rank_grad)
        normed, x_grad = entry.x_grad(x, grad, low_rank_grad, residual_grad)
        return None, x_grad, *projections.parameter_grads(normed, low_rank, grad, low_rank_grad)


@dataclass(frozen=True)
class Exit:
    """The residual x and h to y [tokens, width]. With `gated`, h is gate and up, and is overwritten going back.

    forward     y = x + norm(projection(glu(h)))
    backward    dh = glu'(projection'(norm'(dy)))
    """

    ops: Ops
    projection: Projections
    norm: Norm | None
    gated: bool = False
    gelu: bool = False

    def __call__(self, x: Tensor | None, h: Tensor, *, wanted: bool = True) -> Tensor:
        """If y is not `wanted`, only what the backward pass needs is computed."""
        if torch.is_grad_enabled():
            return _Exit.apply(self, wanted, x, h, *self.projection.parameters)
        gated = self.ops.glu(h, self.gelu) if self.gated else h
        return self._normed(x, self.projection(gated)) if self.norm else self.projection(gated, x)

    def result(
        self, x: Tensor | None, gated: Tensor | Scaled, low_rank: Tensor | None, wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        """y, and the norm's input if there is a norm."""
        if self.norm:
            projected = self.projection.forward(gated, low_rank)
            return self._normed(x, projected), projected
        if wanted or x is None:
            return self.projection.forward(gated, low_rank, x), None
        return torch.empty_like(x), None

    def projected_grad(self, grad: Tensor, projected: Tensor | None) -> Tensor:
        grad = grad.contiguous()
        return self.ops.normalize_backward(grad, projected, self.norm) if self.norm else grad

    def _normed(self, x: Tensor | None, projected: Tensor) -> Tensor:
        y = self.ops.normalize(projected, self.norm)
        return y if x is None else y.add_(x)


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, exit: Exit, wanted: bool, x: Tensor | None, h: Tensor, *_parameters: Tensor
    ) -> Tensor:
        gated = exit.ops.glu(h, exit.gelu) if exit.gated else h
        low_rank = exit.projection.low_rank(gated)
        ctx.exit = exit
        y, projected = exit.result(x, gated, low_rank, wanted)
        ctx.save_for_backward(h, low_rank, projected)  # type: ignore[arg-type]
        return y

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        exit = ctx.exit
        projection = exit.projection
        h, low_rank, projected = ctx.saved_tensors
        x_grad = grad if ctx.needs_input_grad[2] else None
        grad = exit.projected_grad(grad, projected)
        low_rank_grad = projection.low_rank_grad(grad)
        h_grad = projection.input_grad(grad, low_rank_grad)
        gated = h
        if exit.gated:
            gated, h_grad = exit.ops.glu_backward_(h_grad, h.detach(), exit.gelu)
        return None, None, x_grad, h_grad, *projection.parameter_grads(gated, low_rank, grad, low_rank_grad)

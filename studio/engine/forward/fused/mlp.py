"""A gated MLP. Where one kernel can take its middle, with the adapters there, the two ends become one function."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from studio.engine.forward.fused.ends import Entry, Exit
from studio.engine.forward.fused.projections import FEW_TOKENS
from studio.engine.forward.kernels.ops import AdaptedGlu
from studio.engine.forward.kernels.products import Scaled

if TYPE_CHECKING:

    class _Context(FunctionCtx):
        steps: tuple[Entry, AdaptedGlu, Exit]
        saved_tensors: tuple[Tensor, ...]


class Mlp:
    """y = exit(*entry(x)), where `exit` is gated."""

    def __init__(self, entry: Entry, exit: Exit) -> None:
        self._entry = entry
        self._exit = exit
        self.parameters = [*entry.projections.parameters, *exit.projection.parameters]
        gate_up = entry.projections
        down = exit.projection
        self._middle = None
        if len(down.ranks) == 1 and gate_up.ranks == 2 * down.ranks and gate_up.bias is None:
            self._middle = entry.ops.adapted_glu(gate_up.b, down.scaled_a, down.scalings[0], exit.gelu)

    def __call__(self, x: Tensor, *, wanted: bool = True) -> Tensor:
        """If y is not `wanted`, only what the backward pass needs is computed."""
        if not self._middle or (len(x) <= FEW_TOKENS and not torch.is_grad_enabled()):
            return self._exit(*self._entry(x), wanted=wanted)
        return _Mlp.apply((self._entry, self._middle, self._exit), wanted, x, *self.parameters)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, steps: tuple[Entry, AdaptedGlu, Exit], wanted: bool, x: Tensor, *_parameters: Tensor
    ) -> Tensor:
        entry, middle, exit = ctx.steps = steps
        normed = entry.normed(x)
        low_rank = entry.projections.low_rank(normed)
        assert low_rank is not None
        gate_up = entry.projections.frozen(normed)
        del normed
        gated, down_low_rank = middle.forward(gate_up, low_rank)
        y, projected = exit.result(x, gated, down_low_rank, wanted)
        ctx.save_for_backward(x, low_rank, down_low_rank, projected, *gate_up)  # type: ignore[arg-type]
        return y

    @staticmethod
    def backward(ctx: _Context, residual_grad: Tensor) -> tuple[Tensor | None, ...]:
        entry, middle, exit = ctx.steps
        x, low_rank, down_low_rank, projected, *gate_up = ctx.saved_tensors
        down = exit.projection
        grad = exit.projected_grad(residual_grad, projected)
        down_low_rank_grad = down.low_rank_grad(grad)
        assert down_low_rank_grad is not None
        down_b_grads = down.b_grads(grad, down_low_rank)
        gate_up_grad, low_rank_grad, (*b_grads, down_a_grad) = middle.backward_(
            down.frozen(grad, backward=True), down_low_rank_grad, Scaled(*gate_up), low_rank
        )
        normed, x_grad = entry.x_grad(x, gate_up_grad, low_rank_grad, residual_grad)
        a_grads = entry.projections.a_grads(normed, low_rank_grad)
        return None, None, x_grad, *a_grads, *b_grads, down_a_grad, *down_b_grads

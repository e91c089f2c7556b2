"""The two layers of a block's routed experts and the activation between them, forward and backward without autograd.

For a token x, and each of its experts e with the router's weight w:

    z = x·U_eᵀ + s (x·A_eᵀ)·B_eᵀ + u_e
    h = activation(z) · w
    y = Σ_e  h·D_eᵀ + s (h·A'_eᵀ)·B'_eᵀ + w d_e

PEFT would form U + s B·A for all the experts in each pass, and a gradient of that size. Here only z is kept for each
row. One autograd function serves all of it, since a mixture's speed is bound by the processor's work for each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from studio.engine.model.recomputing import is_checkpointed
from studio.engine.model.routing import Per, Routing, Stack

Adapter = tuple[Tensor, Tensor, float]  # A [experts, rank, inputs], B [experts, outputs, rank] and s


class Activation(Protocol):
    def forward(self, inner: Tensor, weights: Tensor) -> Tensor:
        """h, from z and w [rows, 1]."""

    def backward(self, grad: Tensor, inner: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """h, which was not kept, and the gradients of z and w. It may overwrite `grad` and `inner`."""


@dataclass(frozen=True)
class Layer:
    """One of the two, with the equations of `fused/projections.py` for each expert."""

    routing: Routing
    stack: Stack
    bias: Tensor | None  # [experts, outputs]
    adapters: Sequence[Adapter]
    reads: Per
    writes: Per

    @property
    def parameters(self) -> list[Stack | None]:
        return [self.stack, self.bias, *(factor for adapter in self.adapters for factor in adapter[:2])]

    def low_ranks(self, x: Tensor) -> list[Tensor]:
        return [self.routing.shrink(x, a, self.reads, scaling) for a, _, scaling in self.adapters]

    def forward(self, x: Tensor, low_ranks: Sequence[Tensor], share: Tensor | None) -> Tensor:
        """`share` [rows, 1] scales the bias."""
        routing = self.routing
        y = routing.write(
            routing.multiply(routing.read(x, self.reads), self.stack, backward=False), self.writes
        )
        for low_rank, (_, b, _) in zip(low_ranks, self.adapters, strict=True):
            routing.expand_onto(y, low_rank, b.mT, self.writes)
        if self.bias is not None:
            routing.expand_onto(y, self._or_ones(share, y), self.bias[:, None], self.writes)
        return y

    def low_rank_grads(self, grad: Tensor) -> list[Tensor]:
        return [self.routing.shrink(grad, b.mT, self.writes, scaling) for _, b, scaling in self.adapters]

    def input_grad(self, grad: Tensor, low_rank_grads: Sequence[Tensor]) -> Tensor:
        routing = self.routing
        rows = routing.multiply(routing.read(grad, self.writes), self.stack, backward=True)
        x_grad = routing.write(rows, self.reads)
        for low_rank_grad, (a, _, _) in zip(low_rank_grads, self.adapters, strict=True):
            routing.expand_onto(x_grad, low_rank_grad, a, self.reads)
        return x_grad

    def parameter_grads(
        self,
        x: Tensor,
        low_ranks: Sequence[Tensor],
        grad: Tensor,
        low_rank_grads: Sequence[Tensor],
        share: Tensor | None,
    ) -> list[Tensor | None]:
        """In the order of `parameters`."""
        routing = self.routing
        stack_grad = bias_grad = None
        if isinstance(self.stack, Tensor) and self.stack.requires_grad:
            stack_grad = routing.outer(routing.read(grad, self.writes), routing.read(x, self.reads))
        if self.bias is not None and self.bias.requires_grad:
            bias_grad = routing.factor_grad(self._or_ones(share, grad), grad, self.writes)[:, 0]
        grads = [stack_grad, bias_grad]
        for low_rank, low_rank_grad in zip(low_ranks, low_rank_grads, strict=True):
            grads.append(routing.factor_grad(low_rank_grad, x, self.reads))
            grads.append(routing.factor_grad(low_rank, grad, self.writes).mT)
        return grads

    def _or_ones(self, share: Tensor | None, like: Tensor) -> Tensor:
        return like.new_ones(self.routing.row_count, 1) if share is None else share


@dataclass
class Pass:
    """One pass of some tokens. It holds the few numbers for each row that it would take launches to find again."""

    up: Layer
    activation: Activation
    down: Layer
    ends_block: bool = False  # Nothing after it saves a tensor.
    _weights: Tensor = field(init=False)  # w [rows, 1]
    _up_low_ranks: list[Tensor] = field(default_factory=list)
    _down_low_ranks: list[Tensor] = field(default_factory=list)

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        """y, from x [tokens, width] and w [tokens, active]."""
        if not torch.is_grad_enabled():
            return self._output(self._inner(x), weights)
        # A checkpointed block runs again only until its last tensor is saved. So saving early spares it the second
        # layer, and saving no z spares it the routing too: `backward` finds z from what is held here.
        inner = None if self.ends_block and is_checkpointed() else self._inner(x)
        zeros = _Backward.apply(self, inner, x, weights, *self.up.parameters, *self.down.parameters)
        if inner is None:
            inner = self._inner(x)
        return self._output(inner, weights).add_(zeros)

    @torch.no_grad()
    def _inner(self, x: Tensor) -> Tensor:
        self._up_low_ranks = self._up_low_ranks or self.up.low_ranks(x)
        return self.up.forward(x, self._up_low_ranks, None)

    @torch.no_grad()
    def _output(self, inner: Tensor, weights: Tensor) -> Tensor:
        self._weights = self.up.routing.by_row(weights).to(inner.dtype)
        hidden = self.activation.forward(inner, self._weights)
        self._down_low_ranks = self.down.low_ranks(hidden)
        return self.down.forward(hidden, self._down_low_ranks, self._weights)

    def backward(self, grad: Tensor, x: Tensor, inner: Tensor | None) -> list[Tensor | None]:
        """The gradients of x, w and each layer's parameters."""
        up = self.up
        down = self.down
        routing = up.routing
        inner = self._inner(x) if inner is None else inner.detach()
        weights = self._weights

        low_rank_grads = down.low_rank_grads(grad)
        hidden_grad = down.input_grad(grad, low_rank_grads)
        hidden, inner_grad, weights_grad = self.activation.backward(hidden_grad, inner, weights)
        down_grads = down.parameter_grads(hidden, self._down_low_ranks, grad, low_rank_grads, weights)
        del inner, hidden, hidden_grad
        if down.bias is not None:
            weights_grad += routing.shrink(grad, down.bias[:, None], down.writes)

        low_rank_grads = up.low_rank_grads(inner_grad)
        up_grads = up.parameter_grads(x, self._up_low_ranks, inner_grad, low_rank_grads, None)
        x_grad = up.input_grad(inner_grad, low_rank_grads)
        return [x_grad, routing.by_token(weights_grad).squeeze(2), *up_grads, *down_grads]


class _Backward(torch.autograd.Function):
    """Gives zeros to add to y, and so receives y's gradient."""

    @staticmethod
    def forward(
        ctx: Any, one: Pass, inner: Tensor | None, x: Tensor, *_weights_and_parameters: object
    ) -> Tensor:
        ctx.one = one
        ctx.save_for_backward(x, inner)
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, inner = ctx.saved_tensors  # This may run the block again, which needs its own autocast.
        with torch.autocast(grad.device.type, enabled=False):
            grads = ctx.one.backward(grad, x, inner)
        del ctx.one  # The graph can outlive this, into the next micro-batch.
        return None, None, *grads

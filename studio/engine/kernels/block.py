"""A Llama-style block as two autograd functions, one on each side of attention.

They keep only what is dear to recompute: the norms' outputs and the gated product are not kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from studio.engine import attention
from studio.engine.batches import Layout
from studio.engine.kernels.ops import Ops
from studio.engine.kernels.projections import Projections


def linear_layers(layer: Any) -> list[list[Any]]:
    """The block's linear layers, grouped by the input that they read."""
    attn, mlp = layer.self_attn, layer.mlp
    return [
        [attn.q_proj, attn.k_proj, attn.v_proj],
        [attn.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


def _norm(module: Any) -> tuple[Tensor, float]:
    return module.weight, module.variance_epsilon


class Block:
    def __init__(self, layer: Any, ops: Ops, dtype: torch.dtype) -> None:
        attn = layer.self_attn
        self.ops = ops
        self.groups = [Projections(layers, dtype) for layers in linear_layers(layer)]
        self.qkv, self.out, self.gate_up, self.down = self.groups
        self.first_norm, self.second_norm = (
            _norm(layer.input_layernorm),
            _norm(layer.post_attention_layernorm),
        )
        self.head_norms = [_norm(attn.q_norm), _norm(attn.k_norm)] if hasattr(attn, "q_norm") else []
        self.head_size, self.scale = attn.head_dim, attn.scaling
        mistral_window = attn.config.sliding_window if attn.config.model_type == "mistral" else None
        self.window = getattr(attn, "sliding_window", mistral_window)
        self.replaying = False  # Gradient checkpointing is rebuilding what the backward pass needs.

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Layout, picks: Tensor | None) -> Tensor:
        """`picks` are the only rows whose output is wanted."""
        x, q, k, v = _BeforeAttention.apply(self, x, cos, sin, *self.qkv.parameters)
        mixed = attention.attend(q, k, v, layout, self.scale, self.window).flatten(1)
        if picks is not None:
            x, mixed = x.index_select(0, picks), mixed.index_select(0, picks)
        parameters = [*self.out.parameters, *self.gate_up.parameters, *self.down.parameters]
        return _AfterAttention.apply(self, x, mixed, *parameters)


class _BeforeAttention(torch.autograd.Function):
    """Also hands `x` on, so that its gradient from the residual path is added in the norm's own pass."""

    @staticmethod
    def forward(
        ctx: Any, block: Block, x: Tensor, cos: Tensor, sin: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ops = block.ops
        normed = ops.rms_norm(x, *block.first_norm)
        narrow = block.qkv.narrow(normed)
        q, k, v = (t.view(len(x), -1, block.head_size) for t in block.qkv.forward(normed, narrow))
        ctx.block = block
        ctx.save_for_backward(x, cos, sin, narrow, *((q, k) if block.head_norms else ()))
        if block.head_norms:
            q, k = (ops.rms_norm(t, *norm) for t, norm in zip((q, k), block.head_norms, strict=True))
        ops.rotate_(q, cos, sin, 1.0)
        ops.rotate_(k, cos, sin, 1.0)
        return x, q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, residual: Tensor, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        block, ops = ctx.block, ctx.block.ops
        x, cos, sin, narrow, *unnormed = ctx.saved_tensors
        grads = [grad.contiguous() for grad in incoming]
        for n in range(2):
            ops.rotate_(grads[n], cos, sin, -1.0)
            if unnormed:
                grads[n] = ops.rms_norm_backward_(grads[n], unnormed[n], *block.head_norms[n], None)
        grads = [grad.flatten(1) for grad in grads]
        narrow_grad = block.qkv.narrow_backward(grads)
        found = block.qkv.parameter_grads(ops.rms_norm(x, *block.first_norm), narrow, grads, narrow_grad)
        grad = None
        if ctx.needs_input_grad[1]:
            grad = block.qkv.input_grad(grads, narrow_grad)
            grad = ops.rms_norm_backward_(grad, x, *block.first_norm, residual.contiguous())
        return None, grad, None, None, *found


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, x: Tensor, mixed: Tensor, *_: Tensor) -> Tensor:
        narrow_out = block.out.narrow(mixed)
        x = block.out.forward(mixed, narrow_out)[0].add_(x)
        normed = block.ops.rms_norm(x, *block.second_norm)
        narrow_in = block.gate_up.narrow(normed)
        gate, up = block.gate_up.forward(normed, narrow_in)
        gated = block.ops.swiglu(gate, up)
        narrow_down = block.down.narrow(gated)
        ctx.block = block
        ctx.save_for_backward(mixed, x, gate, up, narrow_out, narrow_in, narrow_down)
        if block.replaying:  # Only the saved tensors are wanted, so the last product is left out.
            return torch.empty_like(x)
        return block.down.forward(gated, narrow_down)[0].add_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, ops = ctx.block, ctx.block.ops
        mixed, x, gate, up, narrow_out, narrow_in, narrow_down = ctx.saved_tensors
        grad = grad.contiguous()

        narrow_grad = block.down.narrow_backward([grad])
        gated = block.down.input_grad([grad], narrow_grad)
        ops.swiglu_backward_(gated, gate, up)
        of_down = block.down.parameter_grads(gated, narrow_down, [grad], narrow_grad)
        del gated

        grads = [gate, up]
        narrow_grad = block.gate_up.narrow_backward(grads)
        of_gate_up = block.gate_up.parameter_grads(
            ops.rms_norm(x, *block.second_norm), narrow_in, grads, narrow_grad
        )
        grad = ops.rms_norm_backward_(
            block.gate_up.input_grad(grads, narrow_grad), x, *block.second_norm, grad
        )

        narrow_grad = block.out.narrow_backward([grad])
        of_out = block.out.parameter_grads(mixed, narrow_out, [grad], narrow_grad)
        return None, grad, block.out.input_grad([grad], narrow_grad), *of_out, *of_gate_up, *of_down

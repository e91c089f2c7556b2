"""A Llama-style block as two autograd functions, one on each side of attention.

They keep only what is dear to recompute: the norms' outputs and the gated product are not kept.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from studio.engine.forward import attention
from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.kernels.projections import Projections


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
        self.qkv, self.out, self.gate_up, self.down = (Projections(g, dtype) for g in linear_layers(layer))
        self.first_norm, self.second_norm = (
            _norm(layer.input_layernorm),
            _norm(layer.post_attention_layernorm),
        )
        self.head_norms = [_norm(attn.q_norm), _norm(attn.k_norm)] if hasattr(attn, "q_norm") else []
        self.head_size, self.scale = attn.head_dim, attn.scaling
        mistral_window = attn.config.sliding_window if attn.config.model_type == "mistral" else None
        self.window = getattr(attn, "sliding_window", mistral_window)
        self.replaying = False  # Gradient checkpointing is rebuilding what the backward pass needs.

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing, picks: Tensor | None) -> Tensor:
        """`picks` are the only rows whose output is wanted."""
        x, q, k, v = _BeforeAttention.apply(self, x, cos, sin, *self.qkv.parameters)
        mixed = attention.attend(q, k, v, packing, self.scale, self.window).flatten(1)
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
        ops, counts = block.ops, [width // block.head_size for width in block.qkv.widths]
        normed = ops.rms_norm(x, *block.first_norm)
        narrow = block.qkv.narrow(normed)
        heads = block.qkv.forward(normed, narrow).view(len(x), -1, block.head_size)
        parts, unnormed = heads.split_with_sizes(counts, 1), []
        for part, norm in zip(parts, block.head_norms, strict=False):
            unnormed.append(part.clone(memory_format=torch.contiguous_format))
            part.copy_(ops.rms_norm(unnormed[-1], *norm))
        ops.rotate_(heads[:, : -counts[2]], cos, sin, 1.0)
        ctx.block = block
        ctx.save_for_backward(x, cos, sin, narrow, *unnormed)
        return x, *parts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, residual: Tensor, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        block, ops = ctx.block, ctx.block.ops
        x, cos, sin, narrow, *unnormed = ctx.saved_tensors
        heads, counts = torch.cat(incoming, 1), [part.shape[1] for part in incoming]
        ops.rotate_(heads[:, : -counts[2]], cos, sin, -1.0)
        for part, before, norm in zip(
            heads.split_with_sizes(counts, 1), unnormed, block.head_norms, strict=False
        ):
            part.copy_(ops.rms_norm_backward_(part.contiguous(), before, *norm, None))
        grad = heads.flatten(1)
        narrow_grad = block.qkv.narrow_backward(grad)
        found = block.qkv.parameter_grads(ops.rms_norm(x, *block.first_norm), narrow, grad, narrow_grad)
        if not ctx.needs_input_grad[1]:  # the first block, above frozen embeddings
            return None, None, None, None, *found
        grad = block.qkv.input_grad(grad, narrow_grad)
        return (
            None,
            ops.rms_norm_backward_(grad, x, *block.first_norm, residual.contiguous()),
            None,
            None,
            *found,
        )


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, x: Tensor, mixed: Tensor, *_: Tensor) -> Tensor:
        narrow_out = block.out.narrow(mixed)
        x = block.out.forward(mixed, narrow_out).add_(x)
        normed = block.ops.rms_norm(x, *block.second_norm)
        narrow_in = block.gate_up.narrow(normed)
        gate_up = block.gate_up.forward(normed, narrow_in)
        gated = block.ops.swiglu(gate_up)
        narrow_down = block.down.narrow(gated)
        ctx.block = block
        ctx.save_for_backward(mixed, x, gate_up, narrow_out, narrow_in, narrow_down)
        if block.replaying:  # Only the saved tensors are wanted, so the last product is left out.
            return torch.empty_like(x)
        return block.down.forward(gated, narrow_down).add_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block, ops = ctx.block, ctx.block.ops
        mixed, x, gate_up, narrow_out, narrow_in, narrow_down = ctx.saved_tensors
        grad = grad.contiguous()

        narrow_grad = block.down.narrow_backward(grad)
        gated = block.down.input_grad(grad, narrow_grad)
        ops.swiglu_backward_(gated, gate_up)  # From here on, `gate_up` holds its own gradient.
        of_down = block.down.parameter_grads(gated, narrow_down, grad, narrow_grad)
        del gated

        narrow_grad = block.gate_up.narrow_backward(gate_up)
        of_gate_up = block.gate_up.parameter_grads(
            ops.rms_norm(x, *block.second_norm), narrow_in, gate_up, narrow_grad
        )
        grad = ops.rms_norm_backward_(
            block.gate_up.input_grad(gate_up, narrow_grad), x, *block.second_norm, grad
        )

        narrow_grad = block.out.narrow_backward(grad)
        of_out = block.out.parameter_grads(mixed, narrow_out, grad, narrow_grad)
        return None, grad, block.out.input_grad(grad, narrow_grad), *of_out, *of_gate_up, *of_down

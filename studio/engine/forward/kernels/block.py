"""A Llama-style block as two autograd functions, one on each side of attention.

They keep only what is dear to recompute: the norms' outputs and the gated product are not kept. Each step's own
derivative is given in `ops` and `projections`; the functions here chain them. Below, dz is the gradient of z, and
f' takes the gradient of f's output to that of its input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from studio.engine.forward import attention
from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels.ops import Ops
from studio.engine.forward.kernels.projections import Projections

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

    class _Context(FunctionCtx):
        block: Block
        saved_tensors: tuple[Tensor, ...]
        needs_input_grad: tuple[bool, ...]


def linear_layers(layer: LlamaDecoderLayer) -> list[list[nn.Module]]:
    """The block's linear layers, grouped by the input that they read."""
    attn = layer.self_attn
    mlp = layer.mlp
    return [
        [attn.q_proj, attn.k_proj, attn.v_proj],
        [attn.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


class _Norm(NamedTuple):
    weight: Tensor
    eps: float

    @classmethod
    def of(cls, module: LlamaRMSNorm) -> _Norm:
        return cls(module.weight, module.variance_epsilon)


class Block(nn.Module):
    """A module only so that it takes hooks. The parameters stay the model's."""

    def __init__(self, layer: LlamaDecoderLayer, ops: Ops, dtype: torch.dtype) -> None:
        super().__init__()
        attn = layer.self_attn
        self.ops = ops
        self.qkv, self.out, self.gate_up, self.down = (
            Projections(group, dtype) for group in linear_layers(layer)
        )
        self.attention_norm = _Norm.of(layer.input_layernorm)
        self.mlp_norm = _Norm.of(layer.post_attention_layernorm)
        self.head_norms = [_Norm.of(attn.q_norm), _Norm.of(attn.k_norm)] if hasattr(attn, "q_norm") else []
        self.head_size: int = attn.head_dim
        self.head_counts = [width // self.head_size for width in self.qkv.widths]  # of q, k and v
        self.rotated_heads = sum(self.head_counts[:2])  # q's and k's
        self.scale: float = attn.scaling
        self.recomputing = False  # Gradient checkpointing is rebuilding what the backward pass needs.

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing, window: int | None, picks: Tensor | None
    ) -> Tensor:
        """x is [tokens, width], and so is the result. With `picks`, only those rows of it are computed."""
        x, q, k, v = _BeforeAttention.apply(self, x, cos, sin, *self.qkv.parameters)
        attended = attention.attend(q, k, v, packing, self.scale, window).flatten(1)
        if picks is not None:
            x = x.index_select(0, picks)
            attended = attended.index_select(0, picks)
        parameters = [*self.out.parameters, *self.gate_up.parameters, *self.down.parameters]
        return _AfterAttention.apply(self, x, attended, *parameters)


class _BeforeAttention(torch.autograd.Function):
    """x [tokens, width] to q, k and v, each [tokens, its heads, head size].

        forward     q₀, k₀, v = qkv(norm(x))
                    q, k = rope(head_norm(q₀)), rope(head_norm(k₀))
        backward    dq₀, dk₀ = head_norm'(rope'(dq)), head_norm'(rope'(dk))
                    dx = norm'(qkv'(dq₀, dk₀, dv)) + residual_grad

    It also hands x on, so that x's gradient from the residual path is added in the norm's own pass.
    """

    @staticmethod
    def forward(
        ctx: _Context, block: Block, x: Tensor, cos: Tensor, sin: Tensor, *_parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ops = block.ops
        normed = ops.rms_norm(x, *block.attention_norm)
        low_rank = block.qkv.low_rank(normed)
        heads = block.qkv.forward(normed, low_rank).view(len(x), -1, block.head_size)
        qkv = heads.split_with_sizes(block.head_counts, 1)
        head_norm_inputs = []
        for part, norm in zip(qkv, block.head_norms, strict=False):
            norm_input = part.clone(memory_format=torch.contiguous_format)
            part.copy_(ops.rms_norm(norm_input, *norm))
            head_norm_inputs.append(norm_input)
        ops.rotate_(heads[:, : block.rotated_heads], cos, sin, 1.0)
        ctx.block = block
        ctx.save_for_backward(x, cos, sin, low_rank, *head_norm_inputs)  # type: ignore[arg-type]
        return x, *qkv

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, residual_grad: Tensor, *qkv_grads: Tensor) -> tuple[Tensor | None, ...]:
        block = ctx.block
        ops = block.ops
        x, cos, sin, low_rank, *head_norm_inputs = ctx.saved_tensors

        heads_grad = torch.cat(qkv_grads, 1)
        ops.rotate_(heads_grad[:, : block.rotated_heads], cos, sin, -1.0)
        parts = heads_grad.split_with_sizes(block.head_counts, 1)
        for part, norm_input, norm in zip(parts, head_norm_inputs, block.head_norms, strict=False):
            part.copy_(ops.rms_norm_backward_(part.contiguous(), norm_input, *norm, None))

        grad = heads_grad.flatten(1)
        low_rank_grad = block.qkv.low_rank_grad(grad)
        parameter_grads = block.qkv.parameter_grads(
            ops.rms_norm(x, *block.attention_norm), low_rank, grad, low_rank_grad
        )
        x_grad = None
        if ctx.needs_input_grad[1]:  # The first block's x comes from frozen embeddings.
            grad = block.qkv.input_grad(grad, low_rank_grad)
            x_grad = ops.rms_norm_backward_(grad, x, *block.attention_norm, residual_grad.contiguous())
        return None, x_grad, None, None, *parameter_grads


class _AfterAttention(torch.autograd.Function):
    """x [tokens, width] and attention's output [tokens, heads * head size] to the block's output y [tokens, width].

    forward     r = x + out(attended)
                g = gate_up(norm(r))                       [tokens, 2 * MLP width]
                y = r + down(swiglu(g))
    backward    dg = swiglu'(down'(dy))
                dx = dr = norm'(gate_up'(dg)) + dy
                dattended = out'(dr)
    """

    @staticmethod
    def forward(ctx: _Context, block: Block, x: Tensor, attended: Tensor, *_parameters: Tensor) -> Tensor:
        out_low_rank = block.out.low_rank(attended)
        residual = block.out.forward(attended, out_low_rank).add_(x)
        normed = block.ops.rms_norm(residual, *block.mlp_norm)
        gate_up_low_rank = block.gate_up.low_rank(normed)
        gate_up = block.gate_up.forward(normed, gate_up_low_rank)
        gated = block.ops.swiglu(gate_up)
        down_low_rank = block.down.low_rank(gated)
        ctx.block = block
        ctx.save_for_backward(attended, residual, gate_up, out_low_rank, gate_up_low_rank, down_low_rank)  # type: ignore[arg-type]
        if block.recomputing:  # Only the saved tensors are wanted, so the last product is left out.
            return torch.empty_like(residual)
        return block.down.forward(gated, down_low_rank).add_(residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        block = ctx.block
        ops = block.ops
        attended, residual, gate_up, out_low_rank, gate_up_low_rank, down_low_rank = ctx.saved_tensors
        grad = grad.contiguous()

        low_rank_grad = block.down.low_rank_grad(grad)
        gated_grad = block.down.input_grad(grad, low_rank_grad)
        gated, gate_up_grad = ops.swiglu_backward_(gated_grad, gate_up)
        down_grads = block.down.parameter_grads(gated, down_low_rank, grad, low_rank_grad)
        del gated, gated_grad

        low_rank_grad = block.gate_up.low_rank_grad(gate_up_grad)
        gate_up_grads = block.gate_up.parameter_grads(
            ops.rms_norm(residual, *block.mlp_norm), gate_up_low_rank, gate_up_grad, low_rank_grad
        )
        grad = ops.rms_norm_backward_(
            block.gate_up.input_grad(gate_up_grad, low_rank_grad), residual, *block.mlp_norm, grad
        )

        low_rank_grad = block.out.low_rank_grad(grad)
        out_grads = block.out.parameter_grads(attended, out_low_rank, grad, low_rank_grad)
        attended_grad = block.out.input_grad(grad, low_rank_grad)
        return None, grad, attended_grad, *out_grads, *gate_up_grads, *down_grads

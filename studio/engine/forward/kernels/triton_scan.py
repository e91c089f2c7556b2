"""`RecurrentOps.scan` through the kernels of `triton_chunks`. The states are not kept, but made again."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels import triton_chunks
from studio.engine.forward.kernels.recurrent import RecurrentOps
from studio.engine.forward.sequences import CHUNK, Sequences

# Those of the published models. For Hopper cards, Triton 3.6 compiles narrower products to wrong code.
_KEY_WIDTH = 128
_WIDTHS = (64, 128)
_SPAN = 64  # columns of a state that one program holds
# With one stage, the kernels fit the 99 KiB of shared memory that consumer cards have.
_OPTIONS = {"num_warps": 4, "num_stages": 1}
_CHUNK_BACKWARD_OPTIONS = {"num_warps": 8, "num_stages": 1}

_CHECKED_LENGTHS = [3 * CHUNK + 5, 7, 2 * CHUNK]
_TOLERANCE = 0.03


def takes(k: Tensor, v: Tensor) -> bool:
    """fp16 has too little range for the states."""
    return v.dtype == torch.bfloat16 and k.shape[2] == _KEY_WIDTH and v.shape[2] in _WIDTHS


def scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, sequences: Sequences) -> Tensor:
    _check(k.shape[1:], v.shape[1:], beta is not None, v.device)
    if v.stride()[1:] != (v.shape[2], 1):
        v = v.contiguous()
    beta = None if beta is None else beta.float().contiguous()
    return _Scan.apply(q.contiguous(), k.contiguous(), v, g.float().contiguous(), beta, sequences)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, sequences: Sequences
    ) -> Tensor:
        heads = v.shape[1]
        chunks = len(sequences.chunk_bounds) - 1
        inverses = None
        if beta is not None:
            inverses = v.new_empty(chunks, heads, CHUNK, CHUNK)
            triton_chunks.invert[(chunks, heads)](
                k, g, beta, inverses, sequences.chunk_bounds, heads, *k.shape[1:], **_OPTIONS
            )
        ctx.save_for_backward(q, k, v, g, beta, inverses)
        ctx.sequences = sequences
        y = v.new_empty(v.shape)
        _follow(triton_chunks.forward, (q, k, v, g, beta, inverses, y, None), sequences, k, v, v.stride(0))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, inverses = ctx.saved_tensors
        sequences = ctx.sequences
        grad = grad.contiguous()
        tokens, heads, width = v.shape
        _, key_heads, key_width = k.shape
        chunks = len(sequences.chunk_bounds) - 1

        states, state_grads = v.new_empty(2, chunks, heads, key_width, width)
        u = torch.empty_like(grad)
        r_grad = torch.empty_like(grad)
        _follow(triton_chunks.forward, (q, k, v, g, beta, inverses, u, states), sequences, k, v, v.stride(0))
        _follow(
            triton_chunks.state_backward,
            (q, k, g, beta, inverses, grad, r_grad, state_grads),
            sequences,
            k,
            v,
        )

        qk_grads = q.new_empty(2, tokens, key_heads, heads // key_heads, key_width)
        g_grad = torch.empty_like(g)
        beta_grad = None if beta is None else torch.empty_like(beta)
        triton_chunks.chunk_backward[(chunks, heads)](
            *(q, k, v, g, beta, u, states),
            *(grad, r_grad, state_grads),
            *(*qk_grads, g_grad, beta_grad),
            *(sequences.chunk_bounds, v.stride(0), heads, key_heads, key_width, width),
            **_CHUNK_BACKWARD_OPTIONS,
        )
        v_grad = r_grad if beta is None else r_grad.mul_(beta[..., None])
        return *qk_grads.sum(3), v_grad, g_grad, beta_grad, None


def _follow(
    kernel: triton.JITFunction,
    tensors: tuple[Tensor | None, ...],
    sequences: Sequences,
    k: Tensor,
    v: Tensor,
    *strides: int,
) -> None:
    _, heads, width = v.shape
    tables = (sequences.chunk_bounds, sequences.first_chunks)
    grid = (len(sequences.first_chunks) - 1, heads, width // _SPAN)
    kernel[grid](*tensors, *tables, *strides, heads, *k.shape[1:], width, _SPAN, **_OPTIONS)


@functools.cache
def _check(key_shape: torch.Size, value_shape: torch.Size, delta_rule: bool, device: torch.device) -> None:
    """Compares the compiled kernels with torch, over several chunks: the trial of a path stays within one, and
    some versions of Triton are known to compile kernels like these wrongly."""
    generator = torch.Generator(device).manual_seed(0)
    bounds = torch.tensor([0, *_CHECKED_LENGTHS], device=device).cumsum(0)
    sequences = Sequences(Packing(_CHECKED_LENGTHS, _CHECKED_LENGTHS, bounds, bounds, None))

    def normal(*shape: int) -> Tensor:
        return torch.randn(sum(_CHECKED_LENGTHS), *shape, device=device, generator=generator)

    # Outside any gradient checkpoint that this first call is in, which must save the same tensors each time.
    unchanged = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), unchanged:
        q, k = (F.normalize(normal(*key_shape), dim=-1).bfloat16() for _ in range(2))
        v, grad = (normal(*value_shape).bfloat16() for _ in range(2))
        g = -normal(value_shape[0]).abs() / CHUNK  # The state lasts for some chunks.
        beta = normal(value_shape[0]).sigmoid() if delta_rule else None
        leaves = [tensor.requires_grad_() for tensor in (q, k, v, g, beta) if tensor is not None]
        results = []
        for step in (_Scan.apply, RecurrentOps().scan):
            y = step(q, k, v, g, beta, sequences)
            results.append([y.detach(), *torch.autograd.grad(y, leaves, grad)])
    for name, found, expected in zip(("y", "dq", "dk", "dv", "dg", "dbeta"), *results, strict=False):
        error = float((found.float() - expected).norm() / expected.float().norm())
        if not error < _TOLERANCE:
            raise ArithmeticError(f"the scan's {name} differs from torch's by {error:.0%}")

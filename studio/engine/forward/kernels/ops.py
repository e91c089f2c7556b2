"""The steps between the matrix products, in plain torch. A name that ends in _ overwrites its input.

In the equations, dz is the gradient of z, and `grad` is the gradient of the step's output y.
"""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine import compat
from studio.engine.forward.kernels.products import ProductOps, Scaled
from studio.engine.forward.kernels.recurrent import RecurrentOps

_CACHED_LOGITS = 2**19  # So many stay in a CPU's cache, from the first pass over them to the last.


class Norm(NamedTuple):
    weight: Tensor  # [width], in fp32
    eps: float


class Rope(NamedTuple):
    """Each is [tokens, rotated width], and gives every angle twice. The rest of a head is not rotated."""

    cos: Tensor
    sin: Tensor
    heads: int | None = None  # Only so many are rotated.


class AdaptedGlu(Protocol):
    """`Ops.glu` between two frozen products, together with their adapters' work. `triton_mlp` has the equations."""

    def forward(self, gate_up: Scaled, low_rank: Tensor) -> tuple[Tensor | Scaled, Tensor]:
        """y, and the down projection's h."""

    def backward_(
        self, grad: Scaled, low_rank_grad: Tensor, gate_up: Scaled, low_rank: Tensor
    ) -> tuple[Tensor | Scaled, Tensor, list[Tensor]]:
        """The gradients of `gate_up` and of `low_rank`, and those of gate's B, up's B and down's A."""


class Ops(RecurrentOps, ProductOps):
    name = "torch"

    def __init__(self, *, fp8: bool = False) -> None:
        self.fp8 = fp8  # whether the products with frozen weights are in FP8

    def normalize(self, x: Tensor, norm: Norm | None, rope: Rope | None = None) -> Tensor:
        """y = rope(u * weight), where u = x / rms and rms = sqrt(mean(x²) + eps). Either step can be left out.

        x is [tokens, width] or [tokens, heads, width].
        """
        if norm is None:
            y = x.clone(memory_format=torch.contiguous_format)
        else:
            y = (x * _inverse_rms(x, norm.eps)).mul_(norm.weight).to(x.dtype)
        if rope is not None:
            _rotate_(y, rope, 1.0)
        return y

    def normalize_backward(
        self, grad: Tensor, x: Tensor | None, norm: Norm | None, rope: Rope | None = None
    ) -> Tensor:
        """dx = (du - u * mean(du * u)) / rms, where du = rope⁻¹(dy) * weight. Only a norm needs x."""
        x_grad = grad.to(grad.dtype if norm is None else torch.float32, copy=True)
        if rope is not None:
            _rotate_(x_grad, rope, -1.0)
        if norm is not None:
            assert x is not None
            _norm_backward_(x_grad, x, norm)
        return x_grad.to(grad.dtype)

    def prenorm_backward_(
        self, grad: Tensor, x: Tensor, norm: Norm, residual_grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For the norm that opens a sublayer: y, which was not kept, in the memory of `grad`; and dx + residual_grad."""
        x_grad = grad.to(torch.float32, copy=True)
        unit = _norm_backward_(x_grad, x, norm)
        return torch.mul(unit, norm.weight, out=grad), x_grad.add_(residual_grad).to(grad.dtype)

    def glu(self, gate_up: Tensor, gelu: bool) -> Tensor:
        """y = f(gate) * up, from [tokens, 2 * MLP width] to [tokens, MLP width]. f is SiLU, or GELU's tanh form."""
        gate, up = gate_up.chunk(2, 1)
        return activate(gate, gelu).mul_(up)

    def glu_backward_(self, grad: Tensor, gate_up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
        """Returns y, which was not kept, perhaps in the memory of `grad`; and the gradient of `gate_up`, in its own.

        dgate = dy * up * f'(gate)
        dup = dy * f(gate)
        """
        gate, up = gate_up.chunk(2, 1)
        activated = activate(gate, gelu)
        spare = grad * up
        compat.activation_backward_(spare, gate, gelu)
        gated = torch.mul(activated, up, out=spare)
        torch.mul(grad, activated, out=up)
        return gated, gate_up

    def adapted_glu(self, b: Tensor, a: Tensor, scaling: float, gelu: bool) -> AdaptedGlu | None:
        """One step for the middle of an MLP, if there is a kernel for these adapters. Torch has none."""
        return None

    def weighted_glu(self, gate_up: Tensor, weights: Tensor, gelu: bool) -> Tensor:
        """y = glu(gate_up) * weights, with a weight [rows, 1] for each row of a mixture."""
        return self.glu(gate_up, gelu).mul_(weights)

    def weighted_glu_backward_(
        self, grad: Tensor, gate_up: Tensor, weights: Tensor, gelu: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns y and the gradient of `gate_up`, as `glu_backward_` does, and dweights = Σ dy * glu(gate_up)."""
        gated, gate_up_grad = self.glu_backward_(grad * weights, gate_up, gelu)
        weights_grad = grad.mul_(gated).sum(1, keepdim=True)
        return gated.mul_(weights), gate_up_grad, weights_grad

    def logprob_(self, logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
        """y = log_softmax(z)[target] in fp32, from [tokens, vocabulary] and [tokens].

        z = scale * logits, or softcap * t with t = tanh(scale * logits / softcap).
        Leaves dy/dlogits = (one_hot(target) - softmax(z)) * scale * (1 - t²) in `logits`.
        """
        rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits)
        parts = zip(logits.split(rows), targets.split(rows), strict=True)
        return torch.cat([_logprob_(*part, scale, softcap) for part in parts])


def _logprob_(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = logits.float()
    slope: Tensor | float = scale
    if softcap:
        slope = z.mul_(scale / softcap).tanh_().square().neg_().add_(1).mul_(scale)
        z.mul_(softcap)
    elif scale != 1:
        z.mul_(scale)
    logprobs = torch.log_softmax(z, -1, out=z)
    picked = logprobs.gather(1, targets[:, None])
    z_grad = logprobs.exp_().neg_().scatter_(1, targets[:, None], -picked.expm1())
    logits.copy_(z_grad.mul_(slope) if softcap or scale != 1 else z_grad)
    return picked[:, 0]


def activate(x: Tensor, gelu: bool) -> Tensor:
    return F.gelu(x, approximate="tanh") if gelu else F.silu(x)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def _norm_backward_(grad: Tensor, x: Tensor, norm: Norm) -> Tensor:
    """Turns dy into dx, in fp32, and returns u."""
    inverse_rms = _inverse_rms(x, norm.eps)
    unit = x * inverse_rms
    along_unit = (grad.mul_(norm.weight) * unit).mean(-1, keepdim=True)
    grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms)
    return unit


def _rotate_(x: Tensor, rope: Rope, sign: float) -> None:
    """RoPE of x [tokens, heads, width], where a and b are the halves of the rotated part:

        a, b = a cos - sign * b sin, b cos + sign * a sin

    A rotation's transpose is its inverse, so sign -1 is the backward pass.
    """
    half = rope.cos.shape[1] // 2
    first = x[:, : rope.heads, :half]
    second = x[:, : rope.heads, half : 2 * half]
    cos = rope.cos[:, None, :half]
    sin = rope.sin[:, None, :half]
    rotated = torch.addcmul(first * cos, second, sin, value=-sign)
    second.mul_(cos).addcmul_(first, sin, value=sign)
    first.copy_(rotated)

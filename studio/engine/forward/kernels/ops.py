"""The steps between the matrix products, in plain torch. A name that ends in _ overwrites its input.

In the equations, dz is the gradient of z, and `grad` is the gradient of the step's output y.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine import compat


class Ops:
    name = "torch"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """y = u * weight, where u = x / rms and rms = sqrt(mean(x²) + eps). x is [..., width]."""
        return (x * self._inverse_rms(x, eps)).to(x.dtype).mul_(weight)

    def rms_norm_backward_(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, residual_grad: Tensor | None
    ) -> Tensor:
        """dx = (du - u * mean(du * u)) / rms + residual_grad, where du = dy * weight. All are shaped like x."""
        inverse_rms = self._inverse_rms(x, eps)
        unit = x * inverse_rms
        unit_grad = grad.float().mul_(weight)
        along_unit = (unit_grad * unit).mean(-1, keepdim=True)
        x_grad = unit_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms)
        if residual_grad is not None:
            x_grad.add_(residual_grad)
        return x_grad.to(x.dtype)

    @staticmethod
    def _inverse_rms(x: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()

    def rotate_(self, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        """RoPE of x [tokens, heads, head size], whose halves are a and b, by angles [tokens, head size / 2].

            a, b = a cos - sign * b sin, b cos + sign * a sin

        A rotation's transpose is its inverse, so sign -1 is the backward pass.
        """
        first, second = x.chunk(2, dim=-1)
        cos = cos[:, None]
        sin = sin[:, None]
        rotated = torch.addcmul(first * cos, second, sin, value=-sign)
        second.mul_(cos).addcmul_(first, sin, value=sign)
        first.copy_(rotated)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """y = silu(gate) * up, from [tokens, 2 * MLP width] to [tokens, MLP width]."""
        gate, up = gate_up.chunk(2, 1)
        return F.silu(gate).mul_(up)

    def swiglu_backward_(self, grad: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """Returns y, which was not kept, in the memory of `grad`; and the gradient of `gate_up`, in its own.

        dgate = dy * up * s * (1 + gate * (1 - s)), where s = sigmoid(gate)
        dup = dy * silu(gate)
        """
        gate, up = gate_up.chunk(2, 1)
        activated = F.silu(gate)
        compat.silu_backward_(grad * up, gate)
        gated = activated * up
        torch.mul(grad, activated, out=up)
        return grad.copy_(gated), gate_up

    def logprob_(self, logits: Tensor, targets: Tensor) -> Tensor:
        """y = log_softmax(logits)[target] in fp32, from [tokens, vocabulary] and [tokens].

        Leaves dy/dlogits = one_hot(target) - softmax(logits) in `logits`.
        """
        logprobs = logits if logits.dtype == torch.float32 else logits.float()
        torch.log_softmax(logprobs, -1, out=logprobs)
        picked = logprobs.gather(1, targets[:, None])
        logits.copy_(logprobs.exp_().neg_().scatter_(1, targets[:, None], -picked.expm1()))
        return picked[:, 0]

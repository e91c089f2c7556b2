"""The steps between the matrix products, in plain torch. A name that ends in _ overwrites its input."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Ops:
    name = "torch"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (x * self._inverse_rms(x, eps)).to(x.dtype).mul_(weight)

    def rms_norm_backward_(
        self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None
    ) -> Tensor:
        """The gradient of `x`, plus the one that reaches it by the residual path."""
        inverse = self._inverse_rms(x, eps)
        unit, grad32 = x * inverse, grad.float().mul_(weight)
        along = (grad32 * unit).mean(-1, keepdim=True)
        result = grad32.addcmul_(unit, along, value=-1).mul_(inverse)
        return (result if plus is None else result.add_(plus)).to(x.dtype)

    @staticmethod
    def _inverse_rms(x: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()

    def rotate_(self, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> None:
        """Rotary embedding of [tokens, heads, size] by [tokens, size / 2]. Sign -1 is its backward pass."""
        first, second = x.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.addcmul(first * cos, second, sin, value=-sign)
        second.mul_(cos).addcmul_(first, sin, value=sign)
        first.copy_(rotated)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return F.silu(gate).mul_(up)

    def swiglu_backward_(self, grad: Tensor, gate_up: Tensor) -> None:
        """Leaves the gradient in `gate_up`, and in `grad` the forward result, which was not kept."""
        gate, up = gate_up.chunk(2, 1)
        activated = F.silu(gate)
        torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=gate)
        result = activated * up
        torch.mul(grad, activated, out=up)
        grad.copy_(result)

    def logprob_(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns each target's log-probability, and leaves its gradient in `logits`."""
        logprobs = logits if logits.dtype == torch.float32 else logits.float()
        torch.log_softmax(logprobs, -1, out=logprobs)
        picked = logprobs.gather(1, targets[:, None])
        logits.copy_(logprobs.exp_().neg_().scatter_(1, targets[:, None], -picked.expm1()))
        return picked[:, 0]

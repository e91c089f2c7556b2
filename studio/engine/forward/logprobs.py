"""Losses on the output head, a few tokens at a time, so that all the logits are never held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from studio.engine import hardware
from studio.engine.forward.kernels import Ops
from studio.planning.memory import chunk_rows

if TYPE_CHECKING:

    class _Context(FunctionCtx):
        saved_tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Head:
    """Hidden states to fp32 logits, with the scaling and capping that the model applies."""

    layer: nn.Module
    dtype: torch.dtype
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, dtype: torch.dtype) -> "Head":
        config = model.config.get_text_config()
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "output_multiplier", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), dtype, config.vocab_size, multiplier / divisor, softcap)

    def __call__(self, hidden: Tensor) -> Tensor:
        with hardware.autocast(hidden.device, self.dtype):
            logits = self.layer(hidden).float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.layer.parameters())

    @property
    def matrix(self) -> Tensor | None:
        """[vocabulary, width], if the layer is just a product with a frozen matrix."""
        layer = self.layer
        if type(layer) is not nn.Linear or layer.bias is not None or layer.weight.dtype != self.dtype:
            return None
        return layer.weight if self.frozen else None


class _KnownSlopes(torch.autograd.Function):
    """Each token's value depends on its own hidden state alone. So its slope can be taken while its logits
    are at hand, and be weighted later, when the objective knows how much that token matters.

    With `hidden` and `slopes` [tokens, width]: slopes[t] = dvalues[t]/dhidden[t], and dhidden[t] = grad[t] * slopes[t].
    """

    @staticmethod
    def forward(ctx: "_Context", hidden: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return values.clone()

    @staticmethod
    def backward(ctx: "_Context", grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return slopes.mul_(_differentiated(grad)[:, None]), None, None


def _differentiated(values: Tensor) -> Tensor:
    return values[:, 0] if values.ndim == 2 else values


def per_token(head: Head, fn: Callable[..., Tensor], hidden: Tensor, *others: Tensor) -> Tensor:
    """`fn(logits, *others)` over chunks of the rows of `hidden` and `others`.

    `fn` returns [rows], or [rows, k] of which only the first column may be differentiated.
    """
    rows = chunk_rows(head.vocabulary, hidden.device.type, in_place=False)
    chunks = list(zip(*(tensor.split(rows) for tensor in (hidden, *others)), strict=True))

    def values(states: Tensor, *rest: Tensor) -> Tensor:
        return fn(head(states), *rest)

    if not torch.is_grad_enabled():
        return torch.cat([values(*chunk) for chunk in chunks])
    if not head.frozen:
        return torch.cat([checkpoint(values, *chunk, use_reentrant=False) for chunk in chunks])
    results = []
    slopes = torch.empty_like(hidden)
    for (states, *rest), slope in zip(chunks, slopes.split(rows), strict=True):
        states = states.detach().requires_grad_()
        result = values(states, *rest)
        slope.copy_(torch.autograd.grad(_differentiated(result).sum(), states)[0])
        results.append(result.detach())
    return _KnownSlopes.apply(hidden, torch.cat(results), slopes)


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits, targets, reduction="none")


def token_logprobs(head: Head, hidden: Tensor, targets: Tensor, ops: Ops) -> Tensor:
    """The log-probability of each target, in fp32."""
    weight = head.matrix
    if weight is None or not len(targets):
        return per_token(head, _picked, hidden, targets)
    rows = chunk_rows(head.vocabulary, hidden.device.type, in_place=type(ops) is not Ops)
    hidden = hidden.to(weight.dtype)
    training = torch.is_grad_enabled() and hidden.requires_grad
    with torch.no_grad():
        results = []
        slopes = torch.empty_like(hidden)
        buffer = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for states, wanted, slope in zip(
            hidden.split(rows), targets.split(rows), slopes.split(rows), strict=True
        ):
            logits = torch.mm(states, weight.T, out=buffer[: len(states)])
            results.append(ops.logprob_(logits, wanted, head.scale, head.softcap))
            if training:  # `logits` holds its own gradient by now.
                torch.mm(logits, weight, out=slope)
    return _KnownSlopes.apply(hidden, torch.cat(results), slopes) if training else torch.cat(results)

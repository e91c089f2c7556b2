"""Losses on the output head, a few tokens at a time, so that all the logits are never held."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from studio.engine import hardware
from studio.engine.forward.kernels import Ops
from studio.planning.memory import chunk_rows


@dataclass(frozen=True)
class Head:
    """Hidden states to fp32 logits, with the scaling and capping that the model applies."""

    layer: Any
    dtype: torch.dtype
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype) -> "Head":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (
            getattr(config, "logits_scaling", None) or 1.0
        )
        layer = model.get_output_embeddings()
        return cls(layer, dtype, config.vocab_size, scale, getattr(config, "final_logit_softcapping", None))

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
    def is_matrix(self) -> bool:
        """Whether the logits are just a product with a frozen matrix."""
        plain = (
            type(self.layer) is nn.Linear
            and self.layer.bias is None
            and self.layer.weight.dtype == self.dtype
        )
        return plain and self.frozen and self.scale == 1 and not self.softcap


class _KnownSlopes(torch.autograd.Function):
    """Each token's value depends on its own hidden state alone. So its slope can be taken while its logits
    are at hand, and be weighted later, when the objective knows how much that token matters."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, values: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return slopes.mul_(grad[:, :1] if grad.ndim == 2 else grad[:, None]), None, None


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
    results, slopes = [], torch.empty_like(hidden)
    for (states, *rest), slope in zip(chunks, slopes.split(rows), strict=True):
        states = states.detach().requires_grad_()
        result = values(states, *rest)
        slope.copy_(torch.autograd.grad((result[:, 0] if result.ndim == 2 else result).sum(), states)[0])
        results.append(result.detach())
    return _KnownSlopes.apply(hidden, torch.cat(results), slopes)


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits, targets, reduction="none")


def token_logprobs(head: Head, hidden: Tensor, targets: Tensor, ops: Ops) -> Tensor:
    """The log-probability of each target, in fp32."""
    if not head.is_matrix or not len(targets):
        return per_token(head, _picked, hidden, targets)
    weight, rows = head.layer.weight, chunk_rows(head.vocabulary, hidden.device.type, in_place=True)
    hidden = hidden.to(weight.dtype)
    training = torch.is_grad_enabled() and hidden.requires_grad
    with torch.no_grad():
        results, slopes = [], torch.empty_like(hidden)
        room = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for states, wanted, slope in zip(
            hidden.split(rows), targets.split(rows), slopes.split(rows), strict=True
        ):
            logits = torch.mm(states, weight.T, out=room[: len(states)])
            results.append(ops.logprob_(logits, wanted))
            if training:
                torch.mm(logits, weight, out=slope)
    return _KnownSlopes.apply(hidden, torch.cat(results), slopes) if training else torch.cat(results)

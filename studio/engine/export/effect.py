"""How much of what training changed in a model's predictions is still there in a file.

With t, b and f the next-token distributions of the trained model, its base and the file, summed over all places
and tokens,

    kept = Σ (t - b)(log f - log b) / Σ (t - b)(log t - log b)

This projects the file's change from the base onto the training's, in the metric of the KL divergence. It is 1 for
the trained model, 0 for the base, and linear in the logits between them. Rounding that has nothing to do with
the training mostly cancels out of it, where it would swamp a comparison of two divergences.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_TOP = 256  # tokens at each place; all the others count as one
_FLOOR = -60.0  # for log-probabilities, so that an impossible token counts for nothing rather than NaN
_NO_EFFECT = 1e-8  # nats a token: less is fp32's own noise
# The largest cosine that rounding noise is taken to have with the training's effect
_CHANCE_ALIGNMENT = 0.3


@dataclass(frozen=True)
class TopTokens:
    """The trained model's likeliest tokens. They let every model's predictions be kept small, and in fp32."""

    ids: Tensor  # [places, top]

    @classmethod
    def of(cls, logprobs: Tensor) -> "TopTokens":
        return cls(logprobs.topk(min(_TOP, logprobs.shape[1])).indices)

    def coarse(self, logprobs: Tensor) -> Tensor:
        """[places, vocabulary] to [places, top + 1]: the last column is all the other tokens together."""
        rest = logprobs.scatter(1, self.ids, -math.inf).logsumexp(1, keepdim=True)
        return torch.cat([logprobs.gather(1, self.ids), rest], 1).clamp(min=_FLOOR)


@dataclass(frozen=True)
class TrainingEffect:
    kept: float
    margin: float  # how far the file's other differences could have moved `kept`


def training_effect(trained: Tensor, base: Tensor, file: Tensor) -> TrainingEffect | None:
    """From log-probabilities, [places, tokens]. None if training changed nothing that can be measured."""
    trained = trained.double()
    base = base.double()
    file = file.double()
    change = trained.exp() - base.exp()
    effect = float((change * (trained - base)).sum())
    if not effect > _NO_EFFECT * len(trained):
        return None
    kept = float((change * (file - base)).sum()) / effect
    # What is left over is the file's distance from the model that has exactly that share of the effect.
    expected = base.lerp(trained, kept).log_softmax(-1)
    noise = float(((file.exp() - expected.exp()) * (file - expected)).sum().clamp(min=0))
    return TrainingEffect(kept, _CHANCE_ALIGNMENT * math.sqrt(noise / effect))

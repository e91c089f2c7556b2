"""Odds-ratio preference optimization (Hong et al. 2024). It needs no reference model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine.forward.batches import Batch
from studio.engine.train.objectives.pairs import PairObjective


def log_odds(logprob: Tensor) -> Tensor:
    """log(p / (1 - p)), which stays finite, with its gradient, at p = 1."""
    return logprob - torch.log(-torch.expm1(logprob.clamp(max=-1e-7)))


class Orpo(PairObjective):
    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        chosen, rejected = (self.answer_logprobs(batch) / batch.counts.view(-1, 2).clamp(min=1)).unbind(1)
        weight = self.settings.weight
        losses = -chosen - weight * F.logsigmoid(log_odds(chosen) - log_odds(rejected))
        return self.summed(losses, weight * (chosen - rejected))

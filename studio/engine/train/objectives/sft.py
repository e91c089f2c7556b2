"""Supervised fine-tuning: cross-entropy on the labelled tokens."""

from collections.abc import Sequence

from torch import Tensor

from studio.engine.forward.batches import Batch
from studio.engine.train.objectives.base import Objective


class Sft(Objective):
    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        return (-self.network.logprobs(batch).sum(),)

"""What the preference objectives share."""

from collections.abc import Sequence

from torch import Tensor

from studio.engine.forward.batches import Batch
from studio.engine.text.tokens import EncodedExample
from studio.engine.train.objectives.base import Objective


class PairObjective(Objective):
    metrics = ("reward_margin", "reward_accuracy")

    def count(self, items: Sequence[EncodedExample]) -> int:
        return len(items)

    def answer_logprobs(self, batch: Batch) -> Tensor:
        """[pairs, 2]: the summed log-probability of the chosen and of the rejected answer."""
        return batch.sum_by_sequence(self.network.logprobs(batch)).view(-1, 2)

    @staticmethod
    def summed(losses: Tensor, margins: Tensor) -> tuple[Tensor, ...]:
        return losses.sum(), margins.sum(), (margins > 0).float().sum()

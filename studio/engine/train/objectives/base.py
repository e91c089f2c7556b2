"""What the loop asks of a training method."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from studio.engine.forward import batches
from studio.engine.forward.batches import Batch
from studio.engine.text.tokens import EncodedExample
from studio.engine.train.session import Session

# Runs a function, without gradients, on the examples of some steps and on those for validation. The function
# returns a row for each example of a batch, and the result has them by key. The string labels the progress.
Precompute = Callable[[Sequence[list[int]], Callable[[Batch], Tensor], str], Tensor]


class Objective:
    metrics: ClassVar[tuple[str, ...]] = ()

    def __init__(self, session: Session) -> None:
        self.session = session
        self.network = session.network
        self.settings = session.config.objective

    def prepare(self, steps: Sequence[list[int]], precompute: Precompute) -> None:
        """Called while the model is still as the run starts, also when the run is resumed.

        `steps` has the keys of each step that brings examples for the first time.
        """

    def count(self, items: Sequence[EncodedExample]) -> int:
        """What the step's summed loss and metrics are divided by."""
        return batches.labelled(items)

    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        """The summed loss, then the sum of each of `metrics`. `keys` identify the batch's examples."""
        raise NotImplementedError

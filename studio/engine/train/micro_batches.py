"""Runs examples through the objective in micro-batches that fit in memory."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from studio.engine import hardware
from studio.engine.forward import batches
from studio.engine.forward.batches import Batch
from studio.engine.text.tokens import EncodedExample
from studio.engine.train.checkpoints import TrainerState
from studio.engine.train.objectives import Objective
from studio.engine.train.optimizer import Optimizer
from studio.engine.train.session import Session
from studio.errors import StudioError

T = TypeVar("T")


class GradientAccumulator:
    """An example's key is its place in the training data, or past that, in the validation data."""

    def __init__(
        self, session: Session, objective: Objective, optimizer: Optimizer, state: TrainerState
    ) -> None:
        self._session, self._objective, self._optimizer, self.state = session, objective, optimizer, state
        self._network, self._processes, self._monitor = session.network, session.processes, session.monitor
        self._train, self._validation = session.data.train, session.data.validation
        corpora = [self._train] if self._validation is None else [self._train, self._validation]
        self.lengths = np.concatenate([corpus.lengths for corpus in corpora], dtype=np.int64)
        self.validation_keys = list(range(len(self._train), len(self.lengths)))

    def _item(self, key: int) -> EncodedExample:
        if self._validation is None or key < len(self._train):
            return self._train[key]
        return self._validation[key - len(self._train)]

    def _pieces(self, keys: Sequence[int]) -> list[tuple[list[int], float]]:
        """This process's micro-batches, each with its weight: 1, or 0 for one that only keeps it in step."""
        size, limit, padded = self._processes.size, self.state.micro_batch_tokens, not self._network.packed
        dealt = sorted(keys, key=lambda key: -self.lengths[key]) if size > 1 else list(keys)
        hands = [dealt[rank::size] for rank in range(size)]
        groups = [batches.group(self.lengths[hand].tolist(), limit, padded=padded) for hand in hands]
        rank = self._processes.rank
        pieces = [([hands[rank][i] for i in members], 1.0) for members in groups[rank]]
        if self._session.sharded:  # Each pass gathers weights from all, so all must make as many.
            pieces += [([dealt[-1]], 0.0)] * (max(map(len, groups)) - len(pieces))
        return pieces

    def _fitting(self, keys: Sequence[int], work: Callable[[], T]) -> T:
        """Redoes the work in smaller pieces for as long as memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
            # Out here the exception is gone, and with it the frames that held the tensors.
            self._optimizer.clear()
            hardware.release_memory()
            self._shrink(keys)

    def _shrink(self, keys: Sequence[int]) -> None:
        state, network = self.state, self._network
        largest = min(state.micro_batch_tokens, int(self.lengths[list(keys)].sum()))
        longest = int(self.lengths[list(keys)].max())
        if not self._session.sharded:
            if largest > longest:
                state.micro_batch_tokens = max(largest // 2, longest)
                self._monitor.warn(
                    f"Memory ran out, so steps are now done in pieces of {state.micro_batch_tokens:,} tokens. "
                    "The result is the same."
                )
                return
            if not state.gradient_checkpointing:
                state.gradient_checkpointing = True
                network.set_checkpointing(True)
                self._monitor.warn(
                    "Memory ran out, so gradient checkpointing is now on. The result is the same."
                )
                return
        raise StudioError(
            f"There is not enough memory to train on examples of {longest:,} tokens.",
            "Use 4 bits for the base model, a lower length limit or a smaller model, or close other programs.",
            field="data.max_length",
        )

    def _sums(self, keys: Sequence[int], backward_scale: float | None, label: str = "") -> Tensor:
        """The loss and the metrics, each divided once by the count of all of `keys`."""
        items = {key: self._item(key) for key in keys}
        count = max(1, self._objective.count(list(items.values())))
        sums = torch.zeros(1 + len(self._objective.metrics), device=self._network.device)
        pieces = self._pieces(keys)
        for done, (piece, weight) in enumerate(pieces):
            if label:
                self._monitor.progress(label, done, len(pieces), "batches")
            self._monitor.check()
            values = self._objective.loss(self._network.collate([items[key] for key in piece]), piece)
            if backward_scale is not None:
                (values[0] * (weight * backward_scale / count)).backward()
            sums.add_(torch.stack([value.detach().float() for value in values]), alpha=weight)
        if label:
            self._monitor.progress(label, len(pieces), len(pieces), "batches")
        return sums / count

    def gradients(self, keys: Sequence[int], seed: int) -> Tensor:
        """Leaves the batch's gradients, times the loss scale, on the parameters. Returns its loss and metrics."""

        def work() -> Tensor:
            _seed(self._network.device, seed * self._processes.size + self._processes.rank)
            return self._sums(keys, self.state.loss_scale)

        return self._processes.all_reduce(self._fitting(keys, work))

    def try_largest(self, keys: Sequence[int]) -> None:
        """Runs the fullest micro-batch and the longest example, so that a lack of memory shows at once."""
        longest = int(self.lengths[: len(self._train)].argmax())

        def work() -> None:
            fullest = max(
                (piece for piece, _ in self._pieces(keys)),
                key=lambda p: self.lengths[p].sum(),
                default=[longest],
            )
            for piece in (
                [fullest, [longest]] if self.lengths[longest] > self.lengths[fullest].sum() / 2 else [fullest]
            ):
                batch = self._network.collate([self._item(key) for key in piece])
                self._objective.loss(batch, piece)[0].backward()

        if not self._session.sharded:
            self._fitting([*keys, longest], work)
            self._optimizer.clear()

    @torch.no_grad()
    def validate(self) -> list[float]:
        keys = self.validation_keys
        return self._processes.all_reduce(
            self._fitting(keys, lambda: self._sums(keys, None, "Validating"))
        ).tolist()

    @torch.no_grad()
    def precompute(self, steps: Iterable[list[int]], fn: Callable[[Batch], Tensor], label: str) -> Tensor:
        """`fn`'s two values for each example of `steps`, by key. The examples are batched as in training, so
        the rounding is the same as there."""
        table = torch.zeros(len(self.lengths), 2, device=self._network.device)
        groups = [keys for keys in [*steps, self.validation_keys] if keys]

        def fill(keys: list[int]) -> None:
            for piece, weight in self._pieces(keys):
                self._monitor.check()
                values = fn(self._network.collate([self._item(key) for key in piece]))
                if weight:
                    table[batches.to_device(np.array(piece), table.device)] = values

        for done, keys in enumerate(groups):
            self._monitor.progress(label, done, len(groups), "batches")
            self._fitting(keys, functools.partial(fill, keys))
        return self._processes.all_reduce(table)


def _seed(device: torch.device, seed: int) -> None:
    """Dropout is seeded for each step, so it is the same after a resume, whatever ran in between."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        getattr(torch, device.type).manual_seed(seed)

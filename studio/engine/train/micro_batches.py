"""Gradient accumulation: runs a step's examples through the objective in micro-batches that fit in memory."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from studio.engine import hardware
from studio.engine.forward import batches
from studio.engine.forward.batches import Batch
from studio.engine.model import parked, streaming
from studio.engine.model.layers import blocks
from studio.engine.text.tokens import EncodedExample
from studio.engine.train.objectives.base import Objective
from studio.engine.train.optimizer import Optimizer
from studio.engine.train.replay import Replay
from studio.engine.train.router_balance import RouterBalance
from studio.engine.train.session import Session
from studio.errors import StudioError
from studio.planning.memory import can_stream

T = TypeVar("T")


class GradientAccumulator:
    """An example's key is its place in the training data, or past that, in the validation data."""

    def __init__(
        self, session: Session, objective: Objective, optimizer: Optimizer, replay: Replay | None = None
    ) -> None:
        self._objective = objective
        self._optimizer = optimizer
        self._balance = RouterBalance.of(session)
        self._replay = replay
        joined = {"replay_loss": replay, "router_loss": self._balance}
        self.step_metrics = (*objective.metrics, *(name for name, loss in joined.items() if loss))
        self._sharded = session.sharded
        self._can_stream = can_stream(session.config, sharded=session.sharded)
        self._network = session.network
        self._processes = session.processes
        self._monitor = session.monitor
        self._train = session.data.train
        self._validation = session.data.validation
        corpora = [self._train] if self._validation is None else [self._train, self._validation]
        self.lengths = np.concatenate([corpus.lengths for corpus in corpora], dtype=np.int64)
        self.validation_keys = list(range(len(self._train), len(self.lengths)))
        self.max_tokens = int(session.config.training.micro_batch_tokens)  # lowered when memory runs out

    def gradients(self, keys: Sequence[int], seed: int, loss_scale: float) -> Tensor:
        """Leaves the batch's gradients, times `loss_scale`, on the parameters. Returns its loss and `step_metrics`."""

        def run(work: Callable[[], Tensor]) -> Tensor:
            def seeded() -> Tensor:
                _seed(self._network.device, seed * self._processes.size + self._processes.rank)
                return work()

            return self._processes.all_reduce(self._fitting(keys, seeded))

        def means(tally: Tensor | None = None) -> Tensor:
            own = self._means(keys, loss_scale, tally=tally)
            return torch.cat([own, self._replayed(self._replay, seed, loss_scale)]) if self._replay else own

        balance = self._balance
        if not balance:
            return run(means)
        tally = run(lambda: self._tally(balance, keys))
        return torch.cat([run(lambda: means(tally)), balance.value(tally)[None]])

    def try_largest(self, keys: Sequence[int]) -> None:
        """Runs the fullest micro-batch and the longest example, so that a lack of memory shows at once."""
        longest = int(self.lengths[: len(self._train)].argmax())

        def work() -> None:
            micro_batches = [members for members, _ in self._micro_batches(keys)]
            trials = [max(micro_batches, key=lambda members: self.lengths[members].sum(), default=[longest])]
            if self.lengths[longest] > self.lengths[trials[0]].sum() / 2:
                trials.append([longest])
            for members in trials:
                _backward(self._objective.loss(self._collate(members), members)[0])

        if not self._sharded:
            self._fitting([*keys, longest], work)
            self._optimizer.clear()

    @torch.no_grad()
    def validate(self) -> list[float]:
        keys = self.validation_keys
        means = self._fitting(keys, lambda: self._means(keys, None, "Validating"))
        return self._processes.all_reduce(means).tolist()

    @torch.no_grad()
    def precompute(self, steps: Sequence[list[int]], fn: Callable[[Batch], Tensor], label: str) -> Tensor:
        """[keys, 2]: `fn`'s values for each example of `steps` and of validation, and zeros for the others.

        The examples are batched as in training, so the rounding is the same as there.
        """
        table = torch.zeros(len(self.lengths), 2, device=self._network.device)
        groups = [keys for keys in [*steps, self.validation_keys] if keys]

        def fill(keys: list[int]) -> None:
            for members, weight in self._micro_batches(keys):
                self._monitor.check()
                values = fn(self._collate(members))
                if weight:
                    table[batches.to_device(np.array(members), table.device)] = values

        for done, keys in enumerate(groups):
            self._monitor.progress(label, done, len(groups), "batches")
            self._fitting(keys, functools.partial(fill, keys))
        return self._processes.all_reduce(table)

    def _example(self, key: int) -> EncodedExample:
        if self._validation is None or key < len(self._train):
            return self._train[key]
        return self._validation[key - len(self._train)]

    def _collate(self, keys: Sequence[int]) -> Batch:
        return self._network.collate([self._example(key) for key in keys])

    def _micro_batches(self, keys: Sequence[int]) -> list[tuple[list[int], float]]:
        """This process's micro-batches, each with its weight: 1, or 0 for one that only keeps it in step."""
        size = self._processes.size
        rank = self._processes.rank
        ordered = sorted(keys, key=lambda key: -self.lengths[key]) if size > 1 else list(keys)
        shares = [ordered[number::size] for number in range(size)]
        padded = not self._network.packed
        groups = [
            batches.group(self.lengths[share].tolist(), self.max_tokens, padded=padded) for share in shares
        ]
        own = [([shares[rank][place] for place in members], 1.0) for members in groups[rank]]
        if self._sharded:  # Each pass gathers weights from all, so all must make as many.
            own += [([ordered[-1]], 0.0)] * (max(map(len, groups)) - len(own))
        return own

    def _tally(self, balance: RouterBalance, keys: Sequence[int]) -> Tensor:
        """A process with no example still has to learn the shape of a tally."""
        tallies = []
        for members, weight in self._micro_batches(keys) or [([keys[0]], 0.0)]:
            self._monitor.check()
            tallies.append(weight * balance.tally(self._collate(members)))
        return torch.stack(tallies).sum(0)

    def _means(
        self, keys: Sequence[int], loss_scale: float | None, label: str = "", tally: Tensor | None = None
    ) -> Tensor:
        """The loss and the metrics, each divided once by the count of all of `keys`.

        With a `loss_scale`, the gradients are accumulated too. With the routers' `tally`, so are those of their loss.
        """
        examples = {key: self._example(key) for key in keys}
        count = max(1, self._objective.count(list(examples.values())))
        sums = torch.zeros(1 + len(self._objective.metrics), device=self._network.device)
        micro_batches = self._micro_batches(keys)
        for done, (members, weight) in enumerate(micro_batches):
            if label:
                self._monitor.progress(label, done, len(micro_batches), "batches")
            self._monitor.check()
            batch = self._network.collate([examples[key] for key in members])
            with ExitStack() as hooks:
                logits = hooks.enter_context(self._balance.recording()) if self._balance else []
                values = self._objective.loss(batch, members)
            if loss_scale is not None:
                loss = values[0] * (weight * loss_scale / count)
                if self._balance and tally is not None:
                    loss = loss + weight * loss_scale * self._balance.part(tally, logits, batch)
                _backward(loss)
            sums.add_(torch.stack([value.detach().float() for value in values]), alpha=weight)
        if label:
            self._monitor.progress(label, len(micro_batches), len(micro_batches), "batches")
        return sums / count

    def _replayed(self, replay: Replay, seed: int, loss_scale: float) -> Tensor:
        """[1]: this process's part of the mean loss on the step's replayed answers. Its gradients are accumulated."""
        answers = replay.draw(seed)
        count = sum(len(answer.ids) for answer in answers)
        own = answers[self._processes.rank :: self._processes.size]
        lengths = [len(answer.tokens) for answer in own]
        total = torch.zeros(1, device=self._network.device)
        for members in batches.group(lengths, self.max_tokens, padded=not self._network.packed):
            self._monitor.check()
            loss = replay.loss([own[place] for place in members]) / count
            _backward(loss * loss_scale)
            total += loss.detach()
        return total

    def _fitting(self, keys: Sequence[int], work: Callable[[], T]) -> T:
        """Redoes the work with less memory for as long as memory runs out."""
        while True:
            try:
                with self._network.fast_products():
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not hardware.is_out_of_memory(error):
                    raise
            # Out here the exception is gone, and with it the frames that held the tensors.
            self._optimizer.clear()
            hardware.release_memory()
            self._shrink(keys)

    def _shrink(self, keys: Sequence[int]) -> None:
        lengths = self.lengths[list(keys)]
        longest = int(lengths.max())
        largest = min(self.max_tokens, int(lengths.sum()))
        change = None if self._sharded else self._economize(largest, longest)
        if not change:
            raise StudioError(
                f"There is not enough memory to train on examples of {longest:,} tokens.",
                "Use 4 bits for the base model, a lower length limit or a smaller model, or close other programs.",
                field="data.max_length",
            )
        self._monitor.warn(f"Memory ran out, so {change}. The result is the same.")

    def _economize(self, largest: int, longest: int) -> str | None:
        """Takes the cheapest way that is left to need less memory, and says what it was."""
        network = self._network
        # Each micro-batch pays for the blocks that stream, and a few more of those cost less than halving it.
        if streaming.count(network.model) and (change := self._stream_more()):
            return change
        if largest > longest:
            self.max_tokens = max(largest // 2, longest)
            return f"micro-batches now have up to {self.max_tokens:,} tokens"
        if not network.checkpointing:
            network.set_checkpointing(True)
            return "gradient checkpointing is now on"
        if not network.offloads_activations and network.checkpointed_bytes(longest) < self._spare_ram():
            network.offloads_activations = True
            return "activations now wait in RAM"
        return self._stream_more()

    def _stream_more(self) -> str | None:
        if not (self._can_stream and self._network.stream_more(self._spare_ram())):
            return None
        model = self._network.model
        return f"{streaming.count(model)} of the model's {len(blocks(model))} blocks now stream from RAM"

    def _spare_ram(self) -> int:
        return parked.spare_ram(self._network.device) // self._processes.size


def _backward(loss: Tensor) -> None:
    """On this thread. Handing the pass to autograd's own thread for the GPU slows small models by several percent."""
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()


def _seed(device: torch.device, seed: int) -> None:
    """Dropout is seeded for each step, so it is the same after a resume, whatever ran in between."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        getattr(torch, device.type).manual_seed(seed)

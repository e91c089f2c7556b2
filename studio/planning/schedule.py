"""Which examples a step uses, and at what learning rate. Both follow from the step's number alone."""

import math
from collections.abc import Iterator

import numpy as np

from studio.config import TrainingConfig

_STEPS_JUDGED = 5000  # A longer run is judged by this many of its first steps.


def _warmup_steps(settings: TrainingConfig, total_steps: int) -> int:
    if settings.warmup >= 1:
        return int(settings.warmup)
    return math.ceil(round(settings.warmup * total_steps, 9))  # 0.07 * 100 is a little over 7.


def rate_factor(settings: TrainingConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate for a step, counted from 1. No step has a rate of 0, which would waste it."""
    warmup = _warmup_steps(settings, total_steps)
    if step <= warmup:
        return step / warmup
    done = step - 1 - warmup
    span = total_steps - warmup
    match settings.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1 - done / span
        case "cosine_restarts":
            done = done * settings.cycles % span
    return (1 + math.cos(math.pi * done / span)) / 2


class Order:
    """Each epoch is a fresh shuffle, and ends with a short batch if the examples don't divide evenly."""

    def __init__(self, examples: int, settings: TrainingConfig) -> None:
        self._examples = examples
        self._batch_size = settings.batch_size
        self._seed = settings.seed
        self.steps_per_epoch = math.ceil(examples / self._batch_size)
        self.total_steps = settings.steps_for(examples)
        self._shuffled_epoch = -1
        self._shuffled = np.empty(0, int)

    def keys(self, step: int) -> list[int]:
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._shuffled_epoch != epoch:
            # NumPy promises that this generator's stream never changes, so a run resumes under any version.
            self._shuffled = np.random.RandomState([self._seed, epoch]).permutation(self._examples)
            self._shuffled_epoch = epoch
        return self._shuffled[place * self._batch_size : (place + 1) * self._batch_size].tolist()

    def first_epoch(self) -> Iterator[list[int]]:
        """The batches that bring each example that the run uses for the first time."""
        return map(self.keys, range(1, min(self.total_steps, self.steps_per_epoch) + 1))

    def step_tokens(self, lengths: np.ndarray) -> np.ndarray:
        """The tokens of each step."""
        steps = range(1, min(self.total_steps, _STEPS_JUDGED) + 1)
        return np.array([lengths[self.keys(step)].sum() for step in steps])


def micro_batch_sizes(step_tokens: np.ndarray, limit: int) -> np.ndarray:
    """The size of each step's micro-batches. Steps are split evenly, so the fullest step may not have the largest."""
    return np.ceil(step_tokens / np.ceil(step_tokens / limit))

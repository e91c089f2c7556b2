"""Measures a model's losses within a time limit, and keeps each example's result for comparing."""

import math
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from studio import paths
from studio.data.examples import Document
from studio.engine.forward.batches import Batch
from studio.engine.forward.network import Network
from studio.engine.model import parked
from studio.engine.text.corpus import Examples
from studio.engine.text.tokens import EncodedExample
from studio.events import Monitor
from studio.results.evaluation import Scores

BATCH_TOKENS = 2048


@dataclass
class Losses:
    """For each example and each of its sequences, the summed log-probability and the tokens summed."""

    general_loss: float
    logprobs: list[list[float]] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)


def losses(
    examples: Examples, order: Sequence[int], network: Network, monitor: Monitor, label: str, seconds: float
) -> Losses:
    """Of `examples[i]` for each i in `order`, until the `seconds` have passed."""
    deadline = time.monotonic() + seconds
    monitor.progress(label, 0, len(order), "examples")
    general = [item for text in _general_text() for item in examples.encoder.encode(Document(text))]
    logprobs, counts = _logprobs(network, general)
    measured = Losses(-sum(row[0] for row in logprobs) / sum(row[0] for row in counts))
    for group in _groups([int(examples.lengths[index]) for index in order]):
        logprobs, counts = _logprobs(network, [examples[index] for index in order[group]])
        measured.logprobs += logprobs
        measured.counts += counts
        monitor.progress(label, group.stop, len(order), "examples")
        if time.monotonic() > deadline:
            break
    return measured


def _general_text() -> list[str]:
    return paths.resource("samples", "general.txt").read_text(encoding="utf-8").strip().split("\n\n")


def _groups(lengths: Sequence[int]) -> Iterator[slice]:
    """Neighbours that make up about one batch."""
    start = tokens = 0
    for end, length in enumerate(lengths, 1):
        tokens += length
        if end == len(lengths) or tokens + lengths[end] > BATCH_TOKENS:
            yield slice(start, end)
            start = end
            tokens = 0


@torch.no_grad()
def _logprobs(network: Network, items: Sequence[EncodedExample]) -> tuple[list[list[float]], list[list[int]]]:
    batch = network.collate(items)
    values = _fitting(network, batch)
    owners = batch.owners.cpu()
    sequences = sum(map(len, items))
    sums = torch.bincount(owners, values.cpu().double(), minlength=sequences)
    counts = torch.bincount(owners, minlength=sequences)
    return sums.view(len(items), -1).tolist(), counts.view(len(items), -1).tolist()


def _fitting(network: Network, batch: Batch) -> Tensor:
    """A model was loaded with room for short examples. For a long one, more of its blocks may have to leave."""
    while True:
        try:
            with network.autocast():
                return network.logprobs(batch)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            if not network.stream_more(parked.spare_ram(network.device)):
                raise


def scores(measured: Losses, count: int) -> Scores:
    """On the first `count` examples, and with nothing yet about answers."""
    loss = preference = None
    tokens = sum(row[0] for row in measured.counts[:count])
    if count:
        logprobs = np.array(measured.logprobs[:count])
        counts = np.array(measured.counts[:count])
        loss = float(-logprobs[:, 0].sum() / tokens)
        if logprobs.shape[1] == 2:
            means = logprobs / counts  # Sums would prefer whichever answer is shorter.
            preference = float((means[:, 0] > means[:, 1]).mean())
    perplexity = None if loss is None else math.exp(min(loss, 700))
    return Scores(loss, perplexity, None, preference, None, measured.general_loss, count, tokens, 0)


def gains(base: Losses, tuned: Losses) -> np.ndarray:
    """For each example, the rise in its log-probability, or in the chosen answer's lead."""
    rises = [np.subtract(after, before) for before, after in zip(base.logprobs, tuned.logprobs, strict=False)]
    return np.array([rise[0] - rise[1:].sum() for rise in rises])

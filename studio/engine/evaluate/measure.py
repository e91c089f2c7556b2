"""Measures a model on examples, within a time limit, and keeps each example's result for comparing."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch

from studio import paths
from studio.data.examples import Document
from studio.engine.evaluate import questions
from studio.engine.evaluate.questions import Question
from studio.engine.forward.network import Network
from studio.engine.generate.answers import generate, greedy
from studio.engine.text.corpus import Examples
from studio.engine.text.tokens import EncodedExample
from studio.events import Monitor
from studio.results.evaluation import Answer, Comparison, Scores

BATCH_TOKENS = 2048
ANSWER_BATCH = 16
ANSWER_BATCH_TOKENS = 4096
LONG_ANSWERS = 16
SHORT_ANSWERS = 256  # how many to write; exact match needs many, and they are cheap
LONGEST_ANSWER = 512
LONGEST_THOUGHT = 4096
SHOWN = 8


@dataclass(frozen=True)
class EvalSet:
    """What to measure: the losses of `examples[i]` for each i in `order`, and the answers to `asked`."""

    examples: Examples
    order: Sequence[int]
    asked: Sequence[Question]
    short_answers: bool

    def finished(self, measured: "Measurements") -> bool:
        return (len(measured.logprobs), measured.whole_answers) == (len(self.order), len(self.asked))

    def highest_token(self) -> int:
        losses = (side.ids.max() for index in self.order for side in self.examples[index])
        return int(max([*losses, *(max(question.ids) for question in self.asked)], default=0))

    def as_far_as(self, measured: "Measurements") -> "EvalSet":
        """The part that another model got through in its time."""
        return replace(
            self, order=self.order[: len(measured.logprobs)], asked=self.asked[: len(measured.answers)]
        )


@dataclass
class Measurements:
    """For each example and each of its sequences, the summed log-probability and the tokens summed."""

    logprobs: list[list[float]] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    whole_answers: int = 0  # the first so many, from batches that the time limit did not cut short
    general_loss: float = math.nan


def eval_set(examples: Examples, *, limit: int | None = None, answers: int | None = None) -> EvalSet:
    # Shuffled, since a limit on time or number must not pick one end of a sorted file.
    order = np.random.default_rng(0).permutation(len(examples))[:limit].tolist()
    found = filter(None, (questions.from_example(examples, index) for index in order))
    asked = list(islice(found, max(answers or 0, SHORT_ANSWERS)))
    brief = sum(bool(q.calls) or (len(q.expected.split()) <= 5 and len(q.expected) <= 64) for q in asked)
    short = examples.kind != "text" and brief >= 0.9 * len(asked)
    if answers is None:
        answers = SHORT_ANSWERS if short else LONG_ANSWERS
    return EvalSet(examples, order, asked[:answers], short)


def measure(
    eval_set: EvalSet, network: Network, monitor: Monitor, name: str, loss_s: float, answers_s: float
) -> Measurements:
    """Spends about `loss_s` seconds at most on losses, and what is left of them and `answers_s` on answers."""
    measured = Measurements()
    deadline = time.monotonic() + loss_s
    monitor.progress(f"Measuring {name}", 0, len(eval_set.order), "examples")
    general = [item for text in _general_text() for item in eval_set.examples.encoder.encode(Document(text))]
    logprobs, counts = _logprobs(network, general)
    measured.general_loss = -sum(row[0] for row in logprobs) / sum(row[0] for row in counts)
    for group in _groups([int(eval_set.examples.lengths[index]) for index in eval_set.order]):
        logprobs, counts = _logprobs(network, [eval_set.examples[index] for index in eval_set.order[group]])
        measured.logprobs += logprobs
        measured.counts += counts
        monitor.progress(f"Measuring {name}", group.stop, len(eval_set.order), "examples")
        if time.monotonic() > deadline:
            break
    start = max(time.monotonic(), deadline if math.isfinite(deadline) else -math.inf)
    _answer(eval_set, network, measured, monitor, f"Asking {name}", start + answers_s)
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
    with network.autocast():
        values = network.logprobs(batch)
    owners = batch.owners.cpu()
    sequences = sum(map(len, items))
    sums = torch.bincount(owners, values.cpu().double(), minlength=sequences)
    counts = torch.bincount(owners, minlength=sequences)
    return sums.view(len(items), -1).tolist(), counts.view(len(items), -1).tolist()


def _answer(
    eval_set: EvalSet, network: Network, measured: Measurements, monitor: Monitor, label: str, deadline: float
) -> None:
    if not eval_set.asked:
        return
    width = max(len(question.ids) for question in eval_set.asked)
    size = max(1, min(ANSWER_BATCH, ANSWER_BATCH_TOKENS // width))
    for start in range(0, len(eval_set.asked), size):
        monitor.progress(label, start, len(eval_set.asked), "answers")
        group = eval_set.asked[start : start + size]
        limit = min(LONGEST_ANSWER, 2 * max(question.expected_tokens for question in group) + 8)
        limit += min(LONGEST_THOUGHT, 2 * max(question.thought_tokens for question in group))
        with network.autocast():
            answers = generate(
                network.model,
                eval_set.examples.encoder,
                [question.ids for question in group],
                greedy(limit),
                monitor,
                tools=[question.tools for question in group],
                deadline=deadline,
            )
        monitor.check()
        measured.answers += answers
        # Counting only those that had finished would favour short answers.
        if any(answer.ending == "cut" for answer in answers):
            return
        measured.whole_answers = len(measured.answers)
        if time.monotonic() > deadline:
            return


def scores(eval_set: EvalSet, measured: Measurements, other: Measurements | None = None) -> Scores:
    """On the examples that `other` got through too."""
    other = other or measured
    count = min(len(measured.logprobs), len(other.logprobs))
    answered = min(measured.whole_answers, other.whole_answers)
    # Without examples the answers are only for show; text has no end to reach, nor one right answer.
    if not count or eval_set.examples.kind == "text":
        answered = 0
    loss = preference = exact = stops = None
    tokens = sum(row[0] for row in measured.counts[:count])
    if count:
        logprobs = np.array(measured.logprobs[:count])
        counts = np.array(measured.counts[:count])
        loss = float(-logprobs[:, 0].sum() / tokens)
        if logprobs.shape[1] == 2:
            means = logprobs / counts  # Sums would prefer whichever answer is shorter.
            preference = float((means[:, 0] > means[:, 1]).mean())
    if answered:
        given = list(zip(eval_set.asked, measured.answers[:answered], strict=False))
        stops = sum(answer.ending == "stop" for _, answer in given) / answered
        if eval_set.short_answers:
            exact = sum(question.is_answered_by(answer) for question, answer in given) / answered
    perplexity = None if loss is None else math.exp(min(loss, 700))
    return Scores(loss, perplexity, exact, preference, stops, measured.general_loss, count, tokens, answered)


def gains(base: Measurements, tuned: Measurements) -> np.ndarray:
    """For each example, the rise in its log-probability, or in the chosen answer's lead."""
    rises = [np.subtract(after, before) for before, after in zip(base.logprobs, tuned.logprobs, strict=False)]
    return np.array([rise[0] - rise[1:].sum() for rise in rises])


def comparisons(
    eval_set: EvalSet, measured: Measurements, base: Measurements | None
) -> tuple[Comparison, ...]:
    before = [answer.shown for answer in base.answers] if base else [None] * SHOWN
    rows = zip(eval_set.asked[:SHOWN], measured.answers, before, strict=False)
    return tuple(Comparison(q.prompt, q.expected, answer.shown, earlier) for q, answer, earlier in rows)

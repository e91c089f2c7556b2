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
from studio.engine.text.corpus import Corpus
from studio.engine.text.tokens import EncodedExample
from studio.events import Monitor
from studio.results.evaluation import Answer, Comparison, Scores

BATCH_TOKENS = 2048
ANSWER_BATCH, ANSWER_BATCH_TOKENS = 16, 4096
LONG_ANSWERS, SHORT_ANSWERS = 16, 256  # how many to write; exact match needs many, and they are cheap
LONGEST_ANSWER = 512
SHOWN = 8


@dataclass(frozen=True)
class EvalSet:
    """What to measure: the losses of `corpus[i]` for each i in `order`, and the answers to `asked`."""

    corpus: Corpus
    order: Sequence[int]
    asked: Sequence[Question]
    short_answers: bool

    def finished(self, marks: "Measurements") -> bool:
        return (len(marks.logprobs), marks.whole_answers) == (len(self.order), len(self.asked))

    def as_far_as(self, marks: "Measurements") -> "EvalSet":
        """The part that another model got through in its time."""
        return replace(self, order=self.order[: len(marks.logprobs)], asked=self.asked[: len(marks.answers)])


@dataclass
class Measurements:
    """For each example and each of its sequences, the summed log-probability and the tokens summed."""

    logprobs: list[list[float]] = field(default_factory=list)
    counts: list[list[int]] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    whole_answers: int = 0  # the first so many, from batches that the time limit did not cut short
    general_loss: float = math.nan


def eval_set(corpus: Corpus, *, limit: int | None = None, answers: int | None = None) -> EvalSet:
    # Shuffled, since a limit on time or number must not pick one end of a sorted file.
    order = np.random.default_rng(0).permutation(len(corpus))[:limit].tolist()
    found = filter(None, (questions.from_example(corpus, index) for index in order))
    asked = list(islice(found, max(answers or 0, SHORT_ANSWERS)))
    brief = sum(len(q.expected.split()) <= 5 and len(q.expected) <= 64 for q in asked)
    short = corpus.dataset.kind != "text" and brief >= 0.9 * len(asked)
    if answers is None:
        answers = SHORT_ANSWERS if short else LONG_ANSWERS
    return EvalSet(corpus, order, asked[:answers], short)


def measure(
    exam: EvalSet, network: Network, monitor: Monitor, name: str, loss_s: float, answers_s: float
) -> Measurements:
    """Spends about `loss_s` seconds at most on losses, and what is left of them and `answers_s` on answers."""
    marks, deadline = Measurements(), time.monotonic() + loss_s
    monitor.progress(f"Measuring {name}", 0, len(exam.order), "examples")
    general = [item for text in _general_text() for item in exam.corpus.encoder.encode(Document(text))]
    logprobs, counts = _logprobs(network, general)
    marks.general_loss = -sum(row[0] for row in logprobs) / sum(row[0] for row in counts)
    for group in _groups([int(exam.corpus.lengths[index]) for index in exam.order]):
        logprobs, counts = _logprobs(network, [exam.corpus[index] for index in exam.order[group]])
        marks.logprobs += logprobs
        marks.counts += counts
        monitor.progress(f"Measuring {name}", group.stop, len(exam.order), "examples")
        if time.monotonic() > deadline:
            break
    start = max(time.monotonic(), deadline if math.isfinite(deadline) else -math.inf)
    _answer(exam, network, marks, monitor, f"Asking {name}", start + answers_s)
    return marks


def _general_text() -> list[str]:
    return paths.resource("samples", "general.txt").read_text(encoding="utf-8").strip().split("\n\n")


def _groups(lengths: Sequence[int]) -> Iterator[slice]:
    """Neighbours that make up about one batch."""
    start = tokens = 0
    for end, length in enumerate(lengths, 1):
        tokens += length
        if end == len(lengths) or tokens + lengths[end] > BATCH_TOKENS:
            yield slice(start, end)
            start, tokens = end, 0


@torch.no_grad()
def _logprobs(network: Network, items: Sequence[EncodedExample]) -> tuple[list[list[float]], list[list[int]]]:
    batch = network.collate(items)
    with network.autocast():
        values = network.logprobs(batch)
    owners, sequences = batch.owners.cpu(), sum(map(len, items))
    sums = torch.bincount(owners, values.cpu().double(), minlength=sequences)
    counts = torch.bincount(owners, minlength=sequences)
    return sums.view(len(items), -1).tolist(), counts.view(len(items), -1).tolist()


def _answer(
    exam: EvalSet, network: Network, marks: Measurements, monitor: Monitor, label: str, deadline: float
) -> None:
    if not exam.asked:
        return
    width = max(len(question.ids) for question in exam.asked)
    size = max(1, min(ANSWER_BATCH, ANSWER_BATCH_TOKENS // width))
    for start in range(0, len(exam.asked), size):
        monitor.progress(label, start, len(exam.asked), "answers")
        group = exam.asked[start : start + size]
        limit = min(LONGEST_ANSWER, 2 * max(question.expected_tokens for question in group) + 8)
        with network.autocast():
            prompts = [question.ids for question in group]
            answers = generate(
                network.model, exam.corpus.encoder, prompts, greedy(limit), monitor, deadline=deadline
            )
        monitor.check()
        marks.answers += answers
        # Counting only those that had finished would favour short answers.
        if any(answer.ending == "cut" for answer in answers):
            return
        marks.whole_answers = len(marks.answers)
        if time.monotonic() > deadline:
            return


def scores(exam: EvalSet, marks: Measurements, other: Measurements | None = None) -> Scores:
    """On the examples that `other` got through too."""
    other = other or marks
    count, answered = (
        min(len(marks.logprobs), len(other.logprobs)),
        min(marks.whole_answers, other.whole_answers),
    )
    # Without examples the answers are only for show; text has no end to reach, nor one right answer.
    if not count or exam.corpus.dataset.kind == "text":
        answered = 0
    loss = preference = exact = stops = None
    tokens = sum(row[0] for row in marks.counts[:count])
    if count:
        logprobs, counts = np.array(marks.logprobs[:count]), np.array(marks.counts[:count])
        loss = float(-logprobs[:, 0].sum() / tokens)
        if logprobs.shape[1] == 2:
            means = logprobs / counts  # Sums would prefer whichever answer is shorter.
            preference = float((means[:, 0] > means[:, 1]).mean())
    if answered:
        given = list(zip(exam.asked, marks.answers[:answered], strict=False))
        stops = sum(answer.ending == "stop" for _, answer in given) / answered
        if exam.short_answers:
            exact = (
                sum(a.ending == "stop" and _plain(a.text) == _plain(q.expected) for q, a in given) / answered
            )
    perplexity = None if loss is None else math.exp(min(loss, 700))
    return Scores(loss, perplexity, exact, preference, stops, marks.general_loss, count, tokens, answered)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def gains(base: Measurements, tuned: Measurements) -> np.ndarray:
    """For each example, the rise in its log-probability, or in the chosen answer's lead."""
    rises = [np.subtract(after, before) for before, after in zip(base.logprobs, tuned.logprobs, strict=False)]
    return np.array([rise[0] - rise[1:].sum() for rise in rises])


def comparisons(exam: EvalSet, marks: Measurements, base: Measurements | None) -> tuple[Comparison, ...]:
    before = [answer.shown for answer in base.answers] if base else [None] * SHOWN
    rows = zip(exam.asked[:SHOWN], marks.answers, before, strict=False)
    return tuple(Comparison(q.prompt, q.expected, answer.shown, earlier) for q, answer, earlier in rows)

"""Loads and measures one model at a time, so that comparing two takes no more memory than using one."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from studio.engine import hardware
from studio.engine.evaluate import measure
from studio.engine.evaluate.exam import Exam
from studio.engine.evaluate.measure import Losses
from studio.engine.forward.network import Network
from studio.engine.generate.generator import Generator
from studio.engine.generate.predictions import Prediction, Predictor, Prompt
from studio.engine.model import embeddings, loader
from studio.engine.model.layers import context_length
from studio.events import Monitor
from studio.models.trained import TrainedModel
from studio.results.documents import Passage
from studio.results.evaluation import Answer, Scores
from studio.results.scores import Footprint, JudgeTrial, MarkedRow, Share
from studio.scoring import prompts
from studio.scoring.marks import DID_NOT_STOP, is_exact

BASELINE_ROWS = 32  # With a limit on time, a baseline answers so many at once, and at least these.
_ANSWER_ROOM = 16  # tokens


class Retrieval(NamedTuple):
    found: Sequence[Sequence[Passage]]  # for each question, the best first
    instruction: str


@dataclass(frozen=True)
class Measured:
    """`rows` is empty if the answers are not scored."""

    losses: Losses
    rows: list[MarkedRow]
    instruction: str  # what the model was told for those
    answers: list[Answer]  # Its own: nothing holds them, and a baseline is told nothing.
    footprint: Footprint
    open_book: list[MarkedRow]  # the same questions, after the passages that were retrieved for them

    def scores(self, exam: Exam, examples: int, answered: int) -> Scores:
        """On the first so many of each."""
        scores = measure.scores(self.losses, examples)
        if not self.rows:
            return scores
        answers = self.answers[:answered]
        exact = sum(map(is_exact, exam.cases, answers)) / answered
        return replace(
            scores,
            exact_match=exact if exam.marker.are_short else None,
            stop_rate=sum(answer.ending == "stop" for answer in answers) / answered,
            answered=answered,
        )


@dataclass(frozen=True)
class Evaluator:
    """No limit on time keeps the measured model from answering every question."""

    device: torch.device
    monitor: Monitor
    loss_s: float = math.inf  # for each model's losses
    baseline_s: float = math.inf  # for a baseline's answers

    def measure(
        self,
        exam: Exam,
        model: TrainedModel,
        name: str,
        instruction: str = "",
        *,
        is_baseline: bool = False,
        retrieval: Retrieval | None = None,
    ) -> Measured:
        told = exam.told(instruction)
        exams = [told, exam.with_passages(*retrieval, math.inf)] if retrieval else [told]
        with self._loaded(model, max(one.highest_token() for one in exams)) as network:
            longest = max((len(question.ids) for question in told.asked), default=0)
            if instruction and longest + _ANSWER_ROOM > context_length(network.model.config):
                self.monitor.warn(f"The prompt that tells the task is too long for {name}, and is left out.")
                told = exam
                instruction = ""
            deadline = time.monotonic() + self.baseline_s if is_baseline else math.inf
            generator = Generator(network, exam.encoder, self.monitor)
            ask = partial(self._answers, generator, f"Asking {name}", deadline, confidence=not is_baseline)
            is_asked_twice = is_baseline and bool(instruction) and not exam.marker.by_facts
            started = time.monotonic()
            predictions = ask(told, unheld=not is_asked_twice)
            footprint = self._footprint(model, network, len(predictions), time.monotonic() - started)
            own = ask(exam.unheld(), unheld=False) if is_asked_twice else predictions
            open_book = []
            if retrieval:  # It is what the model is up against, so no limit on time cuts it short.
                reading = exam.with_passages(*retrieval, context_length(network.model.config))
                label = f"Asking {name}, with retrieval"
                open_book = exam.marked(reading.answers(generator, self.monitor, label, confidence=False))
            del ask, generator  # with its cache
            label = f"Measuring {name}"
            losses = measure.losses(exam.examples, exam.order, network, self.monitor, label, self.loss_s)
            del network  # so that its memory can be released
        answers = [one.unheld or one.answer for one in own]
        return Measured(losses, exam.marked(predictions), instruction, answers, footprint, open_book)

    def judged(
        self, rows: Sequence[MarkedRow], judge: TrainedModel, tried_on: Sequence[MarkedRow]
    ) -> tuple[list[MarkedRow], JudgeTrial]:
        """The rows as the judge marks them, or as they are if it fails its trial."""
        encoder = loader.load_encoder(judge, 2**20)
        with self._loaded(judge, 0) as network:
            predictor = Predictor(Generator(network, encoder, self.monitor), prompts.JUDGING, self.monitor)

            def marked(some: Sequence[MarkedRow], label: str) -> list[MarkedRow]:
                chats = ([{"role": "user", "content": prompts.question_for_judge(row)}] for row in some)
                asked = [
                    Prompt(encoder.prompt_ids(chat, None, False, hush=True), max_tokens=1) for chat in chats
                ]
                found = list(some)
                for done, one in enumerate(predictor.predict(asked), 1):
                    self.monitor.progress(label, done, len(some), "rows")
                    note = f"The judge says {one.answer.text.lower()}, {one.confidence or 0:.0%} sure."
                    found[one.index] = replace(some[one.index], right=one.answer.text == "Yes", note=note)
                return found

            right, wrong = (
                Share(sum(bool(row.right) for row in marked(some, "Trying the judge")), len(some))
                for some in prompts.controls_for_judge(tried_on)
            )
            trial = JudgeTrial(judge.name, right, wrong)
            if not trial.is_passed:
                return list(rows), trial
            stopped = iter(marked([row for row in rows if row.note != DID_NOT_STOP], "Asking the judge"))
        return [
            replace(row, right=False) if row.note == DID_NOT_STOP else next(stopped) for row in rows
        ], trial

    def _footprint(self, model: TrainedModel, network: Network, answers: int, seconds: float) -> Footprint:
        weights = [*model.source.weight_files(), *([model.adapter.weights_file] if model.adapter else [])]
        return Footprint(
            name=model.name,
            parameters=network.model.num_parameters(),
            size_bytes=sum(file.stat().st_size for file in weights),
            answers_per_second=answers / seconds if seconds else None,
            place=str(self.device),
        )

    def _answers(
        self, generator: Generator, label: str, deadline: float, exam: Exam, *, confidence: bool, unheld: bool
    ) -> list[Prediction]:
        count = len(exam.asked)
        size = BASELINE_ROWS if math.isfinite(deadline) else max(count, 1)
        found: list[Prediction] = []
        for start in range(0, count, size):
            part = range(start, min(start + size, count))
            found += exam.answers(
                generator, self.monitor, label, confidence=confidence, unheld=unheld, part=part
            )
            if time.monotonic() > deadline:
                break
        return found

    @contextmanager
    def _loaded(self, model: TrainedModel, highest_token: int) -> Iterator[Network]:
        dtype = loader.compute_dtype(model, self.device, self.monitor)
        loaded = loader.load(model, self.device, dtype, self.monitor)
        embeddings.make_room(loaded, highest_token)
        try:
            with hardware.needing_memory(f"measure {model.name}", "Use a lower length limit, or 4 bits."):
                yield Network(loaded, dtype)
        finally:
            del loaded
            hardware.release_memory()

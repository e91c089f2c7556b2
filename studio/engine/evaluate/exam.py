"""What a model is measured on: the examples for its losses, and the questions for its answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from studio.engine.evaluate import questions
from studio.engine.evaluate.questions import Question
from studio.engine.generate.generator import Generator
from studio.engine.generate.predictions import Prediction, Predictor, Prompt
from studio.engine.text.corpus import Examples
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.results.documents import Passage
from studio.results.scores import MarkedRow, Metric
from studio.results.task import Task
from studio.scoring import prompts
from studio.scoring.background import Background
from studio.scoring.cases import Case
from studio.scoring.marks import Marker

UNMARKED_ANSWERS = 16
LONGEST_UNMARKED = 512  # tokens. An answer that is marked has room to be right.
LONGEST_THOUGHT = 4096
FACT_ROOM = 64  # tokens more for a fact, which a model that was not tuned puts in a sentence of its own
_LONG = 95  # the percentile
_GLIMPSES = 4
_GLIMPSE_TOKENS = 28
_SAMPLE = 256  # questions that show whether free text can be marked


@dataclass(frozen=True)
class Exam:
    """The losses of `examples[i]` for each i in `order`, and the answers to `asked`."""

    examples: Examples
    order: Sequence[int]
    asked: Sequence[Question]
    marker: Marker
    has_judge: bool = False

    @staticmethod
    def of(
        examples: Examples,
        task: Task,
        count: Callable[[Marker], int | None],
        *,
        limit: int | None = None,
        system_prompt: str | None = None,
        background: Background | None = None,
    ) -> "Exam":
        """`limit` is of the examples. `count` says how many of them to ask, or None for all."""
        # Shuffled, since a limit on time or number must not pick one end of a sorted file.
        order = np.random.default_rng(0).permutation(len(examples))[:limit].tolist()
        found = _questions(examples, order, task, system_prompt)
        if background and (background.rows or background.index):
            found = _sourced(found, background)
        sample = list(islice(found, _SAMPLE))
        by_facts = bool(background and background.is_about_documents)
        cases = [question.case for question in sample if question.case]
        # A few answers that come again and again look like labels, but choosing among them is not knowing them.
        marker = Marker(Task() if by_facts else task, cases, by_facts=by_facts)
        return Exam(examples, order, list(islice(chain(sample, found), count(marker))), marker)

    @staticmethod
    def glimpse(examples: Examples) -> "Exam":
        """The start of a few answers to training examples, which are only for show."""
        exam = Exam.of(examples, Task(), lambda _: None, limit=_GLIMPSES)
        asked = [
            replace(
                one, case=None, expected_tokens=min(one.expected_tokens, _GLIMPSE_TOKENS), thought_tokens=0
            )
            for one in exam.asked
        ]
        return replace(exam, order=[], asked=asked)

    @property
    def task(self) -> Task:
        return self.marker.task

    @property
    def cases(self) -> list[Case]:
        """Empty if the answers are not scored: plain text has no end to reach, and no right answer."""
        return [question.case for question in self.asked if question.case]

    @property
    def metric(self) -> Metric:
        """What a share of right answers is. With documents the answers are theirs, and the teacher only asked."""
        is_taught = any(case.provenance.written_by_model for case in self.cases)
        return "agreement" if is_taught and not self.marker.by_facts else "accuracy"

    def told(self, instruction: str) -> "Exam":
        return replace(self, asked=[one.told(instruction, self.examples.encoder) for one in self.asked])

    def with_passages(
        self, found: Sequence[Sequence[Passage]], instruction: str, most_tokens: float
    ) -> "Exam":
        """Each question after as many of its passages as leave room for the answer."""

        def fitted(question: Question, passages: Sequence[Passage]) -> Question:
            told = question.told(prompts.open_book(passages, instruction), self.encoder)
            fits = len(told.ids) + self._prompt(told).max_tokens <= most_tokens
            return told if fits or not passages else fitted(question, passages[:-1])

        return replace(self, asked=[fitted(*pair) for pair in zip(self.asked, found, strict=True)])

    def unheld(self) -> "Exam":
        """The same questions, with nothing to hold their answers to the task."""
        return replace(self, marker=Marker(Task(), self.cases))

    def highest_token(self) -> int:
        losses = (side.ids.max() for index in self.order for side in self.examples[index])
        labels = self.examples.encoder.tokenizer(
            " ".join(self.task.labels), add_special_tokens=False
        ).input_ids
        return int(max([*losses, *labels, *(max(question.ids) for question in self.asked)], default=0))

    def answers(
        self,
        generator: Generator,
        monitor: Monitor,
        label: str,
        *,
        confidence: bool,
        unheld: bool = True,
        part: range | None = None,
    ) -> list[Prediction]:
        """To all the questions or a `part` of them, in their order."""
        part = range(len(self.asked)) if part is None else part
        asked = [self._prompt(self.asked[place]) for place in part]
        predictor = Predictor(generator, self.task, monitor, confidence=confidence, unheld=unheld)
        monitor.progress(label, part.start, len(self.asked), "rows")
        found = []
        for prediction in predictor.predict(asked):
            found.append(prediction)
            monitor.progress(label, part.start + len(found), len(self.asked), "rows")
        return sorted(found, key=lambda prediction: prediction.index)

    def marked(self, predictions: Sequence[Prediction]) -> list[MarkedRow]:
        pairs = zip(self.cases, predictions, strict=False)
        return [self.marker.row(case, one.answer, one.confidence, one.unheld) for case, one in pairs]

    @property
    def encoder(self) -> Encoder:
        return self.examples.encoder

    @cached_property
    def _long_tokens(self) -> tuple[int, int]:
        """Those of a long answer and of a long thought. A good answer to a row with a short one may be as long."""
        counts = [(one.expected_tokens, one.thought_tokens) for one in self.asked]
        answer, thought = np.percentile(counts, _LONG, axis=0, method="higher")
        return int(answer), int(thought)

    def _prompt(self, question: Question) -> Prompt:
        answer, thought = self._long_tokens
        room = 2 * max(question.expected_tokens, answer) + (FACT_ROOM if self.marker.by_facts else 8)
        if not (self.marker.can_mark or self.has_judge):
            room = min(room, LONGEST_UNMARKED)
        thinking = min(LONGEST_THOUGHT, 2 * max(question.thought_tokens, thought))
        return Prompt(question.ids, question.tools, room, thinking)


def _sourced(found: Iterator[Question], background: Background) -> Iterator[Question]:
    """The user's own rows come first, so that no limit leaves them out; and first of those, any that the teacher answered."""

    def rank(question: Question) -> tuple[bool, bool]:
        known = background.rows.get(question.case.key) if question.case else None
        return (bool(known.written_by_model), not known.teacher_model_answer) if known else (False, True)

    ranked = sorted(found, key=rank) if background.rows else found
    return (replace(one, case=one.case and background.sourced(one.case)) for one in ranked)


def _questions(
    examples: Examples, order: Sequence[int], task: Task, system_prompt: str | None
) -> Iterator[Question]:
    seen = set()
    for index in order:
        question = questions.from_example(
            examples, index, prefers_calls=task.kind == "tools", system_prompt=system_prompt
        )
        if not question:
            continue
        # A long conversation can be several examples, which would all ask the same.
        row = (question.case.key, question.case.line) if question.case else index
        if row not in seen:
            seen.add(row)
            yield question

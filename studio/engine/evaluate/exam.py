"""What a model is measured on: the examples for its losses, and the questions for its answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from studio.engine.evaluate import questions
from studio.engine.evaluate.questions import Question
from studio.engine.generate.generator import Generator
from studio.engine.generate.predictions import Prediction, Predictor, Prompt
from studio.engine.text.corpus import Examples
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.results.scores import MarkedRow
from studio.results.task import Task
from studio.scoring.cases import Case
from studio.scoring.marks import Marker

UNMARKED_ANSWERS = 16
LONGEST_UNMARKED = 512  # tokens. An answer that is marked has room to be right.
LONGEST_THOUGHT = 4096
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
    ) -> "Exam":
        """`limit` is of the examples. `count` says how many of them to ask, or None for all."""
        # Shuffled, since a limit on time or number must not pick one end of a sorted file.
        order = np.random.default_rng(0).permutation(len(examples))[:limit].tolist()
        found = _questions(examples, order, task, system_prompt)
        sample = list(islice(found, _SAMPLE))
        marker = Marker(task, [question.case for question in sample if question.case])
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

    def told(self, instruction: str) -> "Exam":
        return replace(self, asked=[one.told(instruction, self.examples.encoder) for one in self.asked])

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
        prompts = [self._prompt(self.asked[place]) for place in part]
        predictor = Predictor(generator, self.task, monitor, confidence=confidence, unheld=unheld)
        monitor.progress(label, part.start, len(self.asked), "rows")
        found = []
        for prediction in predictor.predict(prompts):
            found.append(prediction)
            monitor.progress(label, part.start + len(found), len(self.asked), "rows")
        return sorted(found, key=lambda prediction: prediction.index)

    def marked(self, predictions: Sequence[Prediction]) -> list[MarkedRow]:
        pairs = zip(self.cases, predictions, strict=False)
        return [self.marker.row(case, one.answer, one.confidence, one.unheld) for case, one in pairs]

    @property
    def encoder(self) -> Encoder:
        return self.examples.encoder

    def _prompt(self, question: Question) -> Prompt:
        room = 2 * question.expected_tokens + 8
        if not (self.marker.can_mark or self.has_judge):
            room = min(room, LONGEST_UNMARKED)
        return Prompt(question.ids, question.tools, room, min(LONGEST_THOUGHT, 2 * question.thought_tokens))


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

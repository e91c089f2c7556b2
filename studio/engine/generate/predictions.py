"""Greedy answers to many prompts, held to what the task allows."""

from collections import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

from studio.data.examples import Tools
from studio.engine.generate.constraints import Constraint, Held
from studio.engine.generate.generator import Generator
from studio.engine.generate.json_grammar import JsonGrammar
from studio.engine.generate.labels import LabelConstraint, LabelSearch, LabelSet
from studio.engine.generate.requests import Generation, Request, greedy
from studio.events import Monitor
from studio.results.evaluation import Answer
from studio.results.task import Task

T = TypeVar("T")
# Work that yields requests, and goes on when all of them have ended.
_Work: TypeAlias = abc.Generator[list[Generation], None, T]

_MARKUP_TOKENS = 24  # to close a thought, and head the answer


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    tools: Tools = None
    max_tokens: int = 512  # of the answer. A label always has room.
    thought_tokens: int = 0  # on top of those. With none, a held answer comes with no thought.


@dataclass(frozen=True)
class Prediction:
    index: int  # of its prompt
    answer: Answer
    confidence: float | None = None  # the label's probability among the labels
    unheld: Answer | None = None  # what the model says by itself, if that was asked for and is different


class Predictor:
    """With `confidence` off, doubtful labels take no further requests. With `unheld` on, overruled answers take one."""

    def __init__(
        self,
        generator: Generator,
        task: Task,
        monitor: Monitor,
        *,
        confidence: bool = True,
        unheld: bool = False,
    ) -> None:
        encoder = generator.encoder
        self._generator = generator
        self._monitor = monitor
        self._wants_confidence = confidence
        self._wants_unheld = unheld
        self._labels = LabelSet(encoder, task.labels) if task.kind == "labels" and task.labels else None
        self._form: LabelSet | JsonGrammar | None = self._labels
        if task.kind == "json" and task.schema:
            self._form = JsonGrammar(encoder, task.schema, task.style)

    def predict(self, prompts: Iterable[Prompt]) -> Iterator[Prediction]:
        """Starts them in order as there is room, and yields each as it is done. Cancelling raises."""
        generator = self._generator
        unstarted = (self._predict(index, prompt) for index, prompt in enumerate(prompts))
        awaited: dict[_Work[Prediction], list[Generation]] = {}
        try:
            while True:
                while generator.wants_more and (work := next(unstarted, None)):
                    awaited[work] = next(work)
                if not awaited:
                    return
                has_ended = generator.step()
                self._monitor.check()
                for work, generations in list(awaited.items()) if has_ended else ():
                    if all(generation.answer for generation in generations):
                        try:
                            awaited[work] = next(work)
                        except StopIteration as done:
                            del awaited[work]
                            yield done.value
        finally:
            for generations in awaited.values():
                for generation in generations:
                    generation.cancel()

    def _predict(self, index: int, prompt: Prompt) -> _Work[Prediction]:
        if self._form is None:
            return Prediction(index, (yield from self._answer(prompt)))
        held: Held[Any] = Held(self._generator.encoder, prompt.ids, prompt.thought_tokens, self._form.start)
        answer = yield from self._answer(prompt, held)
        unheld = (yield from self._answer(prompt)) if held.bound and self._wants_unheld else answer
        own = unheld if unheld.shown != answer.shown else None
        if not self._labels or answer.ending != "stop":
            return Prediction(index, answer, None, own)
        confidence = (yield from self._confidence(prompt, held)) if self._wants_confidence else None
        # As the data spells it, whatever the template or the tokenizer made of it.
        return Prediction(
            index, replace(answer, text=_walk(held).at.node.label or "", calls=()), confidence, own
        )

    def _confidence(self, prompt: Prompt, held: Held[LabelConstraint]) -> _Work[float]:
        search = LabelSearch(_walk(held))
        before = [*prompt.ids, *held.tokens[: held.answer_at]]
        while branches := search.take_branches():
            walks = [LabelConstraint(branch) for branch in branches]
            fitting = [walk for walk in walks if len(before) + len(walk.at.tokens) < self._generator.context]
            if fitting:
                yield [
                    self._submit(Prompt([*before, *walk.at.tokens], max_tokens=1), walk) for walk in fitting
                ]
            for walk in walks:
                search.add(walk)
        return search.confidence

    def _answer(self, prompt: Prompt, constraint: Constraint | None = None) -> _Work[Answer]:
        generation = self._submit(prompt, constraint)
        yield [generation]
        assert generation.answer
        return generation.answer

    def _submit(self, prompt: Prompt, constraint: Constraint | None) -> Generation:
        limit = max(self._labels.longest if self._labels else 0, prompt.max_tokens)
        limit += prompt.thought_tokens + _MARKUP_TOKENS * bool(prompt.thought_tokens)
        return self._generator.submit(Request(prompt.ids, greedy(limit), prompt.tools, constraint))


def _walk(held: Held[LabelConstraint]) -> LabelConstraint:
    assert held.answer is not None
    return held.answer

"""Greedy answers to many prompts, held to what the task allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from studio.data.examples import Tools
from studio.engine.generate.answers import generate, greedy
from studio.engine.generate.batching import padded_batches
from studio.engine.generate.constraints import Constraint, Held
from studio.engine.generate.json_grammar import JsonGrammar
from studio.engine.generate.labels import LabelConstraint, LabelSearch, LabelSet
from studio.engine.model.layers import CausalLM, context_length, unwrapped
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.results.evaluation import Answer
from studio.results.task import Task

BATCH_PROMPTS = 32
BATCH_TOKENS = 4096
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
    """With `confidence` off, doubtful labels take no further passes. With `unheld` on, overruled answers take one."""

    def __init__(
        self,
        model: CausalLM,
        encoder: Encoder,
        task: Task,
        monitor: Monitor,
        *,
        confidence: bool = True,
        unheld: bool = False,
    ) -> None:
        self._model = model
        self._encoder = encoder
        self._monitor = monitor
        self._wants_confidence = confidence
        self._wants_unheld = unheld
        self._labels = LabelSet(encoder, task.labels) if task.kind == "labels" and task.labels else None
        self._form: LabelSet | JsonGrammar | None = self._labels
        if task.kind == "json" and task.schema:
            self._form = JsonGrammar(encoder, task.schema, task.style)

    def predict(self, prompts: Sequence[Prompt]) -> Iterator[Prediction]:
        """Yields a batch at a time, shortest prompts first. Cancelling raises."""
        for batch in _batches([len(prompt.ids) for prompt in prompts]):
            yield from self._batch(batch, [prompts[index] for index in batch])

    def _batch(self, indices: list[int], prompts: list[Prompt]) -> list[Prediction]:
        if self._form is None:
            return list(map(Prediction, indices, self._generate(prompts)))
        start = self._form.start
        held: list[Held[Any]] = [Held(self._encoder, one.ids, one.thought_tokens, start) for one in prompts]
        answers = self._generate(prompts, held)
        labelled = [n for n, answer in enumerate(answers) if self._labels and answer.ending == "stop"]
        confidences = self._confidences(prompts, held, labelled if self._wants_confidence else [])
        bound = [n for n, one in enumerate(held) if one.bound and self._wants_unheld]
        unheld = dict(zip(bound, self._generate([prompts[n] for n in bound]), strict=True))
        unheld = {n: free for n, free in unheld.items() if free.shown != answers[n].shown}
        for n in labelled:  # as the data spells it, whatever the template or the tokenizer made of it
            answers[n] = replace(answers[n], text=_walk(held[n]).at.node.label or "", calls=())
        return [
            Prediction(index, answers[n], confidences.get(n), unheld.get(n))
            for n, index in enumerate(indices)
        ]

    def _confidences(
        self, prompts: list[Prompt], held: list[Held[LabelConstraint]], which: list[int]
    ) -> dict[int, float]:
        searches = {n: LabelSearch(_walk(held[n])) for n in which}
        context = context_length(unwrapped(self._model).config)
        while branches := [(n, branch) for n in which for branch in searches[n].take_branches()]:
            starts = [
                [*prompts[n].ids, *held[n].tokens[: held[n].answer_at], *branch.tokens]
                for n, branch in branches
            ]
            walks = [LabelConstraint(branch) for _, branch in branches]
            fitting = [place for place, ids in enumerate(starts) if len(ids) < context]
            for batch in _batches([len(starts[place]) for place in fitting]):
                places = [fitting[place] for place in batch]
                self._generate(
                    [Prompt(starts[at], max_tokens=1) for at in places], [walks[at] for at in places]
                )
            for (n, _), walk in zip(branches, walks, strict=True):
                searches[n].add(walk)
        return {n: search.confidence for n, search in searches.items()}

    def _generate(self, prompts: list[Prompt], constraints: Sequence[Constraint] = ()) -> list[Answer]:
        if not prompts:
            return []
        limit = max(self._labels.longest if self._labels else 0, *(prompt.max_tokens for prompt in prompts))
        thought_tokens = max(prompt.thought_tokens for prompt in prompts)
        answers = generate(
            self._model,
            self._encoder,
            [prompt.ids for prompt in prompts],
            greedy(limit + thought_tokens + _MARKUP_TOKENS * bool(thought_tokens)),
            self._monitor,
            tools=[prompt.tools for prompt in prompts],
            constraints=constraints,
        )
        self._monitor.check()
        return answers


def _walk(held: Held[LabelConstraint]) -> LabelConstraint:
    assert held.answer is not None
    return held.answer


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of prompts of about one length, so that little of a batch is padding."""
    length = lengths.__getitem__
    return padded_batches(sorted(range(len(lengths)), key=length), length, BATCH_TOKENS, BATCH_PROMPTS)

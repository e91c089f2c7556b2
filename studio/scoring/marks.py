"""Marks an answer right or wrong, as its task has it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from studio.data.answers import folded
from studio.data.prepared.json_forms import value_of
from studio.data.rows import listed
from studio.results.evaluation import Answer
from studio.results.scores import MarkedRow
from studio.results.task import Task
from studio.scoring import structured
from studio.scoring.cases import Case, taken_apart
from studio.scoring.facts import fault_in
from studio.scoring.overlap import rouge_l

DID_NOT_STOP = "It did not stop."
_SHORT_WORDS = 5
_SHORT_CHARS = 64
_NEARLY_ALL = 0.9
_NAMED_FIELDS = 3
_FINAL = re.compile(r"(?:^|\s)#### *(\S[^\n]{0,63})\s*\Z|\\boxed\{(.{1,64})\}[\s$.\\\])]*\Z")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")


@dataclass(frozen=True)
class Mark:
    right: bool | None
    valid: bool | None = None
    fields: dict[str, bool] = field(default_factory=dict)
    note: str = ""


class Marker:
    """`can_mark` is false for free text, unless nearly all of `cases` are short or end in a final answer.

    Answers about documents are marked `by_facts`.
    """

    def __init__(self, task: Task, cases: Sequence[Case], *, by_facts: bool = False) -> None:
        self.task = task
        self.by_facts = by_facts
        checkable = sum(map(_has_one_answer, cases))
        self.can_mark = by_facts or task.has_one_right_answer or 0 < _NEARLY_ALL * len(cases) <= checkable
        self.are_short = 0 < _NEARLY_ALL * len(cases) <= sum(_is_short(case.expected) for case in cases)
        # Spellings of one label count as its commonest.
        self._spellings = {folded(label): label for label in reversed(task.labels)}
        self._labels = {_plain(label): self.label(label) for label in task.labels}

    def label(self, text: str) -> str:
        """As the task spells it. One that the task lacks stays as it is."""
        return self._spellings.get(folded(text), text.strip())

    def row(
        self, case: Case, answer: Answer, confidence: float | None = None, unheld: Answer | None = None
    ) -> MarkedRow:
        """`unheld` is what the model says when nothing holds it, if that is not `answer`."""
        mark = self.mark(case, answer)
        row = MarkedRow(
            key=case.key,
            line=case.line,
            prompt=case.prompt,
            expected=case.expected,
            answer=answer.shown,
            confidence=confidence,
            source=case.provenance.source,
            passage=case.provenance.source_text,
            written_by_model=case.provenance.written_by_model,
            **vars(mark),
        )
        if self.task.kind == "text":
            return replace(row, overlap=rouge_l(case.text, answer.text))
        if self.task.kind == "labels":
            named = self._labels.get(_plain(row.answer), row.answer)
            row = replace(row, expected=self.label(case.text), answer=named)
        if self.task.kind == "tools":  # Nothing holds a call.
            return row
        free = self.mark(case, unheld) if unheld else mark
        shown = unheld.shown if unheld else None
        return replace(row, unheld=shown, unheld_right=free.right, unheld_valid=free.valid)

    def mark(self, case: Case, answer: Answer) -> Mark:
        """The thought is not marked, nor the words around a call."""
        # A model whose template has no form for thoughts or calls writes the data's own tags.
        _, text, tagged = taken_apart({"content": answer.text})
        answer = replace(answer, text=text, calls=answer.calls or tagged)
        if not self.can_mark:
            return Mark(None, note="" if answer.ending == "stop" else DID_NOT_STOP)
        rules = {"labels": self._label, "json": self._json, "tools": _calls, "text": _text}
        mark = _fact(case, answer) if self.by_facts else rules[self.task.kind](case, answer)
        if answer.ending == "stop":
            return mark
        return Mark(False, mark.valid and False, dict.fromkeys(mark.fields, False), DID_NOT_STOP)

    def _label(self, case: Case, answer: Answer) -> Mark:
        given = self._labels.get(_plain(answer.text))
        expected = self.label(case.text)
        if given is None:
            return Mark(False, False, note="It is none of the labels.")
        is_known = folded(expected) in self._spellings
        return Mark(given == expected, True, note="" if is_known else "The model never learnt this label.")

    def _json(self, case: Case, answer: Answer) -> Mark:
        expected = value_of(case.text)
        given = value_of(answer.text)
        fields = structured.field_marks(expected, given)
        if given is None:
            return Mark(False, False, fields, "It is not JSON.")
        fault = structured.schema_fault(given, self.task.schema or {})
        return Mark(structured.is_same(expected, given), not fault, fields, fault or _wrong(fields))


def _calls(case: Case, answer: Answer) -> Mark:
    """Where no call is expected, any words are right."""
    fields = structured.call_marks(case.calls, answer.calls)
    fault = structured.call_fault(answer.calls, case.tools)
    if case.calls and not answer.calls:
        fault = "It made no call that can be read."
    return Mark(all(fields.values()), not fault, fields, fault or _wrong(fields))


def _text(case: Case, answer: Answer) -> Mark:
    if case.calls or answer.calls:
        return Mark(_calls(case, answer).right)
    if final := _final(case.text):
        return Mark(_final(answer.text) == final)
    return Mark(_plain(answer.text) == _plain(case.text))


def _fact(case: Case, answer: Answer) -> Mark:
    about = case.provenance
    fault = fault_in(
        answer.text, question=case.prompt, expected=case.text, fact=about.fact, passage=about.source_text
    )
    return Mark(not fault, note=fault)


def is_exact(case: Case, answer: Answer) -> bool:
    """Whatever the task: whether it stops, and has the expected words but for case, spacing and a full stop."""
    return answer.ending == "stop" and _plain(answer.shown) == _plain(case.expected)


def _has_one_answer(case: Case) -> bool:
    return bool(case.calls or _is_short(case.text) or _final(case.text))


def _is_short(text: str) -> bool:
    return len(text.split()) <= _SHORT_WORDS and len(text) <= _SHORT_CHARS


def _final(text: str) -> str:
    r"""What a worked answer ends in: "#### 42", or \boxed{42}."""
    found = _FINAL.search(text)
    return _THOUSANDS.sub("", _plain(found[1] or found[2])) if found else ""


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _wrong(fields: dict[str, bool]) -> str:
    names = [name for name, is_right in fields.items() if not is_right]
    return f"Wrong: {listed(names, _NAMED_FIELDS)}" if names else ""

"""What the recipes share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from studio.results.documents import Passage
from studio.results.synthesis import Sample
from studio.synthesis.session import Session
from studio.synthesis.teacher import Query, Reply

T = TypeVar("T")
Row = dict[str, Any]
MOST_EXAM_ROWS = 200  # They score a model to within about 5 points.
DUPLICATE = "near-duplicate"


@dataclass
class Written:
    train: list[Row] = field(default_factory=list)
    exam: list[Row] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)  # none if nothing of the teacher's was kept
    dropped: Counter[str] = field(default_factory=Counter)  # for each reason
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, by their dotted keys
    passages: Sequence[Passage] = ()
    answers: Sequence[Reply] = ()  # those that tell the teacher's speed at the student's task


class Recipe(Protocol):
    items: int  # facts or prompts
    most_further_queries: int  # that the first replies can lead to

    def first_queries(self) -> list[Query]: ...

    def preview(self, session: Session) -> Written:
        """From a few of the first queries."""

    def write(self, session: Session) -> Written: ...


def spread(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` of them, from start to end."""
    count = min(count, len(items))
    return [items[(2 * place + 1) * len(items) // (2 * count)] for place in range(count)]


def why_empty(reply: Reply) -> str:
    if reply.refusal:
        return f"refused, with {reply.refusal}"
    return (
        "no usable reply" if reply.is_whole or reply.text else "cut off while thinking (see --thought-tokens)"
    )

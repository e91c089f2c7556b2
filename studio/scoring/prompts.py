"""What a model is told: the task, if it was not tuned for it, or how to judge an answer."""

import json
from collections.abc import Sequence
from dataclasses import replace

from studio.results.documents import Passage
from studio.results.scores import MarkedRow
from studio.results.task import Task

JUDGING = Task("labels", ("Yes", "No"))
_CONTROL_ROWS = 16
_JUDGED_CHARS = 4000  # of each text


def instruction_for(task: Task, chosen: str = "auto", *, by_facts: bool = False) -> str:
    """Tools describe themselves, and free text has nothing to name."""
    if chosen != "auto":
        return chosen.strip()
    if by_facts:
        return "Answer this question in one short sentence."
    if task.kind == "labels":
        labels = "\n".join(sorted(task.labels))  # The commonest first would be a hint.
        return (
            f"Classify the text below. Answer with exactly one of these labels, and nothing else:\n{labels}"
        )
    if task.kind == "json" and task.schema:
        schema = json.dumps(task.schema, ensure_ascii=False)
        return f"Answer the text below with JSON that follows this schema, and nothing else:\n{schema}"
    return ""


def open_book(passages: Sequence[Passage], instruction: str) -> str:
    """What comes before a question. The best passage is last, where a small model heeds it most."""
    texts = [passage.titled for passage in reversed(passages)]
    return "\n\n".join(filter(None, [*texts, f"{'Use the text above.' * bool(texts)} {instruction}".strip()]))


def question_for_judge(row: MarkedRow) -> str:
    return (
        f"Question:\n{_clipped(row.prompt)}\n\n"
        f"Reference answer:\n{_clipped(row.expected)}\n\n"
        f"Answer to check:\n{_clipped(row.answer)}\n\n"
        "Is the answer to check correct, going by the reference answer? Its wording may differ. Say Yes or No."
    )


def controls_for_judge(rows: Sequence[MarkedRow]) -> tuple[list[MarkedRow], list[MarkedRow]]:
    """Some rows with their expected answer, and the same with another row's or, if that is no other, the question."""
    rows = rows[:_CONTROL_ROWS]
    others = [*rows[1:], *rows[:1]]
    pairs = zip(rows, others, strict=True)
    return (
        [replace(row, answer=row.expected) for row in rows],
        [
            replace(row, answer=row.prompt if row.expected == other.expected else other.expected)
            for row, other in pairs
        ],
    )


def _clipped(text: str) -> str:
    half = _JUDGED_CHARS // 2
    return text if len(text) <= _JUDGED_CHARS else f"{text[:half]} … {text[-half:]}"

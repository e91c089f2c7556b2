"""The figures over marked rows."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from studio.results.scores import Cutoff, LabelScore, MarkedRow, Metric, Share, TaskScore, TaskScores
from studio.results.task import Task

MOST_FIELDS = 200  # Where the keys are data, each may occur once.


def task_scores(task: Task, rows: Sequence[MarkedRow]) -> TaskScores:
    labelled = rows if task.kind == "labels" else ()
    labels = _labels(labelled)
    confusion: dict[str, dict[str, int]] = {label.label: {} for label in labels}
    for (expected, answer), count in Counter((row.expected, row.answer) for row in labelled).items():
        confusion[expected][answer] = count
    overlaps = [row.overlap for row in rows if row.overlap is not None]
    return TaskScores(
        rows=len(rows),
        accuracy=share(row.right for row in rows),
        valid=share(row.valid for row in rows),
        unheld_accuracy=share(row.unheld_right for row in rows),
        unheld_valid=share(row.unheld_valid for row in rows),
        labels=labels,
        confusion=confusion,
        cutoffs=_cutoffs(labelled),
        fields=_fields(rows),
        overlap=sum(overlaps) / len(overlaps) if overlaps else None,
    )


def task_score(
    task: Task, rows: Sequence[MarkedRow], judge: str | None = None, metric: Metric = "accuracy"
) -> TaskScore:
    """The share of right rows, under the name `metric`, or, where nothing marks the rows, the overlap."""
    asked = sorted((row.prompt, row.expected) for row in rows)
    fingerprint = hashlib.sha256(ascii((task.kind, judge, asked)).encode()).hexdigest()[:16]
    accuracy = share(row.right for row in rows)
    if accuracy:
        return TaskScore(task.kind, metric, accuracy.value, len(rows), fingerprint, accuracy.interval)
    return TaskScore(task.kind, "overlap", sum(map(points, rows)) / len(rows), len(rows), fingerprint)


def points(row: MarkedRow) -> float:
    """What the row adds to the task's score, from 0 to 1."""
    return (row.overlap or 0.0) if row.right is None else float(row.right)


def share(marks: Iterable[bool | None]) -> Share | None:
    known = [mark for mark in marks if mark is not None]
    return Share(sum(known), len(known)) if known else None


def _labels(rows: Sequence[MarkedRow]) -> tuple[LabelScore, ...]:
    expected = Counter(row.expected for row in rows)
    answered = Counter(row.answer for row in rows)
    right = Counter(row.expected for row in rows if row.right)
    names = sorted(expected | answered, key=lambda label: (-expected[label], label))
    return tuple(LabelScore(label, expected[label], answered[label], right[label]) for label in names)


def _cutoffs(rows: Sequence[MarkedRow]) -> tuple[Cutoff, ...]:
    """One for each confidence, since no threshold can part rows that share one."""
    marks = [(row.confidence, bool(row.right)) for row in rows if row.confidence is not None]
    surest_first = sorted((mark for mark in marks if math.isfinite(mark[0])), reverse=True)
    cutoffs = []
    taken = 0
    right = 0
    for confidence, group in groupby(surest_first, key=lambda mark: mark[0]):
        tied = [is_right for _, is_right in group]
        taken += len(tied)
        right += sum(tied)
        cutoffs.append(Cutoff(confidence, Share(taken, len(rows)), Share(right, taken)))
    return tuple(cutoffs)


def _fields(rows: Sequence[MarkedRow]) -> dict[str, Share]:
    present = Counter(name for row in rows for name in row.fields)
    right = Counter(name for row in rows for name, is_right in row.fields.items() if is_right)
    return {name: Share(right[name], count) for name, count in present.most_common(MOST_FIELDS)}

"""Sets another way of doing the task beside the model, row by row."""

import math
from collections.abc import Sequence

from studio.results.scores import Baseline, BaselineKind, MarkedRow, Standing
from studio.scoring.figures import points

SIGNIFICANCE = 0.05


def sign_test(wins: int, losses: int) -> float:
    """The two-sided chance of so uneven a split by luck. On right and wrong, it is McNemar's exact test."""
    count = wins + losses
    log_all = math.lgamma(count + 1) - count * math.log(2)
    tail = (log_all - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * sum(map(math.exp, tail)))


def standing(rows: Sequence[MarkedRow], others: Sequence[MarkedRow]) -> tuple[Standing, float]:
    """Of `rows` against `others`, with the p-value."""
    leads = [points(row) - points(other) for row, other in zip(rows, others, strict=True)]
    wins = sum(lead > 0 for lead in leads)
    losses = sum(lead < 0 for lead in leads)
    p_value = sign_test(wins, losses)
    if p_value >= SIGNIFICANCE:
        return "level", p_value
    return "better" if wins > losses else "worse", p_value


def baseline(
    kind: BaselineKind,
    name: str,
    rows: Sequence[MarkedRow],
    own_rows: Sequence[MarkedRow],
    *,
    instruction: str = "",
    detail: str = "",
) -> Baseline:
    """`rows` are the baseline's, and may be only the first of those that the model answered."""
    own_rows = own_rows[: len(rows)]
    place, p_value = standing(rows, own_rows)
    return Baseline(
        kind=kind,
        name=name,
        value=sum(map(points, rows)) / len(rows),
        own_value=sum(map(points, own_rows)) / len(rows),
        rows=len(rows),
        p_value=p_value,
        standing=place,
        answers=tuple(row.answer for row in rows),
        marks=tuple(row.right for row in rows),
        instruction=instruction,
        detail=detail,
    )

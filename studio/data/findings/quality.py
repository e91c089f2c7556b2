"""Left-over columns that mark some rows as poor: a score, a flag or a verdict; or as held out."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import median_high
from typing import Any

from studio.config.data import CONDITION
from studio.data.columns import typeable
from studio.data.findings.evidence import Evidence, Seen, word_set
from studio.data.mapping.cell_path import CellPath
from studio.data.mapping.conditions import OR_EMPTY, Condition, is_empty, score, verdict
from studio.data.mapping.sample import Sample
from studio.data.mapping.vocabulary import name_words
from studio.data.messages import as_text
from studio.data.messages.marks import THUMBS_DOWN
from studio.data.rows import quoted
from studio.data.sources.splits import HELD_OUT, role_of
from studio.results.data import Finding, Remedy

_MAX_COLUMNS = 200
_FEW_VALUES = 11
_RANK = re.compile(r"\d{1,3}")
_SCALES = (1, 4, 5, 10, 100)
_GOOD_PART = 0.7  # of a scale: 4 stars of 5, or 7 points of 10

# What a word in a column's name says about it.
_SCORES = word_set(
    "score scores rating rated stars quality reward helpfulness correctness accuracy csat satisfaction grade "
    "bewertung qualität qualité calidad puntuación valoración qualidade оценка качество рейтинг 评分 质量 評価"
)
_PASSES = word_set(
    "correct approved accepted verified valid validated passed pass ok keep good helpful reviewed checked safe "
    "success successful usable useful include thumb thumbs liked feedback vote label desirable preferred chosen "
    "selected weight solved resolved korrekt richtig hilfreich geprüft freigegeben validé utile aprobado correcto útil "
    "верно полезно 正确 通过 有用 满意 承認"
)
_FAILS = word_set(
    "flagged flag rejected incorrect wrong bad invalid toxic toxicity spam unsafe harmful nsfw deleted outdated "
    "obsolete exclude excluded hallucination hallucinated error failed"
)
_ABOUT_ANSWERS = word_set(
    "chosen rejected preferred label response answer a b"
)  # Not of a whole pair, or of plain text.
# These score the question.
_OTHER_MEASURES = word_set(
    "difficulty complexity verbosity sentiment similarity credit risk priority count id length school"
)
_POOR = word_set(
    "poor wrong incorrect rejected fail failed invalid spam unhelpful unacceptable outdated obsolete draft "
    "flagged falsch abgelehnt schlecht mauvais rejeté malo incorrecto rechazado"
).union(THUMBS_DOWN)
_SPLITS = word_set("split set partition")


def quality_columns(evidence: Evidence, unused: Sequence[str]) -> dict[str, Finding]:
    """The finding of each column that has one."""
    names = list(unused[:_MAX_COLUMNS])
    sample = Sample([{name: row.cells.get(name) for name in names} for row in evidence.rows])
    found = {}
    for path in [*map(CellPath, names), *sample.paths]:
        is_in_list = any(isinstance(step, int) for step in path.steps)
        if path.column in found or is_in_list or isinstance(sample.first(path), list | dict):
            continue
        if finding := _finding(evidence, path, list(sample.cells(path))):
            found[path.column] = finding
    return found


def _finding(evidence: Evidence, path: CellPath, cells: list[Any]) -> Finding | None:
    named = name_words(path.name)
    values = Counter(as_text(cell).strip().casefold() for cell in cells if not is_empty(cell))
    held_out = {value for value in values if named & _SPLITS and role_of(value) in HELD_OUT}
    test = _without(held_out) or _test(named, values, evidence.dataset.kind)
    # Rows that nobody has scored are not poor, and a file that lacks the column may be missed by the evidence.
    may_be_empty = values.total() < len(cells) or len(evidence.dataset.about["files"]) > 1
    if test.startswith(("<", ">")) and may_be_empty:
        test += OR_EMPTY
    written = f"{typeable(str(path))} {test}"
    if not test or not CONDITION.fullmatch(written):
        return None
    condition = Condition.parse(written)
    good = [row for row, cell in zip(evidence.rows, cells, strict=True) if condition.is_met(cell)]
    if len(good) in (0, len(cells)) or _loses_a_label(evidence, good):
        return None
    share = evidence.share(len(cells) - len(good))
    remedies = (Remedy(f"Keep rows where {written}", {"where": [*evidence.dataset.about["where"], written]}),)
    if held_out:
        text = f"{quoted(path)} sets {share} aside for testing, and they are trained like the rest."
        return Finding("split_column", "warning", text, remedies=remedies)
    text = (
        f"{quoted(path)} seems to mark quality, and is not used. "
        f"It marks {share} as poor, and they are trained like the rest."
    )
    return Finding("quality_column", "warning", text, remedies=remedies)


def _test(named: set[str], values: Counter[str], kind: str) -> str:
    """The sign and value of the condition that good rows meet, if the column looks like a mark of quality."""
    if not values or named & _OTHER_MEASURES or (kind != "conversations" and named & _ABOUT_ANSWERS):
        return ""
    is_inverse = _says(named, _FAILS)
    is_score = _says(named, _SCORES) or "toxicity" in named
    numbers = [number for value in values.elements() if (number := score(value)) is not None]
    verdicts = set(map(verdict, values))
    # A third word, such as "neutral", leaves the thumbs what they are. A third number makes them a scale.
    are_verdicts = None not in verdicts or (len(verdicts) == 3 and not numbers and len(values) <= _FEW_VALUES)
    if is_inverse or is_score or _says(named, _PASSES):
        if values.keys() == {"x"}:
            return "!= x" if is_inverse else "= x"
        if are_verdicts and is_inverse:
            return "!= true"
        # Beside a "no", a blank is a row that nobody has judged. Beside "yes" alone, it is the no.
        if are_verdicts:
            return "!= false" if "false" in verdicts else "= true"
    if is_score and len(numbers) >= 0.9 * values.total():
        return _bound(numbers, is_inverse)
    if len(values) > _FEW_VALUES:
        return ""
    if named == {"rank"} and all(map(_RANK.fullmatch, values)):
        return f"= {min(map(int, values))}"
    return _without(values.keys() & (_POOR | {"low"} if is_score and not is_inverse else _POOR))


def _says(named: set[str], words: frozenset[str]) -> bool:
    """Chinese and Japanese names have no spaces between their words."""
    unspaced = [word for word in words if word >= "\u3040"]
    return any(one in words or any(word in one for word in unspaced) for one in named)


def _without(values: set[str]) -> str:
    return f"!= {'|'.join(sorted(values))}" if values else ""


def _bound(numbers: list[float], is_inverse: bool) -> str:
    if min(numbers) < 0:
        return "<= 0" if is_inverse else ">= 0"
    top = next((top for top in _SCALES if top >= max(numbers)), max(numbers))
    if is_inverse:
        return f"< {top / 2:g}"
    bound = _GOOD_PART * top
    if all(number.is_integer() for number in numbers):
        bound = math.ceil(bound)
    if top > 10 or bound > max(numbers):  # Votes, say, have no scale.
        bound = min(bound, median_high(numbers))
    return f">= {bound:g}"


def _loses_a_label(evidence: Evidence, good: list[Seen]) -> bool:
    """Then the column is about what is labelled, as a review's stars are, and not about the label's quality."""
    if evidence.selection.answers.task != "labels":
        return False
    left = Counter(row.answer for row in good)
    labels = Counter(row.answer for row in evidence.rows)
    common = [label for label, rows in labels.items() if rows >= max(3, len(evidence.rows) / 10)]
    return any(left[label] <= labels[label] / 10 for label in common)

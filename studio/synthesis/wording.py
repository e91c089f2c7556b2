"""How alike two texts are in their wording. Small words count, unlike in `scoring.terms`."""

import re
from collections.abc import Set

NEARLY_THE_SAME = 0.8
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han: each character is a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def similarity(one: Set[str], other: Set[str]) -> float:
    """The share of their words that both have: Jaccard's index."""
    return len(one & other) / (len(one | other) or 1)

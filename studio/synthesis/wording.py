"""How alike two texts are in their wording. Small words count, unlike in `scoring.terms`."""

import functools
import re
from collections.abc import Set

from studio.scoring.terms import UNSPACED

NEARLY_THE_SAME = 0.8
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+")


@functools.lru_cache(2**12)
def words(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def similarity(one: Set[str], other: Set[str]) -> float:
    """The share of their words that both have: Jaccard's index."""
    return len(one & other) / (len(one | other) or 1)

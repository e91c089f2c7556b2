"""Starts that have been computed, for any later prompt that begins the same way: a system prompt, or a chat so far."""

import bisect
from dataclasses import dataclass

import numpy as np

from studio.engine.forward.batches import common_start
from studio.engine.generate.cache import BLANK, Cache

_MOST = 512
_MOST_WITH_STATES = 8  # Each of Qwen3.5 4B's takes 50 MB.


@dataclass(frozen=True, eq=False)
class Prefix:
    """Keys and values serve as far as two prompts agree. The states in `slot` serve only after the very last token."""

    ids: np.ndarray
    places: np.ndarray
    slot: int = BLANK


class Prefixes:
    """Each holds its places and its slot. Those that were used longest ago go first."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_age: dict[bytes, Prefix] = {}
        self._sorted: list[bytes] = []  # So the ones that agree longest with a prompt are its neighbours.

    def add(self, prefix: Prefix) -> None:
        key = prefix.ids.tobytes()
        if key in self._by_age:
            return
        self.hold(prefix)
        self._by_age[key] = prefix
        bisect.insort(self._sorted, key)
        if len(self._sorted) > (_MOST_WITH_STATES if self._cache.has_states else _MOST):
            self.evict()

    def longest(self, ids: np.ndarray) -> Prefix:
        """It leaves at least one token to compute."""
        usable = self._whole_prefixes(ids) if self._cache.has_states else self._neighbours(ids)
        if not usable:
            return Prefix(ids[:0], ids[:0])
        best = max(usable, key=lambda prefix: common_start(prefix.ids, ids))
        key = best.ids.tobytes()
        self._by_age[key] = self._by_age.pop(key)
        length = common_start(best.ids, ids)
        return Prefix(ids[:length], best.places[:length], best.slot)

    def agreement(self, ids: np.ndarray) -> int:
        """How far any prefix agrees with `ids`, whether or not its states would serve."""
        return max((common_start(prefix.ids, ids) for prefix in self._neighbours(ids)), default=0)

    def evict(self) -> bool:
        """False if none was left."""
        key = next(iter(self._by_age), None)
        if key is None:
            return False
        self._sorted.remove(key)
        self.release(self._by_age.pop(key))
        return True

    def hold(self, prefix: Prefix) -> None:
        self._cache.places.hold(prefix.places)
        self._cache.slots.hold(np.array([prefix.slot]))

    def release(self, prefix: Prefix) -> None:
        self._cache.places.release(prefix.places)
        self._cache.slots.release(np.array([prefix.slot]))

    def _neighbours(self, ids: np.ndarray) -> list[Prefix]:
        after = bisect.bisect(self._sorted, ids.tobytes())
        return [self._by_age[key] for key in self._sorted[max(after - 1, 0) : after + 1]]

    def _whole_prefixes(self, ids: np.ndarray) -> list[Prefix]:
        return [
            prefix for prefix in self._by_age.values() if common_start(prefix.ids, ids) == len(prefix.ids)
        ]

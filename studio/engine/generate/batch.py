"""The running batch, which requests join and leave between steps (Yu et al. 2022, "Orca")."""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np

from studio.engine.forward.batches import common_start
from studio.engine.generate import sampling
from studio.engine.generate.cache import BLANK, Pool
from studio.engine.generate.limits import Limits
from studio.engine.generate.passes import Passes
from studio.engine.generate.prefixes import Prefix, Prefixes
from studio.engine.generate.requests import Generation
from studio.engine.generate.rows import Part

PAGE = 256  # places that an answer takes at a time
_KEPT_TOKENS = 16_384  # The cache grows to this before it forgets a prefix.
_WORTH_A_STATE = 16  # tokens that a saved state must spare
_KEYS_PER_TOKEN = 16  # Gathering so many cached keys takes about the memory of computing one token.
# A pass for prompts stalls every answer, so a full batch waits until this part of it is free.
_JOIN_TOGETHER = 8


@dataclass(eq=False)
class _Sequence:
    generation: Generation
    prompt: np.ndarray  # with any of the answer that it had before it was put back
    places: np.ndarray
    slot: int
    computed: int  # tokens
    fork: int = 0  # Other prompts part from this one here, so its states are saved for them.

    @property
    def is_reading(self) -> bool:
        return self.computed < len(self.prompt)


class Batch:
    def __init__(self, passes: Passes, limits: Limits) -> None:
        self._passes = passes
        self._limits = limits
        self._cache = passes.cache
        self._prefixes = Prefixes(self._cache)
        self._running: list[_Sequence] = []  # oldest first

    def advance(self, waiting: deque[Generation]) -> None:
        self._retire()
        before = len(self._running)
        self._read_prompts(waiting)
        self._retire()
        # While the batch fills, a step would be of a size that is soon outgrown.
        is_filling = len(self._running) > before and self._may_join(waiting)
        if not is_filling:
            self._write(waiting)
            self._retire()

    def _may_join(self, waiting: deque[Generation]) -> bool:
        most = self._limits.requests
        return bool(waiting) and most - len(self._running) >= min(
            len(waiting), max(1, most // _JOIN_TOGETHER)
        )

    def _read_prompts(self, waiting: deque[Generation]) -> None:
        """One pass, of which only the last part can leave its prompt unfinished."""
        unfinished = [sequence for sequence in self._running if sequence.is_reading]
        may_join = self._may_join(waiting)
        reading: list[_Sequence] = []
        parts: list[Part] = []
        starts: dict[int, Prefix] = {}  # by the slot that goes on from it
        budget = self._limits.pass_tokens
        while budget > 0:
            sequence = unfinished.pop() if unfinished else may_join and self._join(waiting, starts)
            if not sequence:
                break
            start = sequence.computed
            end = min(sequence.fork if sequence.fork > start else len(sequence.prompt), start + budget)
            parts.append(Part(sequence.prompt[start:end], start, sequence.places[:end], sequence.slot))
            reading.append(sequence)
            sequence.computed = end
            budget -= end - start + start // _KEYS_PER_TOKEN
            if sequence.is_reading:
                break
            if not self._cache.has_states:
                self._prefixes.add(Prefix(sequence.prompt, sequence.places[:end]))
        if not parts:
            return

        if starts and self._cache.has_states:
            self._cache.copy_states((prefix.slot for prefix in starts.values()), starts)
        for prefix in starts.values():
            self._prefixes.release(prefix)
        ready = [sequence.generation for sequence in reading if not sequence.is_reading]
        logits = self._passes.prompts(parts, len(ready))
        if reading[-1].computed == reading[-1].fork:
            self._save_fork(reading[-1])
        if ready:
            sampling.extend(ready, logits)

    def _join(self, waiting: deque[Generation], starts: dict[int, Prefix]) -> _Sequence | None:
        """The first that waits, if there is room for it."""
        room = self._limits.requests - len(self._running)
        if not waiting or not room:
            return None
        generation = waiting[0]
        ids = _ids(generation)
        start = self._prefixes.longest(ids)
        self._prefixes.hold(start)
        shared = len(start.ids)
        count = len(ids) - shared + _first_page(generation)
        coming = list(itertools.islice(waiting, room))
        is_alone = not self._running
        if not (
            self._make_room(self._cache.slots, 1, len(coming), is_alone)
            and self._make_room(self._cache.places, count, sum(map(_first_places, coming)), is_alone)
        ):
            self._prefixes.release(start)
            return None
        waiting.popleft()
        places = np.concatenate([self._cache.places.hold(start.places), self._cache.places.take(count)])
        sequence = _Sequence(generation, ids, places, int(self._cache.slots.take(1)[0]), shared)
        self._cache.list_places(sequence.slot, places)
        if self._cache.has_states:
            fork = max(self._prefixes.agreement(ids), common_start(_ids(waiting[0]), ids) if waiting else 0)
            sequence.fork = fork if fork >= shared + _WORTH_A_STATE else 0
        if not generation.ids:
            generation.cached_tokens = shared
        starts[sequence.slot] = start
        self._running.append(sequence)
        return sequence

    def _save_fork(self, sequence: _Sequence) -> None:
        if self._make_room(self._cache.slots, 1, 1, False):
            slots = self._cache.slots.take(1)
            self._cache.copy_states([sequence.slot], slots)
            self._prefixes.add(
                Prefix(sequence.prompt[: sequence.fork], sequence.places[: sequence.fork], slots[0])
            )
            self._cache.slots.release(slots)

    def _write(self, waiting: deque[Generation]) -> None:
        for sequence in self._running:
            if sequence.computed == len(sequence.places):
                self._add_page(sequence, waiting)
        # By length, so that neighbours need little padding.
        writing = sorted((one for one in self._running if not one.is_reading), key=lambda one: one.computed)
        if not writing:
            return
        generations = [sequence.generation for sequence in writing]
        logits = self._passes.step(
            [generation.ids[-1] for generation in generations],
            [sequence.slot for sequence in writing],
            [sequence.computed for sequence in writing],
        )
        for sequence in writing:
            sequence.computed += 1
        sampling.extend(generations, logits)

    def _add_page(self, sequence: _Sequence, waiting: deque[Generation]) -> None:
        """If memory is short, the youngest requests go back to wait. It may be one of them."""
        while not self._make_room(
            self._cache.places, PAGE, PAGE * len(self._running), len(self._running) == 1
        ):
            youngest = self._running.pop()
            self._leave(youngest)
            waiting.appendleft(youngest.generation)
            if youngest is sequence:
                return
        sequence.places = np.concatenate([sequence.places, self._cache.places.take(PAGE)])
        self._cache.list_places(sequence.slot, sequence.places)

    def _retire(self) -> None:
        for sequence in [one for one in self._running if one.generation.answer]:
            self._running.remove(sequence)
            self._leave(sequence)

    def _leave(self, sequence: _Sequence) -> None:
        """What it computed stays for as long as there is room: a chat's next turn starts with it."""
        end = sequence.computed
        slot = sequence.slot if self._cache.has_states else BLANK
        self._prefixes.add(Prefix(_ids(sequence.generation)[:end], sequence.places[:end], slot))
        self._cache.places.release(sequence.places)
        self._cache.slots.release(np.array([sequence.slot]))

    def _make_room(self, pool: Pool, count: int, foreseen: int, must: bool) -> bool:
        """Frees `count` rows. Growing undoes the graphs, so it is by at least `foreseen`, and doubles if it can."""
        if pool is self._cache.places and pool.size >= _KEPT_TOKENS:
            while pool.free < count and self._prefixes.evict():
                pass
        if pool.free >= count:
            return True
        growth = max(pool.size, foreseen, count)
        if pool.row_bytes:
            affordable = (self._limits.cache_bytes - self._cache.bytes) // pool.row_bytes
            growth = min(growth, affordable)
            if self._cache.has_states:  # Neither pool ever shrinks, so each leaves room for the other.
                growth = min(growth, max(count, affordable // 2))
        while pool.free + max(growth, 0) < count and self._prefixes.evict():
            pass
        missing = count - pool.free
        if missing > 0 and (must or growth >= missing):
            pool.grow(max(growth, missing))
        return pool.free >= count


def _ids(generation: Generation) -> np.ndarray:
    return np.array(generation.all_ids, np.int64)


def _first_page(generation: Generation) -> int:
    return min(PAGE, generation.limit - len(generation.ids))


def _first_places(generation: Generation) -> int:
    return len(generation.prompt) + len(generation.ids) + _first_page(generation)

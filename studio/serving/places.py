"""Who is answered now, who waits, and who is turned away."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from studio.serving.errors import ApiError

MAX_WAITING = 1024


class Places:
    """A place for each answer that is being written. Requests get theirs in the order in which they came."""

    def __init__(self, count: int, wait_seconds: float) -> None:
        self.count = count
        self.waiting = 0  # requests that are being read, or have no places yet
        self._wait_seconds = wait_seconds
        self._free = asyncio.Semaphore(count)
        # Without it, two requests could each hold half of the places that both need.
        self._front = asyncio.Lock()

    @contextmanager
    def in_line(self) -> Iterator[None]:
        if self.waiting >= MAX_WAITING:
            raise _overloaded(f"{MAX_WAITING:,} requests are waiting already")
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1

    async def take(self, wanted: int) -> None:
        """Takes all or none. Each is given back with `free`."""
        if wanted > self.count:
            raise ApiError(f"`n` is over the {self.count} answers that this server writes at once.", "n")
        taken = 0
        try:
            async with asyncio.timeout(self._wait_seconds), self._front:
                while taken < wanted:
                    await self._free.acquire()
                    taken += 1
        except TimeoutError:
            raise _overloaded(f"no place came free in {self._wait_seconds:g} s") from None
        finally:
            for _ in range(taken if taken < wanted else 0):
                self.free()

    def free(self) -> None:
        self._free.release()


def _overloaded(reason: str) -> ApiError:
    return ApiError(f"The server is busy: {reason}. Try again.", status=429, code="rate_limit_exceeded")

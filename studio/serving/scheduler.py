"""Writes the answers, on the job's thread. Choices join a running batch between two steps, and models take turns."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from studio.engine import hardware
from studio.engine.generate.generator import Generator
from studio.engine.generate.loaded import Generators
from studio.errors import StudioError
from studio.events import Monitor, Traffic
from studio.serving.choice import Choice
from studio.serving.errors import ApiError, fault, stopping
from studio.serving.places import Places

log = logging.getLogger(__name__)
_TURN_SECONDS = 0.05  # long enough that changing models costs little, and short enough for a smooth stream
_IDLE_SECONDS = 0.1  # between looks at the monitor
_REPORT_SECONDS = 0.25


class _Side:
    """One model's choices."""

    def __init__(self, room: int) -> None:
        self.arrived: deque[Choice] = deque()
        self.running: list[Choice] = []
        self.room = room  # how many may run together: fewer after a step has failed


class Scheduler:
    def __init__(self, generators: Generators, places: Places, monitor: Monitor) -> None:
        self._generators = generators
        self._places = places
        self._monitor = monitor
        self._sides = [_Side(places.count) for _ in generators.encoders]
        self._arrival = threading.Condition()
        self._is_closed = False
        self._answers = 0
        self._tokens = 0
        self._reported = Traffic(0, 0, 0, 0)
        self._next_report = 0.0

    def add(self, choices: Sequence[Choice]) -> None:
        """From any thread. Each choice is sure to end, with an error if the server is stopping."""
        with self._arrival:
            for choice in choices:
                if self._is_closed:
                    choice.fail(stopping())
                else:
                    self._sides[choice.side].arrived.append(choice)
            self._arrival.notify()

    def run(self) -> None:
        """Until the monitor is cancelled."""
        try:
            while not self._monitor.cancelled:
                with self._arrival:
                    busy = self._arrival.wait_for(self._busy, _IDLE_SECONDS)
                for number in busy:
                    with self._generators.using(number) as generator:
                        self._take_turn(self._sides[number], generator)
                self._report()
        finally:
            self._close()

    def _busy(self) -> list[int]:
        return [number for number, side in enumerate(self._sides) if side.arrived or side.running]

    def _take_turn(self, side: _Side, generator: Generator) -> None:
        end = time.monotonic() + _TURN_SECONDS
        tend = partial(self._tend, side, generator)
        self._admit(side, generator)
        while side.running and time.monotonic() < end and not self._monitor.cancelled:
            if failure := _step(generator, tend):
                self._recover(side, failure)
            tend()

    def _tend(self, side: _Side, generator: Generator) -> None:
        """After each token."""
        for choice in side.running:
            if tokens := choice.follow():
                self._answers += 1
                self._tokens += tokens
                side.room += 1
        side.running = [choice for choice in side.running if not choice.has_ended]
        self._admit(side, generator)
        self._report()

    def _admit(self, side: _Side, generator: Generator) -> None:
        while side.arrived and len(side.running) < side.room:
            choice = side.arrived.popleft()
            if choice.is_abandoned:
                choice.fail(stopping())
            else:
                choice.start(generator)
            if not choice.has_ended:
                side.running.append(choice)

    def _recover(self, side: _Side, failure: ApiError) -> None:
        """A failed step drops its whole batch. Those start again, half as many at once, and only one that fails
        alone is to blame."""
        if len(side.running) == 1:
            side.running[0].fail(failure)
            side.room = self._places.count
        else:
            side.arrived.extendleft(reversed(side.running))
            side.room = max(1, len(side.running) // 2)
        side.running = []

    def _report(self) -> None:
        running = sum(len(side.running) + len(side.arrived) for side in self._sides)
        traffic = Traffic(running, self._places.waiting, self._answers, self._tokens)
        if traffic != self._reported and time.monotonic() >= self._next_report:
            self._reported = traffic
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._monitor.emit(traffic)

    def _close(self) -> None:
        with self._arrival:
            self._is_closed = True
        for side in self._sides:
            for choice in [*side.running, *side.arrived]:
                if not choice.has_ended:
                    choice.fail(stopping())


def _step(generator: Generator, meanwhile: Callable[[], None]) -> ApiError | None:
    """The error is a new one, since the frames of the old would pin the batch's memory."""
    try:
        with hardware.needing_memory("answer", "Shorten the messages, or serve the model in 4 bits."):
            generator.step(meanwhile)
    except StudioError as error:
        return ApiError(str(error), status=503)
    except Exception as error:
        log.exception("A step failed")
        return fault(error)
    return None

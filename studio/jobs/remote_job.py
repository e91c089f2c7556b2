"""A job on another machine, as seen from here: its events come up, and Pause and Stop go down."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from studio.errors import Cancelled, StudioError
from studio.events import Event, Monitor
from studio.jobs import messages
from studio.jobs.job import Job
from studio.remote import ssh
from studio.remote.connection import Connection

POLL_SECONDS = 0.25
_FEW = 1000  # messages in an answer. With more, it is catching up, and asks again at once.


@dataclass(frozen=True)
class _Message:
    kind: str
    values: dict[str, Any]


@dataclass(frozen=True)
class _News:
    state: Literal["running", "ended", "gone"]
    messages: list[_Message] = field(default_factory=list)
    offset: int = 0
    is_paused: bool = False
    output: str = ""
    is_full: bool = False
    step: int = 0  # of its run's newest checkpoint


class RemoteJob:
    """`run` is the slot of the run that it trains, without which it is lost."""

    def __init__(
        self,
        connection: Connection,
        name: str,
        monitor: Monitor,
        listener: Callable[[Event], None],
        run: str | None = None,
    ) -> None:
        self._run = run
        self._connection = connection
        self._name = name
        self._monitor = monitor
        self._listener = listener
        self._news: _News | None = None
        self._ending: _Message | None = None
        self.keeps_pause = False  # whether a job that was left paused stays so

    def start(self, job: Job) -> None:
        from huggingface_hub import get_token

        token = get_token() if self._connection.machine.sends_token else None
        self._connection.call("start", job=self._name, text=job.to_json(), token=token)

    @property
    def is_running(self) -> bool:
        return bool(self._news and self._news.state == "running")

    @property
    def has_result(self) -> bool:
        return bool(self._ending and self._ending.kind == "Result")

    @property
    def step(self) -> int:
        return self._news.step if self._news else 0

    @property
    def is_gone(self) -> bool:
        return bool(self._news and self._news.state == "gone")

    @property
    def has_ended(self) -> bool:
        news = self._news
        return bool(self._ending or (news and news.state != "running" and not news.messages))

    def poll(self) -> None:
        """Passes on the user's wish, and all that has happened since the last poll."""
        while not self.has_ended:
            wish = self._monitor.wish
            self._connection.check()  # Leaving is no wish to stop.
            is_open = self.keeps_pause and not self._news and wish == "resume"
            answer, _ = self._connection.call(
                "poll",
                job=self._name,
                run=self._run,
                offset=self._news.offset if self._news else 0,
                wish=None if is_open else wish,
            )
            news = self._connection.checked(answer, _News)
            if is_open and news.is_paused:
                self._monitor.pause()
            self._news = news
            for message in news.messages:
                self._take(message)
            if len(news.messages) < _FEW:
                return

    def wait(self) -> None:
        time.sleep(POLL_SECONDS)
        self._connection.check()

    def result(self) -> dict[str, Any]:
        """Once it has ended: its result's values, or else it raises what the job raised."""
        machine = self._connection.machine
        match self._ending:
            case _Message("Result", values):
                return values
            case _Message("StudioError", values):
                raise self._connection.error(values)
            case _Message("Cancelled"):
                raise Cancelled
        if self.is_gone:
            raise StudioError(f"The job's folder on {machine.name} has been deleted.", "Try again.")
        assert self._news
        if self._news.is_full:
            raise ssh.full_disk(machine)
        raise StudioError(
            f"The job on {machine.name} was cut off. {self._news.output[-2000:]}".strip(),
            "The machine may have restarted, or run out of memory. A run resumes from its last checkpoint.",
        )

    def forget(self) -> None:
        self._connection.call("forget", job=self._name)

    def _take(self, message: _Message) -> None:
        if message.kind in messages.ENDINGS:
            self._ending = message
            return
        try:
            event = messages.event_in(vars(message))
        except ValueError:
            raise self._connection.nonsense() from None
        if event:
            self._listener(event)

"""Requests that are made again when the trouble may pass."""

import time
from collections.abc import Callable
from typing import TypeVar

from studio.background import TICK_S

Answer = TypeVar("Answer")

WAITING = "Waiting for the Hub"
TIMEOUT_S = 30
PAUSES_S: tuple[float, ...] = (1, 2, 4, 8, 15, 30)
_LONGEST_PAUSE_S = 300  # the Hub's window for rate limits


class Interrupted(Exception):
    """A transfer broke off, or brought the wrong bytes."""


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def retried(
    attempt: Callable[[], Answer], waiting: Callable[[], None], gained: Callable[[], int] | None = None
) -> Answer:
    """Calls `attempt` until it works, fails for good, or has used up the pauses. `waiting` is called during those.

    `gained` is how far a download has come, and each gain earns all the pauses anew. Only a download waits for a
    network that is not there: a first look-up says at once that the computer is offline.
    """
    from huggingface_hub.utils import httpx

    failures = 0
    furthest = 0
    while True:
        try:
            return attempt()
        except Exception as error:
            cause = error.__cause__ if _is_wrapper(error) else error
            assert cause
            if gained and gained() > furthest:
                furthest = gained()
                failures = 0
            is_offline = not gained and isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            if is_offline or not _may_pass(cause) or failures == len(PAUSES_S):
                raise
            pause = max(PAUSES_S[failures], min(_asked_pause(cause), _LONGEST_PAUSE_S))
        failures += 1
        end = time.monotonic() + pause
        while True:
            waiting()
            if time.monotonic() >= end:
                break
            time.sleep(TICK_S)


def _is_wrapper(error: Exception) -> bool:
    from huggingface_hub.errors import RevisionResolutionError

    return isinstance(error, RevisionResolutionError) and error.__cause__ is not None


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub.utils import httpx

    status = status_of(error)
    if status:
        return status in (408, 429) or status >= 500
    lost = httpx.NetworkError | httpx.TimeoutException | httpx.RemoteProtocolError
    return isinstance(error, Interrupted | lost)


def _asked_pause(error: BaseException) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers

    headers = getattr(getattr(error, "response", None), "headers", {})
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else 0

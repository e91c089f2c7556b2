"""Waiting for a call that may stall, in a way that Cancel can end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

Answer = TypeVar("Answer")

TICK_S = 0.1


def in_background(request: Callable[[], Answer]) -> Future[Answer]:
    """On a thread of its own, because a stalled connection must block neither Cancel nor quitting."""
    result: Future[Answer] = Future()

    def work() -> None:
        try:
            result.set_result(request())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def awaited(result: Future[Answer], meanwhile: Callable[[], None]) -> Answer:
    """`meanwhile` is called several times a second, and ends the wait by raising."""
    while not wait([result], TICK_S).done:
        meanwhile()
    return result.result()

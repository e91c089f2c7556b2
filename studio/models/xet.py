"""A file's bytes through Xet, the Hub's store for large files, over several connections and in order."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from studio.background import awaited, in_background
from studio.models.network import TIMEOUT_S, Interrupted

if TYPE_CHECKING:
    from huggingface_hub.utils import XetFileData

# hf_xet tells nothing of a block of 64 MB until it has all of it. So the file is asked for in pieces of about a
# second's worth, which is then also the step of the progress, and the measure of what Cancel loses.
_PIECE_S = 1
_SMALLEST_PIECE = 2**21
_LARGEST_PIECE = 2**26
_PIECES_AT_ONCE = 16
# Left to itself, hf_xet waits for many minutes, and shows nothing, where plain HTTP could go on.
_SETTINGS = {
    "client.retry_max_duration": "1s",  # of one pause
    "client.connect_timeout": "10s",
    "client.read_timeout": f"{TIMEOUT_S}s",
    "telemetry.enabled": False,
}


class XetReader:
    """It serves the files of one commit, with one token."""

    def __init__(self) -> None:
        self._session: Any = None
        self._group: Any = None
        # Each piece costs a look-up, so the line's speed is measured once and not for each file.
        self._began = 0.0
        self._received = 0

    def pieces(
        self, file: "XetFileData", start: int, size: int, meanwhile: Callable[[], None]
    ) -> Iterator[bytes]:
        """From `start` to the end. `meanwhile` is called while it waits, and ends it by raising."""
        from hf_xet import XetFileInfo

        group = self._connected(file.refresh_route, meanwhile)

        def read(first: int, end: int) -> bytes:
            return b"".join(group.download_stream(XetFileInfo(file.file_hash, size), first, end))

        pending: deque[Future[bytes]] = deque()
        asked = start
        while pending or asked < size:
            rate = self._received / max(time.monotonic() - self._began, _PIECE_S)
            length = min(max(int(rate * _PIECE_S), _SMALLEST_PIECE), _LARGEST_PIECE)
            while asked < size and len(pending) < _PIECES_AT_ONCE:
                end = min(asked + length, size)
                pending.append(_begin(partial(read, asked, end)))
                asked = end
            piece = awaited(pending.popleft(), meanwhile)
            self._received += len(piece)
            yield piece

    def close(self) -> None:
        """Drops its connections. Aborting the group alone would let the pieces that are under way run on."""
        if self._session:
            self._session.sigint_abort()
        self._session = None
        self._group = None

    def _connected(self, route: str, meanwhile: Callable[[], None]) -> Any:
        from hf_xet import XetConfig, XetSession
        from huggingface_hub.utils import build_hf_headers

        if not self._group:
            config = XetConfig()
            for key, value in _SETTINGS.items():
                config = config.with_config(key, value)
            self._session = XetSession(config)
            connect = partial(
                self._session.new_download_stream_group,
                token_refresh_url=route,
                token_refresh_headers=build_hf_headers(),
            )
            self._group = awaited(_begin(connect), meanwhile)
            self._began = time.monotonic()
            self._received = 0
        return self._group


def _begin(call: Callable[[], Any]) -> Future[Any]:
    """hf_xet's errors are of Python's own kinds, which would pass for faults of this program or of the disk."""

    def request() -> Any:
        try:
            return call()
        except Exception as error:
            raise Interrupted(str(error)) from None

    return in_background(request)

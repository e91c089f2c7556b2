"""What a set of wheels costs to download and to keep, read from each one's table of contents."""

import io
import ssl
import sys
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

from whetstone_setup.process import in_parallel

Wheels = Mapping[str, Mapping[str, Any]]  # Each package's wheel, as a pylock.toml describes it.
_BLOCK = 4096
_TAIL = 2**16  # Holds the whole table of most wheels.


class Size(NamedTuple):
    download: int | None  # None for a file on this machine, and 0 if its index does not say.
    disk: int | None  # None if its table is out of reach.


def on_disk(file_sizes: Iterable[int]) -> int:
    return sum(-(-size // _BLOCK) * _BLOCK for size in file_sizes)


def _unpacked(wheel: Path | io.RawIOBase) -> int:
    with zipfile.ZipFile(wheel) as archive:
        return on_disk(member.file_size for member in archive.infolist())


def _opener(environ: Mapping[str, str]) -> urllib.request.OpenerDirector:
    context = ssl.create_default_context()
    # The installer's Python does not know where the system keeps its certificates, and has its own.
    for bundle in (Path(sys.prefix, "ssl", "cacert.pem"), Path(environ.get("SSL_CERT_FILE", ""))):
        if bundle.is_file():
            context.load_verify_locations(bundle)
    proxy = {"https": environ["HTTPS_PROXY"]} if "HTTPS_PROXY" in environ else None
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxy), urllib.request.HTTPSHandler(context=context)
    )
    opener.addheaders = [("User-Agent", "whetstone")]
    return opener


class _Served(io.RawIOBase):
    """A file on a server. A zip file's table is at its end, so this fetches back from there as need be."""

    def __init__(self, opener: urllib.request.OpenerDirector, url: str, size: int) -> None:
        self._opener, self._url, self._size = opener, url, size
        self._position = 0
        self._tail = b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, count: int = -1) -> bytes:
        if self._position < (fetched_from := self._size - len(self._tail)):
            first = max(min(self._position, self._size - _TAIL), 0)
            request = urllib.request.Request(
                self._url, headers={"Range": f"bytes={first}-{fetched_from - 1}"}
            )
            with self._opener.open(request, timeout=20) as response:
                if response.status != 206:
                    raise OSError("The server would send the whole file.")
                self._tail = response.read() + self._tail
        start = self._position - (self._size - len(self._tail))
        found = self._tail[start : None if count < 0 else start + count]
        self._position += len(found)
        return found


def _remote(opener: urllib.request.OpenerDirector, url: str, size: int) -> Size:
    try:
        if not size:  # Not every index lists sizes.
            with opener.open(urllib.request.Request(url, method="HEAD"), timeout=20) as response:
                size = int(response.headers.get("Content-Length", 0))
        return Size(size, _unpacked(_Served(opener, url, size)))
    except (OSError, HTTPException, zipfile.BadZipFile):
        return Size(size, None)


def measure(wheels: Wheels, environ: Mapping[str, str]) -> dict[str, Size]:
    opener = _opener(environ)

    def size(wheel: Mapping[str, Any]) -> Size:
        url = wheel.get("url", "")
        if url.startswith("http"):
            return _remote(opener, url, wheel.get("size", 0))
        path = wheel.get("path") or urllib.request.url2pathname(urllib.parse.urlsplit(url).path)
        return Size(None, _unpacked(Path(path)))

    return dict(zip(wheels, in_parallel(size, wheels.values(), 16), strict=True))

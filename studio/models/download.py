"""Files from the Hub into its standard cache, for models and datasets alike.

huggingface_hub's own download throws a part away when it stops, and through Xet it cannot be stopped. So the bytes
come here as one ordered stream, from Xet or over HTTP, and are appended to a part that either can go on with.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from json import JSONDecodeError
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, TypeVar

from filelock import Timeout

from studio import disk, files
from studio.background import awaited, in_background
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.network import TIMEOUT_S, WAITING, Interrupted, retried
from studio.models.xet import XetReader

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata
    from huggingface_hub.utils import XetFileData

Answer = TypeVar("Answer")
Kind = Literal["model", "dataset"]

RESUMES = "A download goes on where it stopped."
_CHECK_THE_WAY = "Check your proxy and HF_ENDPOINT, and sign in to the network if it asks you to."
_READ_BYTES = 2**22
_PART_KEPT_S = 14 * 24 * 3600
_HASHES = {40: "sha1", 64: "sha256"}  # by their number of digits


def ask(request: Callable[[], Answer], monitor: Monitor) -> Answer:
    """One request to the Hub, which can be cancelled and is retried."""
    try:
        return retried(
            lambda: awaited(in_background(request), monitor.check), lambda: monitor.progress(WAITING)
        )
    except JSONDecodeError:
        raise _not_the_hub() from None


def storage_of(cache: Path, kind: Kind, repo: str) -> Path:
    return cache / f"{kind}s--{repo.replace('/', '--')}"


def download(
    cache: Path, kind: Kind, repo: str, commit: str, sizes: Mapping[str, int], monitor: Monitor
) -> Path:
    """Fetches the files in `sizes` in their order, and returns the commit's folder. A size of 0 is asked for."""
    with closing(XetReader()) as xet:
        job = _Download(cache, kind, repo, commit, xet, monitor)
        _delete_abandoned_parts(cache, but=storage_of(cache, kind, repo))
        job.run(sizes)
    return job.folder


def _delete_abandoned_parts(cache: Path, but: Path) -> None:
    for part in cache.glob("*--*/blobs/*.incomplete"):
        with disk.if_possible():  # A lock that is held is an OSError too.
            if but not in part.parents and time.time() - part.stat().st_mtime > _PART_KEPT_S:
                with _lock_of(part.with_name(part.name.partition(".")[0])):
                    disk.delete(part)


def _lock_of(blob: Path) -> AbstractContextManager[object]:
    """huggingface_hub's own, which other programs and users of the cache respect. Raises `Timeout` if it is held."""
    from huggingface_hub.utils import WeakFileLock

    storage = blob.parent.parent
    return WeakFileLock(storage.parent / ".locks" / storage.name / f"{blob.name}.lock", timeout=0.1)


class _Part:
    """The start of a file, and its checksum so far. Closing it ends a transfer that is still writing."""

    def __init__(self, file: BinaryIO, etag: str, size: int | None) -> None:
        self._file = file
        self._etag = etag
        self._whole = size
        self._was_wrong = False
        self._begin()

    def _begin(self) -> None:
        """An ETag is the SHA-256 of a large file, and git's id of a small one. A mirror may have its own."""
        self.size = 0
        self._hashes: list[Any] = []
        kind = _HASHES.get(len(self._etag))
        if kind and self._whole is not None and re.fullmatch("[0-9a-f]+", self._etag):
            may_be_in_git = kind == "sha1" or self._whole < 2**24
            headers = [b"", b"blob %d\0" % self._whole] if may_be_in_git else [b""]
            self._hashes = [hashlib.new(kind, header, usedforsecurity=False) for header in headers]

    def _count(self, data: bytes) -> None:
        for checksum in self._hashes:
            checksum.update(data)
        self.size += len(data)

    def read_back(self, meanwhile: Callable[[], None]) -> None:
        self._file.seek(0)
        while data := self._file.read(_READ_BYTES):
            self._count(data)
            meanwhile()

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self._count(data)

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._begin()

    @property
    def is_short(self) -> bool:
        return self._whole is None or self.size < self._whole

    def verify(self) -> None:
        if self._whole is not None and self.size < self._whole:
            raise Interrupted("The connection broke off.")
        is_right = not self._hashes or self._etag in [checksum.hexdigest() for checksum in self._hashes]
        if is_right and self._whole in (None, self.size):
            return
        self.clear()
        cause = "What arrived does not match its checksum."
        if self._was_wrong:  # Each further try would cost the whole file.
            raise StudioError(cause, _CHECK_THE_WAY)
        self._was_wrong = True
        raise Interrupted(cause)


class _Download:
    def __init__(
        self, cache: Path, kind: Kind, repo: str, commit: str, xet: XetReader, monitor: Monitor
    ) -> None:
        if not commit.isalnum():  # It becomes the name of a folder.
            raise _not_the_hub()
        self._storage = storage_of(cache, kind, repo)
        self.folder = self._storage / "snapshots" / commit
        self._kind = kind
        self._repo = repo
        self._xet = xet
        self._has_xet_failed = False
        self._monitor = monitor
        self._label = f"Downloading {repo}"
        self._described: dict[str, HfFileMetadata] = {}
        self._finished = 0  # bytes, of whole files
        self._total = 0

    def run(self, sizes: Mapping[str, int]) -> None:
        paths = {name: self._path(name) for name in sizes}
        missing = [name for name in sizes if not paths[name].is_file()]
        wanted = {name: sizes[name] or self._describe(name).size or 0 for name in missing}
        self._finished = sum(paths[name].stat().st_size for name in sizes if name not in wanted)
        self._total = self._finished + sum(wanted.values())
        for name in missing:
            self._fetch(name, paths[name])
            self._finished += wanted[name]
            self._report()

    def _path(self, name: str) -> Path:
        path = Path(os.path.normpath(self.folder / name))
        if Path(os.path.normpath(self.folder)) not in path.parents:
            raise StudioError(
                f"{self._repo} lists a file outside itself, {name:.100}.", "Choose another copy."
            )
        return path

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repo, name, repo_type=self._kind, revision=self.folder.name)

    def _report(self, more: int = 0, label: str = "") -> None:
        done = min(self._finished + more, self._total)
        self._monitor.progress(label or self._label, done, self._total, "bytes")

    def _describe(self, name: str) -> "HfFileMetadata":
        from huggingface_hub import get_hf_file_metadata

        def request() -> "HfFileMetadata":
            about = get_hf_file_metadata(self._url(name), timeout=TIMEOUT_S)
            if not (about.commit_hash and about.etag):  # A proxy's own page must not be kept as the file.
                raise _not_the_hub()
            return about

        if name not in self._described:
            self._described[name] = retried(
                lambda: awaited(in_background(request), self._monitor.check),
                lambda: self._report(label=WAITING),
                (lambda: 0) if self._described else None,  # Once it has answered, the Hub is waited for.
            )
        return self._described[name]

    def _fetch(self, name: str, path: Path) -> None:
        about = self._describe(name)
        blob = self._storage / "blobs" / re.sub(r"[^\w-]", "_", str(about.etag))
        partial = blob.with_name(f"{blob.name}.incomplete")
        with self._lock(blob, partial):
            if path.is_file():  # Another download has just brought it.
                return
            is_new = not blob.is_file()
            if is_new:
                needed = self._total - self._finished - _size(partial)
                files.require_space(self._storage, needed, self._label)
                for folder in (blob.parent, self.folder):  # Without both, `hf cache` calls it corrupt.
                    folder.mkdir(parents=True, exist_ok=True)
                self._complete(name, about, partial)
                disk.sync(partial)
                disk.replace(partial, blob)
            _link(blob, path, may_move=is_new)
            for stale in blob.parent.glob(f"{blob.name}.*incomplete"):  # of other programs that were killed
                with disk.if_possible():
                    disk.delete(stale)

    @contextmanager
    def _lock(self, blob: Path, partial: Path) -> Iterator[None]:
        """While another download has it, that one's progress is shown."""
        with ExitStack() as held:
            while True:
                with suppress(Timeout):
                    held.enter_context(_lock_of(blob))
                    break
                self._report(_size(partial))
            yield

    def _complete(self, name: str, about: "HfFileMetadata", partial: Path) -> None:
        from huggingface_hub import constants

        size = about.size or 0
        stored = about.xet_file_data if size and not constants.HF_HUB_DISABLE_XET else None

        # A mirror may send on to the Hub itself, which then needs the token.
        url = (
            about.location
            if about.location.startswith(constants.HUGGINGFACE_CO_URL_HOME)
            else self._url(name)
        )

        def attempt() -> None:
            # Some networks block Xet's hosts, but the largest files come only by it.
            if stored and (not self._has_xet_failed or size > constants.MAX_HTTP_DOWNLOAD_SIZE):
                over_xet(stored)
                return
            if part.is_short:
                awaited(in_background(lambda: _over_http(url, part)), report)
            part.verify()

        def over_xet(stored: "XetFileData") -> None:
            try:
                for piece in self._xet.pieces(stored, part.size, size, report):
                    part.append(piece)
                    report()
                part.verify()
            except Interrupted:  # hf_xet has retried already.
                self._xet.close()
                self._has_xet_failed = True
                raise

        def report() -> None:
            self._report(part.size)

        with disk.patiently(lambda: partial.open("a+b")) as file:
            part = _Part(file, str(about.etag), about.size)
            kept = _size(partial)
            part.read_back(lambda: self._report(kept))
            report()
            retried(attempt, lambda: self._report(part.size, WAITING), lambda: part.size)


def _over_http(url: str, part: _Part) -> None:
    from huggingface_hub import utils

    headers = utils.build_hf_headers()
    if part.size:
        headers |= {"Range": f"bytes={part.size}-", "Accept-Encoding": "identity"}
    # The client keeps the token from any other host that it is sent on to.
    with utils.get_session().stream(
        "GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True
    ) as response:
        if response.status_code == 416:  # The part is longer than the file, whose size was not told.
            part.clear()
            raise Interrupted("The file has changed.")
        if response.history and response.status_code in (401, 403, 404):  # The Hub has just offered it.
            raise Interrupted(f"{response.url.host} refuses it (error {response.status_code}).")
        utils.hf_raise_for_status(response)
        if response.status_code != 206:  # A mirror may ignore the range.
            part.clear()
        for data in response.iter_bytes():
            part.append(data)


def _link(blob: Path, path: Path, *, may_move: bool) -> None:
    """Where links cannot be made, as on most of Windows, the cache has the file itself in the commit's folder."""
    from huggingface_hub import constants

    path.parent.mkdir(parents=True, exist_ok=True)
    disk.delete(path)  # a link to a blob that was deleted
    if not constants.HF_HUB_DISABLE_SYMLINKS:
        with suppress(OSError):
            path.symlink_to(os.path.relpath(blob, path.parent))
    if path.is_file():
        return
    if may_move:
        disk.replace(blob, path)
        return
    with files.new_file(path) as staged:
        disk.copy(blob, staged)


def _not_the_hub() -> StudioError:
    return StudioError("What answers does not seem to be the Hub.", _CHECK_THE_WAY)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0

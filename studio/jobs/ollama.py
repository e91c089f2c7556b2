"""Adds an export to Ollama through its API, which every installation has, in a container or on another computer too."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from studio.background import awaited, in_background
from studio.data.unanswered.snippets import OLLAMA_HOST, OLLAMA_PORT
from studio.errors import StudioError
from studio.events import Monitor
from studio.jobs import modelfile
from studio.results.export import ExportResult, modelfile_name

if TYPE_CHECKING:
    from httpx2 import Response

DOWNLOAD_PAGE = "https://ollama.com/download"
# Where its installers put the command. An app that the Finder or the Start menu opens has no shell's PATH.
FOLDERS = (
    "/Applications/Ollama.app/Contents/Resources",
    "~/Applications/Ollama.app/Contents/Resources",
    "/opt/homebrew/bin",
    "${LOCALAPPDATA}/Programs/Ollama",
    "${PROGRAMFILES}/Ollama",
    "/usr/local/bin",
    "/usr/bin",
    "/snap/bin",
    "/home/linuxbrew/.linuxbrew/bin",
)
_NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_PATIENCE_S = 10
_BLOCK_BYTES = 2**20


def program() -> str | None:
    folders = [Path(os.path.expandvars(folder)).expanduser() for folder in FOLDERS]
    known = os.pathsep.join(str(folder) for folder in folders if folder.is_absolute())
    return shutil.which("ollama") or shutil.which("ollama", path=known)


def server() -> str:
    """Where Ollama's command finds its server: it reads OLLAMA_HOST in this way."""
    scheme, _, rest = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'").rpartition("://")
    place, slash, path = rest.partition("/")
    is_bare_ipv6 = place.count(":") > 1 and "[" not in place
    host = None
    port = {"http": 80, "https": 443}.get(scheme, OLLAMA_PORT)
    with suppress(ValueError):  # Ollama too takes the default for what it cannot read.
        parts = urlsplit(f"//[{place}]" if is_bare_ipv6 else f"//{place}")
        host = parts.hostname
        port = parts.port or port
    if not host or host in ("0.0.0.0", "::"):  # A server listens on these, but Windows cannot call them.
        host = OLLAMA_HOST
    return f"{scheme or 'http'}://{f'[{host}]' if ':' in host else host}:{port}{slash}{path}".rstrip("/")


def is_present(monitor: Monitor) -> bool:
    """Whether it is installed here, or answers from elsewhere."""
    return bool(program()) or _answers(monitor)


def reach(monitor: Monitor) -> None:
    """Raises unless Ollama answers. The error's field is "ollama" if it is not installed."""
    if _answers(monitor):
        return
    command = program()
    if not command:
        raise StudioError(
            f"Ollama is not installed, and nothing answers at {server()}.",
            f"Get it from {DOWNLOAD_PAGE}, open it, and try again. If it runs elsewhere, set OLLAMA_HOST.",
            field="ollama",
        )
    _wake(command, monitor)
    if not _answers(monitor):
        remedy = "Open its app or run `ollama serve`, and try again."
        raise StudioError(f"Ollama does not answer at {server()}.", remedy)


def prepare(name: str, overwrite: bool, monitor: Monitor) -> None:
    """Raises what would stop `add`, so that it can be known before a long export."""
    if not _NAME.fullmatch(name):
        raise StudioError(
            f"Ollama cannot name a model {name!r}.", "Use letters, digits, - and _.", field="name"
        )
    reach(monitor)
    if not overwrite and _request("POST", "show", monitor.check, json={"model": name}).is_success:
        remedy = "Choose another name, or replace it with --overwrite."
        raise StudioError(f"Ollama already has a model named {name}.", remedy, field="overwrite")


def add(result: ExportResult, index: int, name: str, overwrite: bool, monitor: Monitor) -> None:
    """Does what `ollama create` would with the Modelfile. `index` picks one of the result's GGUF files."""
    model = result.models[index]
    if model.check.verdict == "failed":
        raise StudioError(f"{model.path.name} failed its check.", "It was not added to Ollama.")
    weights, settings = modelfile.read(result.folder / modelfile_name(model.kind, index == 0))
    prepare(name, overwrite, monitor)
    digest = _send(weights, monitor)
    request = {"model": name, "files": {weights.name: digest}, "stream": False, **settings}
    _require(_request("POST", "create", lambda: monitor.progress("Adding to Ollama"), json=request))


def _send(path: Path, monitor: Monitor) -> str:
    """Gives Ollama the file unless it has it already, and returns the digest that it knows it by."""
    size = path.stat().st_size
    done = 0

    def blocks() -> Iterator[bytes]:
        nonlocal done
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                monitor.check()
                done = file.tell()
                yield block

    def report() -> None:
        monitor.progress("Sending to Ollama", done, size, "bytes")

    checksum = hashlib.sha256()
    for block in blocks():
        checksum.update(block)
        monitor.progress(f"Reading {path.name}", done, size, "bytes")
    digest = f"sha256:{checksum.hexdigest()}"
    if not _request("HEAD", f"blobs/{digest}", monitor.check).is_success:
        done = 0
        report()
        _require(_request("POST", f"blobs/{digest}", report, content=blocks()))
    return digest


def _request(
    method: str, route: str, meanwhile: Callable[[], None], timeout: float | None = None, **body: Any
) -> "Response":
    import httpx2

    def call() -> "Response":
        # A proxy that is set for the internet cannot reach this computer's own port.
        limits = httpx2.Timeout(timeout, connect=_PATIENCE_S)
        return httpx2.request(method, f"{server()}/api/{route}", timeout=limits, trust_env=False, **body)

    try:
        return awaited(in_background(call), meanwhile)
    except (httpx2.HTTPError, httpx2.InvalidURL):
        cause = f"Ollama has stopped answering at {server()}."
        raise StudioError(cause, "See that it is running and has room on its disk, and try again.") from None


def _require(response: "Response") -> None:
    if response.is_success:
        return
    complaint = f"error {response.status_code}"
    with suppress(ValueError, LookupError, TypeError):
        complaint = str(response.json()["error"])
    raise StudioError(f"Ollama refused the model: {complaint:.300}.", "Update Ollama, and try again.")


def _answers(monitor: Monitor) -> bool:
    monitor.progress("Asking Ollama")
    try:
        return "version" in _request("GET", "version", monitor.check, _PATIENCE_S).json()
    except (StudioError, ValueError, TypeError):  # nothing, or another program
        return False


def _wake(command: str, monitor: Monitor) -> None:
    """On macOS and Windows, any of its commands opens the app, and waits for its server."""
    with (
        suppress(OSError, subprocess.TimeoutExpired),
        subprocess.Popen(
            [command, "list"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process,
    ):
        try:
            ended = in_background(lambda: process.wait(2 * _PATIENCE_S))
            awaited(ended, lambda: monitor.progress("Starting Ollama"))
        finally:
            process.kill()

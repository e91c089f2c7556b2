"""Sends a finished export on to Ollama or to the Hugging Face Hub. Nothing here needs torch."""

import io
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

from studio import files
from studio.data.unanswered.snippets import OLLAMA_PORT
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.export import METADATA, ExportResult, modelfile_name
from studio.runs.checkpoint import SEEN_ROWS

_OLLAMA_NAME = re.compile(r"(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)
_SIGN_IN = "Sign in with a token that can write, under Settings or with `hf auth login`."


def has_ollama() -> bool:
    return shutil.which("ollama") is not None


def ollama_server() -> str:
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
        host = "localhost"
    return f"{scheme or 'http'}://{f'[{host}]' if ':' in host else host}:{port}{slash}{path}".rstrip("/")


def _ollama(monitor: Monitor, *arguments: str, folder: Path | None = None) -> str | None:
    """Runs Ollama's own command, which knows where its server is. Returns the complaint, if it fails."""
    with subprocess.Popen(
        [shutil.which("ollama") or "ollama", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    ) as process:
        try:
            while True:
                monitor.progress("Adding to Ollama" if folder else "Asking Ollama")
                with suppress(subprocess.TimeoutExpired):
                    output = process.communicate(timeout=0.2)[1]
                    return output.rpartition("Error: ")[2].strip()[-300:] if process.returncode else None
        finally:
            process.kill()


def prepare_ollama(name: str, overwrite: bool, monitor: Monitor) -> None:
    """Raises what would stop `add_to_ollama`, so that it can be known before a long export."""
    if not _OLLAMA_NAME.fullmatch(name):
        raise StudioError(
            f"Ollama cannot name a model {name!r}.", "Use letters, digits, - and _.", field="name"
        )
    if not has_ollama():
        raise StudioError(
            "Ollama is not installed.", "Get it from ollama.com, or use the Modelfile elsewhere."
        )
    if (complaint := _ollama(monitor, "list")) is not None:
        detail = "" if "could not connect" in complaint else f": {complaint}"  # That has its own advice.
        raise StudioError(f"Ollama does not answer at {ollama_server()}{detail}.", "Start it, and try again.")
    if not overwrite and _ollama(monitor, "show", name) is None:
        remedy = "Choose another name, or replace it with --overwrite."
        raise StudioError(f"Ollama already has a model named {name}.", remedy, field="overwrite")


def add_to_ollama(result: ExportResult, index: int, name: str, overwrite: bool, monitor: Monitor) -> None:
    """`index` picks one of the result's GGUF files."""
    model = result.models[index]
    if model.check.verdict == "failed":
        raise StudioError(f"{model.path.name} failed its check.", "It was not added to Ollama.")
    prepare_ollama(name, overwrite, monitor)
    arguments = ("create", name, "--file", modelfile_name(model.kind, index == 0))
    if (complaint := _ollama(monitor, *arguments, folder=result.folder)) is not None:
        raise StudioError(f"Ollama refused the model: {complaint}.", "Update Ollama, and try again.")


def prepare_upload(repo: str, overwrite: bool, monitor: Monitor) -> str:
    """The repository's full name. Raises what would stop `upload`, so that it can be known beforehand."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id

    def ask() -> str:
        validate_repo_id(repo)
        if not get_token():
            raise StudioError("You are not signed in to the Hub.", _SIGN_IN)
        api = HfApi()
        full = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        if not overwrite and api.repo_exists(full):
            remedy = "Choose another name, or replace its files with --overwrite."
            raise StudioError(f"{full} is already on the Hub.", remedy, field="overwrite")
        return full

    return _on_the_hub(ask, lambda: monitor.progress("Asking the Hub"))


class _Counted(io.BufferedReader):
    """The library reports no progress and takes no Cancel, but it has to read the file."""

    def __init__(self, path: Path, monitor: Monitor) -> None:
        super().__init__(io.FileIO(path))
        self.monitor = monitor
        self.reached = 0

    def read(self, size: int | None = -1) -> bytes:
        self.monitor.check()
        data = super().read(size)
        self.reached = self.tell()
        return data


def upload(
    result: ExportResult, repo: str, monitor: Monitor, *, public: bool = False, overwrite: bool = False
) -> str:
    """Uploads the export in one commit, and returns its address. Only huggingface_hub handles the token."""
    from huggingface_hub import CommitOperationAdd, HfApi

    if result.verdict == "failed":
        raise StudioError("This export failed its check.", "It was not uploaded.")
    repo = prepare_upload(repo, overwrite, monitor)
    listed = files.read_json(result.folder / METADATA)["files"]
    # With the digests of the rows, anyone could confirm a guess at one.
    paths = [result.folder / name for name in listed if name != SEEN_ROWS]
    paths = [inner for path in paths for inner in (path.iterdir() if path.is_dir() else [path])]
    total = sum(path.stat().st_size for path in paths)
    readers: list[_Counted] = []

    def send() -> str:
        api = HfApi()
        address = api.create_repo(repo, private=not public, exist_ok=overwrite)
        if not public and not api.model_info(repo).private:
            raise StudioError(f"{repo} is public.", "Choose another name, or upload it as public.")
        with ExitStack() as stack:
            readers.extend(stack.enter_context(_Counted(path, monitor)) for path in paths)
            names = (path.relative_to(result.folder).as_posix() for path in paths)
            additions = [CommitOperationAdd(*pair) for pair in zip(names, readers, strict=True)]
            api.create_commit(repo, additions, commit_message="Upload from Whetstone")
        return str(address)

    def report() -> None:
        monitor.progress(f"Uploading to {repo}", sum(reader.reached for reader in readers), total, "bytes")

    return _on_the_hub(send, report)


def _on_the_hub(work: Callable[[], str], report: Callable[[], None]) -> str:
    """On a thread of its own, because a stalled connection must not block Cancel."""
    from huggingface_hub.errors import HFValidationError

    result: Future[str] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    report()
    threading.Thread(target=run, daemon=True).start()
    while not wait([result], 0.2).done:
        report()
    error = result.exception()
    if error is None or isinstance(error, StudioError):
        return result.result()
    report()  # After Cancel, the library's complaint is only its echo.
    if isinstance(error, HFValidationError):
        raise StudioError(
            "The Hub cannot take that name.", "Write it as owner/name, without spaces.", field="name"
        )
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
        raise StudioError("The Hub refused your sign-in for this repository.", _SIGN_IN)
    cause = f"The upload failed: {' '.join(str(error).split()):.300}"
    raise StudioError(cause, "Check your connection and try again; the export is still on this computer.")

"""Uploads a finished export to the Hugging Face Hub. Nothing here needs torch."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from studio import files
from studio.background import awaited, in_background
from studio.config.address import model_from_pasted
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.network import status_of
from studio.results.export import METADATA, ExportResult
from studio.runs.checkpoint import SEEN_ROWS

_SIGN_IN = "Sign in with a token that can write, under Settings or with `hf auth login`."
_HUBS_OWN = ".gitattributes"  # It says which files lie in Git LFS.


def prepare_upload(repo: str, overwrite: bool, monitor: Monitor) -> str:
    """The repository's full name. Raises what would stop `upload`, so that it can be known beforehand."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.utils import validate_repo_id

    repo = model_from_pasted(repo)

    def ask() -> str:
        validate_repo_id(repo)
        if not get_token():
            raise StudioError("You are not signed in to the Hub.", _SIGN_IN)
        api = HfApi()
        full = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
        if not overwrite and api.repo_exists(full):
            remedy = "Choose another name, or replace all its files with --overwrite."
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
    """Uploads the export in one commit, and returns its address. Only huggingface_hub handles the token.

    The same commit deletes the repository's other files: a stale adapter or shard would be loaded instead.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    if result.verdict == "failed":
        raise StudioError("This export failed its check.", "It was not uploaded.")
    repo = prepare_upload(repo, overwrite, monitor)
    listed = files.read_json(result.folder / METADATA)["files"]
    # With the digests of the rows, anyone could confirm a guess at one.
    paths = [result.folder / name for name in listed if name != SEEN_ROWS]
    paths = [inner for path in paths for inner in (path.iterdir() if path.is_dir() else [path])]
    names = [path.relative_to(result.folder).as_posix() for path in paths]
    total = sum(path.stat().st_size for path in paths)
    readers: list[_Counted] = []

    def send() -> str:
        api = HfApi()
        address = api.create_repo(repo, private=not public, exist_ok=overwrite)
        before = api.model_info(repo)
        if not public and not before.private:
            raise StudioError(f"{repo} is public.", "Choose another name, or upload it as public.")
        stale = {file.rfilename for file in before.siblings or []} - {*names, _HUBS_OWN}
        deletions = [CommitOperationDelete(name, is_folder=False) for name in sorted(stale)]
        with ExitStack() as stack:
            readers.extend(stack.enter_context(_Counted(path, monitor)) for path in paths)
            additions = [CommitOperationAdd(*pair) for pair in zip(names, readers, strict=True)]
            api.create_commit(repo, [*deletions, *additions], commit_message="Upload from Whetstone")
        return str(address)

    def report() -> None:
        monitor.progress(f"Uploading to {repo}", sum(reader.reached for reader in readers), total, "bytes")

    return _on_the_hub(send, report)


def _on_the_hub(work: Callable[[], str], report: Callable[[], None]) -> str:
    report()
    try:
        return awaited(in_background(work), report)
    except StudioError:
        raise
    except Exception as error:
        report()  # After Cancel, the library's complaint is only its echo.
        raise _explained(error) from None


def _explained(error: Exception) -> StudioError:
    from huggingface_hub.errors import HFValidationError

    if isinstance(error, HFValidationError):
        return StudioError(
            "The Hub cannot take that name.", "Write it as owner/name, without spaces.", field="name"
        )
    if status_of(error) in (401, 403):
        return StudioError("The Hub refused your sign-in for this repository.", _SIGN_IN)
    cause = f"The upload failed: {' '.join(str(error).split()):.300}"
    return StudioError(cause, "Check your connection and try again; the export is still on this computer.")

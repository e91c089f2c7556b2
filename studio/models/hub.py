"""Downloads from the Hugging Face Hub, with progress and messages that say what to do."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from studio import files, paths
from studio.config.settings import Settings
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.source import ADAPTER_WEIGHTS, has_tokenizer, model_files

Answer = TypeVar("Answer")

_SMALL = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_TRAINING_LOGS = ("_results.json", "trainer_state.json")  # Nothing reads them, and some mirrors lack them.


def cache_dir() -> Path:
    from huggingface_hub import constants

    return paths.expand(Settings.load().models_dir or constants.HF_HUB_CACHE)


def local_models() -> list[tuple[str, int]]:
    """The name and size in bytes of each language model that is already downloaded."""
    found = []
    for entry in sorted(cache_dir().glob("models--*")):
        name = entry.name.removeprefix("models--").replace("--", "/")
        with suppress(StudioError):  # One damaged model must not hide the others.
            folder = _cached(name, None, None, weights=True)
            config = folder and folder / "config.json"
            if folder and config and config.is_file() and _writes_text(files.read_json(config)):
                found.append((name, sum(file.stat().st_size for file in model_files(folder))))
    return found


def _writes_text(config: dict[str, Any]) -> bool:
    multimodal = ("ForConditionalGeneration",) if config.get("text_config") else ()
    endings = ("ForCausalLM", "LMHeadModel", *multimodal)
    return any(str(kind).endswith(endings) for kind in config.get("architectures") or [])


def cached_revisions(repo: str) -> list[str]:
    snapshots = cache_dir() / f"models--{repo.replace('/', '--')}" / "snapshots"
    return sorted(path.name for path in snapshots.glob("*/"))


def revision_of(path: Path) -> str | None:
    """The commit of a file or folder in the cache."""
    return next((place.name for place in (path, *path.parents) if place.parent.name == "snapshots"), None)


def fetch(repo: str, gguf: str | None, revision: str | None, monitor: Monitor, *, weights: bool) -> Path:
    """The model's folder, or its file `gguf`. A whole copy on disk is used as it is, without the network."""
    if cached := _cached(repo, gguf, revision, weights):
        return cached
    done = [0]
    total = [0]

    def report() -> None:
        monitor.progress(f"Downloading {repo}", min(done[0], total[0]), total[0], "bytes")

    try:
        return awaited(
            in_background(lambda: _download(repo, gguf, revision, weights, monitor, done, total)), report
        )
    except Exception as error:
        if explained := _explain(repo, error):
            raise explained from None
        raise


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
    while not wait([result], 0.2).done:
        meanwhile()
    return result.result()


def weight_names(names: Iterable[str]) -> list[str]:
    """Those of a repository's files that hold its weights. Some hold them twice, once under other names."""
    large = [name for name in names if "/" not in name and name.endswith(".safetensors")]
    return [name for name in large if name.startswith(("model", "adapter_model"))] or large


def _cached(repo: str, gguf: str | None, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in [gguf] if gguf else [ADAPTER_WEIGHTS, "config.json"]:
        try:
            found = try_to_load_from_cache(repo, name, cache_dir(), revision)
        except ValueError:  # not a valid name; the download says so
            return None
        if not isinstance(found, str):
            continue
        folder = Path(found).parent
        if name != "config.json":
            return Path(found) if gguf else folder
        if has_tokenizer(folder) and (not weights or all(file.is_file() for file in model_files(folder))):
            return folder
    return None


def _wanted(repo: str, sizes: dict[str, int], weights: bool) -> list[str]:
    names = [name for name in sizes if "/" not in name and not name.endswith(_TRAINING_LOGS)]
    large = weight_names(names)
    if not large:
        choices = sorted(name for name in sizes if name.endswith(".gguf"))
        remedy = (
            f"Name one of its files, as in {repo}/{choices[0]}."
            if choices
            else "Choose a copy that has them."
        )
        raise StudioError(f"{repo} has no safetensors weights.", remedy, field="model")
    # config.json comes after the other small files, so that finding it means that they are all there.
    small = sorted((name for name in names if name.endswith(_SMALL)), key=lambda name: name == "config.json")
    return small + [name for name in large if weights or name == ADAPTER_WEIGHTS]


def _download(
    repo: str,
    gguf: str | None,
    revision: str | None,
    weights: bool,
    monitor: Monitor,
    done: list[int],
    total: list[int],
) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
    from tqdm import tqdm

    class Counter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            monitor.check()
            done[0] += int(n or 0)

    cache = cache_dir()
    sizes = {
        file.rfilename: file.size or 0
        for file in HfApi().model_info(repo, revision=revision, files_metadata=True).siblings or []
    }
    names = [gguf] if gguf else _wanted(repo, sizes, weights)
    missing = [
        name for name in names if not isinstance(try_to_load_from_cache(repo, name, cache, revision), str)
    ]
    total[0] = sum(sizes.get(name, 0) for name in missing)
    files.require_space(cache, total[0], f"Downloading {repo}")
    for name in names:
        monitor.check()
        path = Path(hf_hub_download(repo, name, cache_dir=cache, revision=revision, tqdm_class=Counter))
    return path if gguf else path.parent


def _explain(repo: str, error: BaseException) -> StudioError | None:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        cause = f"{repo} is gated: its owner asks you to accept a licence first."
        remedy = f"Accept it at https://huggingface.co/{repo}, then sign in under Settings or with `hf auth login`."
    elif status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        cause = f"{repo} is neither a folder here nor a model that the Hub will give you."
        remedy = "Check the spelling (owner/name). For a private model, sign in under Settings or with `hf auth login`."
    elif type(error).__module__.startswith(("http", "huggingface_hub")) or isinstance(error, ConnectionError):
        cause = f"{repo} is not on this computer, and the Hub cannot be reached."
        remedy = "Check your connection and try again, or choose a model folder."
    else:
        return None
    return StudioError(cause, remedy, field="model")

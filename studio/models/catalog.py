"""Where models to start from come from: Whetstone's suggestions, this computer, and a search of the Hub."""

import functools
import time
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from studio import disk, files, paths
from studio.background import awaited, in_background
from studio.config.address import ModelAddress
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import hub
from studio.models.download import download, storage_of
from studio.models.families import ConfigJson
from studio.models.lookup import resolve
from studio.models.network import status_of
from studio.models.source import Source
from studio.results.models import FoundModel

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

MOST_RESULTS = 12
_MOST_LISTED = 100  # of which many are for other tasks
# Multimodal models are tuned on text. Some makers name no task.
_TASKS = ("text-generation", "image-text-to-text", "any-to-any", None)
_PATIENCE_S = 12  # huggingface_hub would go on trying for longer.
_LARGEST_CONFIG = 4 * 2**20
_PICKLED = "Its weights are .bin or .pt files, which can run code. Choose a copy in safetensors."
_NO_WEIGHTS = "It has no safetensors weights beside its config.json."
_LOCKED = "Judged by its size, until you accept its licence on the Hub and sign in under Settings."


@dataclass(frozen=True)
class Listing:
    """`config` is the model's config.json, where that can be read. Where it is `locked` behind a licence, it is
    the Hub's public summary of that file: the model's type and quantization, without its sizes."""

    model: FoundModel
    config: ConfigJson | None = None
    locked: bool = False


@functools.cache
def suggested(goal: str) -> list[Listing]:
    """Lightest first."""
    table = tomllib.loads(paths.resource("models.toml").read_text(encoding="utf-8"))
    variant = "base" if goal == "text" else "chat"
    return [
        Listing(
            FoundModel(
                entry[variant],
                "suggested",
                entry["note"],
                entry["parameters"],
                entry["download"],
                gated=entry.get("gated", False),
            ),
            entry["config"],
        )
        for entry in table["model"]
        if variant in entry
    ]


def known(goal: str) -> list[Listing]:
    """The suggestions, and then the other models that are downloaded. It needs no network."""
    sizes = dict(hub.local_models())
    listings = [
        replace(listing, model=replace(listing.model, downloaded=listing.model.name in sizes))
        for listing in suggested(goal)
    ]
    names = {listing.model.name for listing in listings}
    for name, size in sizes.items():
        if name not in names:
            folder = hub.fetch(ModelAddress(name), Monitor(), weights=True)
            model = FoundModel(name, "downloaded", weight_bytes=size, downloaded=True)
            listings.append(Listing(model, files.read_json(folder / "config.json")))
    return listings


def on_disk(path: str, monitor: Monitor) -> Listing:
    """A model's folder or file. A run or an adapter is listed with the figures of its base."""
    model = FoundModel(path, "folder", "From this computer.", downloaded=True)
    if not paths.expand(path).exists():
        return Listing(replace(model, obstacle=f"There is no model at {path}."))
    try:
        source = resolve(path, monitor, weights=False).source
        size = sum(file.stat().st_size for file in source.weight_files() if file.is_file())
        if not source.revision:  # A base on the Hub may be still to download.
            Source.at(Path(source.name))
        return Listing(replace(model, weight_bytes=size), source.config())
    except StudioError as error:
        return Listing(replace(model, obstacle=str(error)))


def matching(listings: Iterable[Listing], words: str) -> list[Listing]:
    wanted = words.lower().split()
    return [listing for listing in listings if all(word in listing.model.name.lower() for word in wanted)]


def search(words: str, monitor: Monitor) -> list[Listing]:
    """The Hub's most downloaded language models with `words` in their names. Of their files, it reads config.json."""
    from huggingface_hub import HfApi

    def listed() -> list["ModelInfo"]:
        found = HfApi().list_models(
            search=words,
            filter="safetensors",
            sort="downloads",
            limit=_MOST_LISTED,
            expand=["pipeline_tag", "library_name", "gated", "downloads", "safetensors"],
        )
        return [info for info in found if info.pipeline_tag in _TASKS and info.library_name != "peft"]

    deadline = time.monotonic() + _PATIENCE_S

    def check() -> None:
        monitor.check()
        if time.monotonic() > deadline:
            raise TimeoutError

    monitor.progress("Searching the Hub")
    try:
        infos = awaited(in_background(listed), check)[:MOST_RESULTS]
    except Exception as error:
        monitor.check()
        raise StudioError(_why_unanswered(error)) from None
    listings = []
    quiet = monitor.relay(lambda _: None)
    for info, details in [(info, in_background(functools.partial(_listing, info, quiet))) for info in infos]:
        try:
            listings.append(awaited(details, check))
        except Exception:  # One repository's trouble must not hide the others.
            monitor.check()
            listings.append(Listing(replace(_summary(info), note="The Hub did not send its details.")))
    return listings


def _why_unanswered(error: Exception) -> str:
    if status_of(error) == 401:
        return "The Hub refuses your token: sign in again under Settings."
    return "The Hub is busy or cannot be reached."


def _summary(info: "ModelInfo") -> FoundModel:
    return FoundModel(
        info.id,
        "hub",
        note=f"{info.downloads or 0:,} downloads last month.",
        parameters=info.safetensors.total if info.safetensors else None,
        gated=bool(info.gated),
    )


def _listing(info: "ModelInfo", monitor: Monitor) -> Listing:
    from huggingface_hub import HfApi, errors

    model = _summary(info)
    details = HfApi().model_info(info.id, files_metadata=True, timeout=_PATIENCE_S)
    sizes = {file.rfilename: file.size or 0 for file in details.siblings or []}
    weight_bytes = sum(sizes[name] for name in hub.weight_names(sizes))
    if not 0 < sizes.get("config.json", 0) <= _LARGEST_CONFIG:
        return Listing(replace(model, obstacle="It has no usable config.json."))
    if not weight_bytes:
        is_pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in sizes)
        return Listing(replace(model, obstacle=_PICKLED if is_pickled else _NO_WEIGHTS))
    model = replace(model, weight_bytes=weight_bytes)
    # Not among the models: there, a config.json means that the tokenizer has come too.
    cache = paths.cache_dir() / "configs"
    wanted = {"config.json": sizes["config.json"]}
    for _ in range(2):  # The copy on disk may have been cut short.
        try:
            folder = download(cache, "model", info.id, details.sha or "", wanted, monitor)
        except errors.GatedRepoError:
            return Listing(replace(model, note=_LOCKED, gated=True), details.config or {}, locked=True)
        with suppress(StudioError):
            return Listing(model, files.read_json(folder / "config.json"))
        disk.delete(storage_of(cache, "model", info.id))
    return Listing(replace(model, obstacle="Its config.json cannot be read."))

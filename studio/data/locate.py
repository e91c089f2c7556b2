"""From what the user named (files, folders, a Hub dataset) to the files to read."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from studio import paths
from studio.config.data import HUB_DATASET
from studio.errors import StudioError
from studio.events import Monitor
from studio.runs.folder import RunFolder

TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")
PROSE_SUFFIXES = (".txt", ".md", ".markdown")
_MODEL_MARKS = {"export_metadata.json", "adapter_config.json", "tokenizer_config.json"}
_ABOUT = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def locate(named: str | list[str], monitor: Monitor, note: Callable[[str], None]) -> list[Path]:
    found: list[Path] = []
    for name in [named] if isinstance(named, str) else named:
        path = paths.expand(name)
        if name.startswith(HUB_DATASET):
            found += _download(name, monitor, note)
        elif path.is_dir():
            found += [path / file for file in _choose(_files_in(path), name, note)]
        elif path.is_file():
            found.append(path)
        else:
            raise StudioError(
                f"There is no file or folder at {name}.",
                f"Check the path. A dataset on the Hub is written {HUB_DATASET}OWNER/NAME.",
            )
    return list(dict.fromkeys(found))


def _choose(names: list[str], where: str, note: Callable[[str], None]) -> list[str]:
    """A folder's data files: its tables, or else its prose, without the splits that are held out."""
    visible = [
        name
        for name in sorted(names)
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))
        and not _ABOUT.fullmatch(PurePosixPath(name).name)
    ]
    tables, prose = (
        [name for name in visible if name.lower().removesuffix(".gz").endswith(suffixes)]
        for suffixes in (TABLE_SUFFIXES, PROSE_SUFFIXES)
    )
    chosen = tables or prose
    if not chosen:
        raise StudioError(
            f"{where} holds no data files.", f"Whetstone reads {', '.join(TABLE_SUFFIXES + PROSE_SUFFIXES)}."
        )
    if any(_TRAIN.search(name) for name in chosen):
        chosen = [name for name in chosen if _TRAIN.search(name) or not _HELD_OUT.search(name)]
    if unread := sorted(set(visible) - set(chosen)):
        more = f" and {len(unread) - 5:,} more" if len(unread) > 5 else ""
        note(f"Not read from the folder: {', '.join(unread[:5])}{more}. Name a file to use it.")
    return chosen


def _download(name: str, monitor: Monitor, note: Callable[[str], None]) -> list[Path]:
    import huggingface_hub as hub
    from tqdm import tqdm

    class Meter(tqdm):
        """Passes on the progress of a download, which is also where it can be cancelled."""

        def __init__(self, *args: Any, total: int | None = None, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True, total=total, initial=initial)

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            monitor.progress(f"Downloading {file}", int(self.n), int(self.total or 0), "bytes")

    parts = name.removeprefix(HUB_DATASET).strip("/").split("/")
    repo, _, revision = "/".join(parts[:2]).partition("@")
    inner = "/".join(parts[2:])
    monitor.progress(f"Looking up {repo}")
    try:
        listed = _list_files(repo, revision or None, note)
        names = [inner] if inner in listed else _one_subset(listed, inner, name, note)
        found = []
        for file in names:
            monitor.progress(f"Downloading {file}")
            path = hub.hf_hub_download(
                repo, file, repo_type="dataset", revision=revision or None, tqdm_class=Meter
            )
            found.append(Path(path))
    except StudioError:
        raise
    except hub.errors.GatedRepoError:
        raise StudioError(
            f"The dataset {repo} is gated.",
            f"Accept its terms at huggingface.co/datasets/{repo}, then sign in under Settings or with `hf auth login`.",
        ) from None
    except Exception as error:  # The HTTP library, and so its errors, differ between hub versions.
        monitor.check()
        raise StudioError(
            f"Cannot fetch the dataset {repo}: {str(error).strip().partition(chr(10))[0]:.200}",
            "Check its name and your connection. A private one needs `hf auth login`.",
        ) from None
    return found


def _list_files(repo: str, revision: str | None, note: Callable[[str], None]) -> list[str]:
    """The dataset's files or, when the Hub is out of reach, those that were downloaded before."""
    import huggingface_hub as hub

    try:
        return hub.list_repo_files(repo, repo_type="dataset", revision=revision)
    except Exception:
        with suppress(OSError, ValueError):
            folder = hub.snapshot_download(
                repo, repo_type="dataset", revision=revision, local_files_only=True
            )
            note(
                f"The Hub cannot be reached, so only the files of {repo} that are on this computer were read."
            )
            return _files_in(Path(folder))
        raise


def _files_in(folder: Path) -> list[str]:
    """Without runs and models, whose logs and tokenizers look like data."""
    found = []
    for place, folders, names in os.walk(folder):
        here = Path(place)
        own = set(RunFolder(here).own_names())
        if here != folder and _MODEL_MARKS.intersection(names):
            own = {*folders, *names}
        folders[:] = [name for name in folders if name not in own]
        found += [here / name for name in names if name not in own]
    return [file.relative_to(folder).as_posix() for file in found if file.is_file()]


def _one_subset(listed: list[str], inner: str, name: str, note: Callable[[str], None]) -> list[str]:
    prefix = f"{inner}/" if inner else ""
    chosen = _choose([file.removeprefix(prefix) for file in listed if file.startswith(prefix)], name, note)
    subsets = sorted({file.partition("/")[0] for file in chosen if "/" in file and _TRAIN.search(file)})
    if len(subsets) > 1:
        raise StudioError(
            f"{name} has several subsets: {', '.join(subsets[:12])}.",
            f"Name one, as in {name.rstrip('/')}/{subsets[0]}.",
        )
    return [prefix + file for file in chosen]

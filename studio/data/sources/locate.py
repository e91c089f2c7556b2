"""From what the user named (files, folders, a Hub dataset) to the files to read."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from studio import paths
from studio.config import DataConfig
from studio.config.address import Address
from studio.data.rows import listed
from studio.data.sources.contents import Contents, dataset_above, labels_for
from studio.data.sources.labels import Labels, Names
from studio.data.sources.repository import HubRepository
from studio.data.sources.splits import (
    DOCUMENT_SUFFIXES,
    HELD_OUT,
    TABLE_SUFFIXES,
    TRAIN,
    names_training,
    role_of,
    suffix_of,
    visible,
)
from studio.data.sources.subsets import find_subsets
from studio.data.sources.version1 import files_of
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.data import Finding, Remedy

LARGE_DOWNLOAD = 50 * 2**20  # bytes; the window asks before it fetches more


@dataclass
class Located:
    """`labels` are the names that only a README gives. `download_bytes` is what a preview has left to fetch."""

    paths: list[Path] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    labels: dict[Path, Labels] = field(default_factory=dict)
    download_bytes: int = 0

    def add(self, files: list[Path], names: dict[str, list[str]]) -> None:
        self.paths = list(dict.fromkeys(self.paths + files))
        for file in files if names else []:
            # Parquet and Arrow may have given the names already, and a name may be a number.
            as_text = suffix_of(file.name) not in (".parquet", ".arrow")
            self.labels[file] = {column: Names(each, as_text=as_text) for column, each in names.items()}


def locate(
    config: DataConfig,
    monitor: Monitor,
    *,
    validation: bool = False,
    limit: int | None = None,
    version1: bool = False,
) -> Located:
    """With a `limit` of rows, files on the Hub are not downloaded but read where they are."""
    found = Located()
    for name in filter(None, [config.validation_path] if validation else config.paths):
        path = paths.expand(name)
        if version1:
            found.add(files_of(name, monitor), {})
        elif path.is_file():
            found.add([path], _labels_of(path))
        else:
            contents = Contents(name, monitor)
            subset = contents.subsets[contents.subset()]
            split = contents.split(validation=validation)
            found.add(contents.repository.fetch(subset.splits[split], limit), subset.labels)
            found.download_bytes += contents.repository.download_bytes(subset.splits[split])
            found.notes += _notes(contents, split, offer=not config.validation_path)
    return found


def download_bytes(config: DataConfig, monitor: Monitor) -> int:
    """What reading all of the training and validation data would fetch."""
    return sum(locate(config, monitor, validation=held, limit=1).download_bytes for held in (False, True))


def pinned(config: DataConfig, monitor: Monitor) -> dict[str, object]:
    """Changes to a run's settings that add each Hub dataset's commit, so that it keeps its data if main moves."""

    def pin(name: str, setting: str) -> str:
        address = Address.parse(name)
        if not address.on_hub:
            return name
        try:
            return str(replace(address, revision=HubRepository(address, monitor).commit))
        except StudioError as error:
            error.field = setting
            raise

    names = [pin(name, "data.path") for name in config.paths]
    held = config.validation_path and pin(config.validation_path, "data.validation_path")
    return {"data.path": names[0] if isinstance(config.path, str) else names, "data.validation_path": held}


def for_measuring(config: DataConfig, monitor: Monitor) -> DataConfig:
    """Nothing is trained on it, so a held-out split needs no naming where it is the only one."""

    def named(name: str) -> str:
        if paths.expand(name).is_file():
            return name
        contents = Contents(name, monitor)
        subset = contents.subset()
        if not contents.suited(subset, validation=False):
            return contents.name_of(subset, contents.split(validation=True))
        held = [split for split in contents.suited(subset, validation=True) if role_of(split) in HELD_OUT]
        if held and not contents.address.split and held != contents.suited(subset, validation=False):
            instead = contents.name_of(subset, held[0])
            monitor.warn(f"This measures the training split. For the held-out one, name {instead}.")
        return name

    return config.changed({"path": [named(name) for name in config.paths]})


def _labels_of(file: Path) -> dict[str, list[str]]:
    above = dataset_above(file)
    if not above:
        return {}
    folder, card = above
    name = file.absolute().relative_to(folder).as_posix()
    return labels_for(name, find_subsets([name], card, published=True))


def _notes(contents: Contents, split: str, *, offer: bool) -> Iterator[Finding]:
    name = contents.subset()
    splits = contents.subsets[name].splits
    remedies = tuple(
        Remedy(f"Validate on {other}", {"validation_path": contents.name_of(name, other)})
        for other in (_companions(split, [one for one in splits if splits[one]]) if offer else [])
    )
    if contents.repository.is_partial:
        text = f"The Hub cannot be reached, so only the files of {contents.address.root} that are on this computer were read."
        yield Finding("offline", "warning", text)
    if contents.is_published and (len(splits) > 1 or len(contents.subsets) > 1 or contents.address.on_hub):
        yield Finding("split", "info", _overview(contents, split), remedies=remedies)
        remedies = ()
    if split == TRAIN and not contents.is_published:
        yield from _beside_training(splits[split])
    accounted = [one.splits for one in contents.subsets.values()] if contents.is_published else []
    known = {
        file for each in [*accounted, {split: splits[split]}] for files in each.values() for file in files
    }
    inside = contents.address.inner and f"{contents.address.inner}/"
    unread = [
        file for file in visible(contents.repository.sizes) if file.startswith(inside) and file not in known
    ]
    if _is_outweighed(splits[split], unread, contents.repository.sizes):
        text = (
            f"Most of the folder is not trained on: {listed(unread, 5)}. Only {listed(splits[split], 3)} "
            "is read. Choose the files to train on, and not their folder."
        )
        yield Finding("unread_texts", "warning", text, remedies=remedies)
    elif unread:
        text = f"Not trained on, from the folder: {listed(unread, 5)}. Name a file to use it."
        yield Finding("unread_files", "info", text, remedies=remedies)


def _is_outweighed(files: list[str], unread: list[str], sizes: dict[str, int]) -> bool:
    """A small table beside much text may be only its index, and a short text beside much JSON only a note."""
    if any(map(names_training, files)):
        return False
    others = DOCUMENT_SUFFIXES if suffix_of(files[0]) in TABLE_SUFFIXES else TABLE_SUFFIXES
    return sum(sizes[file] for file in unread if suffix_of(file) in others) > sum(
        sizes[file] for file in files
    )


def _beside_training(files: list[str]) -> Iterator[Finding]:
    """Beside train.csv, all.csv may hold the test rows again."""
    named = [file for file in files if names_training(file)]
    others = [file for file in files if not names_training(file)]
    tables = all(suffix_of(file) in TABLE_SUFFIXES for file in files)
    if named and others and tables:
        text = (
            f"Also trained on, beside {listed(named, 2)}: {listed(others, 5)}. "
            "If they hold data for testing, choose the files to train on, and not their folder."
        )
        yield Finding("beside_training", "warning", text)


def _overview(contents: Contents, split: str) -> str:
    name = contents.subset()
    splits = [other for other in contents.subsets[name].splits if other != split]
    subsets = [other for other in contents.subsets if other != name]
    part = f"Subset {name}, split {split}" if subsets else f"Split {split}"
    text = f"{part}: {contents.size(name, split)}."
    if splits:
        text += f" Other splits: {contents.splits_listed(name, splits)}."
    if subsets:
        text += f" Other subsets: {contents.subsets_listed(subsets)}."
    return text


def _companions(split: str, splits: list[str]) -> list[str]:
    """The held-out split that goes with this one, as test_sft does with train_sft."""
    if role_of(split) in HELD_OUT:
        return []
    ending = split.partition("_")[2]
    held = [other for role in HELD_OUT for other in splits if role_of(other) == role]
    return ([other for other in held if other.partition("_")[2] == ending] or held)[:1]

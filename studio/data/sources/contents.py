"""What a folder or a Hub dataset offers, and the part of it that an address names."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from studio import paths
from studio.config.address import HUB_DATASET, Address
from studio.data.columns import guess, recognised
from studio.data.rows import counted, listed
from studio.data.sources.card import Card, read_card
from studio.data.sources.repository import HubRepository, Repository
from studio.data.sources.splits import (
    DOCUMENT_SUFFIXES,
    HELD_OUT,
    TABLE_SUFFIXES,
    TRAIN,
    is_held_out,
    role_of,
    suffix_of,
    visible,
)
from studio.data.sources.subsets import Subset, find_subsets, splits_in
from studio.errors import StudioError
from studio.events import Monitor
from studio.files import format_bytes
from studio.runs.folder import RunFolder

_CARD_LEVELS = 3  # how far above a file or folder the README of its dataset is looked for
_LISTED = 12
_SETTINGS_BYTES = 2**20
_SETTINGS_FILES = 50


class Contents:
    """`subsets` are by the `inner` of the address that names each. A file or an inner folder is the only one."""

    def __init__(self, name: str, monitor: Monitor) -> None:
        address = Address.parse(name)
        if address.on_hub:
            self.repository: Repository = HubRepository(address, monitor)
        else:
            address = _on_disk(name)
            self.repository = Repository(paths.expand(address.root))
        self.address = address
        sizes = self.repository.sizes
        is_file = address.inner in sizes
        folder = self.repository.card_folder()
        card = card_beside(folder) if is_file else read_card(folder)
        self.is_published = address.on_hub or card is not None or ".gitattributes" in sizes
        self._names = sizes.keys() - (set() if address.on_hub else _settings_beside_prose(self.repository))
        self.subsets = find_subsets(self._names, card or Card(), published=self.is_published)
        if address.inner and address.inner not in self.subsets:
            self.subsets = {address.inner: self._inner(address.inner, is_file)}

    def subset(self) -> str:
        """The one that is named, or else the default."""
        defaults = [name for name, subset in self.subsets.items() if subset.is_default]
        if not self.address.inner and not defaults:
            raise StudioError(
                f"{self.address} has several subsets: {self.subsets_listed(self.subsets)}.",
                f"Name one, as in {replace(self.address, inner=next(iter(self.subsets)))}.",
            )
        return self.address.inner or defaults[0]

    def split(self, *, validation: bool) -> str:
        """The one that is named, or else the only one that suits. No held-out split is trained on unasked."""
        splits = self.subsets[self.subset()].splits
        named = self.address.split
        if not any(splits.values()):
            if RunFolder(self.address.root).exists():
                remedy = "Name a data file or, to test on the rows that it held out, use `whetstone eval` with --held-out."
                raise StudioError(f"{self.address} is a run folder, not data.", remedy)
            suffixes = ", ".join(TABLE_SUFFIXES + DOCUMENT_SUFFIXES)
            raise StudioError(f"{self.address} holds no data files.", f"Whetstone reads {suffixes}.")
        whole = replace(self.address, split="")
        suited = [named] if named else self.suited(self.subset(), validation=validation)
        if len(suited) == 1 and splits.get(suited[0]):
            return suited[0]
        filled = [split for split in splits if splits[split]]
        offered = self.splits_listed(self.subset(), filled)
        if len(suited) == 1:
            cause = f"{whole} has no split named {suited[0]}, only {offered}."
        elif suited:
            cause = f"{whole} has several splits: {offered}."
        else:
            raise StudioError(
                f"{whole} has only data that is meant for testing: {offered}.",
                f"To train on it anyway, choose that split, as in {replace(whole, split=filled[0])}.",
            )
        example = next((split for split in suited if split in filled), filled[0])
        raise StudioError(cause, f"Name one, as in {replace(whole, split=example)}.")

    def suited(self, subset: str, *, validation: bool) -> list[str]:
        """The splits that best suit training, or validation."""
        splits = list(self.subsets[subset].splits)
        named = self.address.inner or ("" if self.address.on_hub else self.address.root)
        if len(splits) == 1 and is_held_out(Path(named).name):
            return splits  # Whoever names the folder test/ has asked for it.
        for role in (*HELD_OUT, TRAIN, None) if validation else (TRAIN, None):
            found = [split for split in splits if role_of(split) == role]
            if found:
                return [role] if role and role in found else found
        return []

    def size(self, subset: str, split: str) -> str:
        found = self.subsets[subset]
        size = format_bytes(sum(self.repository.sizes[name] for name in found.splits[split]))
        return f"{counted(found.rows[split], 'row')}, {size}" if split in found.rows else size

    def splits_listed(self, subset: str, splits: Iterable[str]) -> str:
        return listed((f"{split} ({self.size(subset, split)})" for split in splits), _LISTED)

    def subsets_listed(self, subsets: Iterable[str]) -> str:
        def size(subset: str) -> str:
            names = {name for files in self.subsets[subset].splits.values() for name in files}
            return format_bytes(sum(self.repository.sizes[name] for name in names))

        return listed((f"{subset} ({size(subset)})" for subset in subsets), _LISTED)

    def name_of(self, subset: str, split: str) -> str:
        """The shortest name for this part that stays unambiguous."""
        inner = subset if len(self.subsets) > 1 else self.address.inner
        return str(replace(self.address, inner=inner, split=split))

    def _inner(self, inner: str, is_file: bool) -> Subset:
        splits = {TRAIN: [inner]} if is_file else splits_in(inner, self._names, published=self.is_published)
        if not splits:
            whole = replace(self.address, inner="", split="")
            subset, _, last = inner.rpartition("/")
            if any(last in one.splits for one in self.subsets.values()):
                remedy = f"A split follows a colon: {replace(whole, inner=subset, split=last)}."
            else:
                remedy = f"Its subsets are {self.subsets_listed(self.subsets)}."
            raise StudioError(f"{whole} has no subset, file or folder of data named {inner}.", remedy)
        return Subset(splits, labels=labels_for(next(iter(splits.values()))[0], self.subsets))


def labels_for(file: str, subsets: dict[str, Subset]) -> dict[str, list[str]]:
    holders = (one for one in subsets.values() if any(file in files for files in one.splits.values()))
    return next((subset.labels for subset in holders), {})


def card_beside(folder: Path) -> Card | None:
    """For a file that is named, which can be read whatever is wrong with the README."""
    try:
        return read_card(folder)
    except StudioError:
        return None


def dataset_above(path: Path) -> tuple[Path, Card] | None:
    """The clone of a dataset that `path` lies in."""
    for folder in path.absolute().parents[:_CARD_LEVELS]:
        if card := card_beside(folder):
            return folder, card
    return None


def _settings_beside_prose(repository: Repository) -> set[str]:
    """JSON files that hold no examples. Taken for tables, they would displace the texts beside them."""
    names = visible(repository.sizes)
    small = [
        name for name in names if name.lower().endswith(".json") and repository.sizes[name] < _SETTINGS_BYTES
    ]
    if len(small) > _SETTINGS_FILES or not any(suffix_of(name) in DOCUMENT_SUFFIXES for name in names):
        return set()
    return {name for name in small if _is_settings(repository.folder / name)}


def _is_settings(file: Path) -> bool:
    """One object, which is neither an example nor a table, and has no list of rows."""
    try:
        value = json.loads(file.read_bytes())
    except (ValueError, RecursionError, OSError):
        return False  # The reader says what is wrong with it.
    if not isinstance(value, dict) or not value:
        return not value
    cells = value.values()
    is_example = recognised(list(value), {}) >= 2 or guess("text", value)
    is_table = len(value) > 1 and all(isinstance(cell, dict | list) for cell in cells)
    has_rows = any(isinstance(cell, list) and cell and isinstance(cell[0], dict | list) for cell in cells)
    return not (is_example or is_table or has_rows)


def _on_disk(name: str) -> Address:
    """A subset is named like a folder in its dataset, whether or not there is one."""
    address = Address(name) if paths.expand(name).exists() else Address.parse(name)
    path = paths.expand(address.root)
    above = None if path.is_dir() and card_beside(path) else dataset_above(path)
    if above:
        root = above[0]
        inner = path.absolute().relative_to(root).as_posix()
        if not any(part.startswith(".") for part in inner.split("/")):
            return replace(address, root=str(root), inner=inner)
    if path.is_dir():
        return replace(address, root=address.root.rstrip("/\\") or address.root)
    if path.is_file():
        raise StudioError(f"{address.root} is one file, so it has no splits.", f"Leave out :{address.split}.")
    raise StudioError(
        f"There is no file or folder at {name}.",
        f"Check the path. A dataset on the Hub is written {HUB_DATASET}OWNER/NAME.",
    )

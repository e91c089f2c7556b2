"""Which files hold data, and which split each is in, told by their names as the `datasets` library tells it."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from studio.config.run import EDITS_SUFFIX

# In the order of preference, where a dataset is published in several formats.
TABLE_SUFFIXES = (
    ".parquet",
    ".jsonl",
    ".ndjson",
    ".json",
    ".csv",
    ".tsv",
    ".arrow",
    ".xlsx",
    ".xlsm",
    ".xls",
    ".ods",
)
MARKDOWN_SUFFIXES = (".md", ".markdown")
PROSE_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
WEB_SUFFIXES = (".html", ".htm", ".xhtml")
DOCUMENT_SUFFIXES = (*PROSE_SUFFIXES, ".pdf", ".docx", *WEB_SUFFIXES)
TRAIN = "train"
HELD_OUT = ("validation", "test")

_KEYWORDS = {
    TRAIN: "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation|holdout|heldout",
}
_ROLES = {
    word + ending: role
    for role, words in _KEYWORDS.items()
    for word in words.split("|")
    for ending in ("", "set", "data")
}
# Beside a file that is named for training, these are held out too. Elsewhere exam.csv may be all the data.
_OTHER_NAMES = {
    **dict.fromkeys(("validate", "development"), "validation"),
    **dict.fromkeys(("tests", "testa", "testb", "devtest", "evals", "exam"), "test"),
}
_WORD = re.compile(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![^\W\d_A-Z])")
_SHARD = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*")
_ABOUT = re.compile(r"(readme|licen[sc]e|dataset_infos?|dataset_dict)(\.\w+)?", re.IGNORECASE)

Splits = dict[str, list[str]]


def role_of(name: str) -> str | None:
    """Whether a name such as train_sft says "train", "validation" or "test". Its last such word counts."""
    return next((_ROLES[word] for word in reversed(_words(name)) if word in _ROLES), None)


def suffix_of(name: str) -> str:
    return "." + name.lower().removesuffix(".gz").rpartition(".")[2]


def visible(names: Iterable[str]) -> list[str]:
    """Without hidden files, those that describe or edit the data, and what `save_to_disk` keeps beside its shards."""
    listed = set(names)
    saved = {
        name.removesuffix("state.json")
        for name in listed
        if name.endswith("state.json") and name.removesuffix("state.json") + "dataset_info.json" in listed
    }
    kept = []
    for name in sorted(listed):
        file = name.rpartition("/")[2]
        is_hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))
        is_state = name.removesuffix(file) in saved and file.startswith(("state.json", "cache-"))
        if not (is_hidden or is_state or _ABOUT.fullmatch(file) or file.endswith(EDITS_SUFFIX)):
            kept.append(name)
    return kept


def data_files(names: list[str], *, one_format: bool) -> list[str]:
    """The tables or, if there are none, the prose. With `one_format`, only those in the commonest."""
    counts = Counter(map(suffix_of, names))
    suffixes = [one for one in TABLE_SUFFIXES if counts[one]] or [
        one for one in DOCUMENT_SUFFIXES if counts[one]
    ]
    if one_format and suffixes:
        suffixes = [max(suffixes, key=counts.__getitem__)]
    chosen = [name for name in names if suffix_of(name) in suffixes]
    # Beside report.txt, report.pdf is what it was saved from.
    saved = {name.rpartition(".")[0] for name in chosen if suffix_of(name) in PROSE_SUFFIXES}
    return [
        name for name in chosen if suffix_of(name) in PROSE_SUFFIXES or name.rpartition(".")[0] not in saved
    ]


def infer_splits(names: list[str], *, keep_unnamed: bool) -> Splits:
    """Files that name no split are for training, unless others say that they are and not `keep_unnamed`."""
    shards = {name: shard[1] for name in names if (shard := _SHARD.fullmatch(name.rpartition("/")[2]))}
    # Beside train-00000-of-00001, unsupervised-00000-of-00001 is a split too. On its own, part-00000-… is not.
    sharded = {_folder(name) for name, split in shards.items() if role_of(split) or _folder(name) == "data"}
    patterns = {_pattern(part) for name in names for part in _parts(name) if role_of(part) == TRAIN}
    found = {
        name: shards[name] if name in shards and _folder(name) in sharded else _named_split(name, patterns)
        for name in names
    }
    has_training = any(split and role_of(split) == TRAIN for split in found.values())
    splits: Splits = {}
    for name, split in found.items():
        if split or keep_unnamed or not has_training:
            splits.setdefault(split or TRAIN, []).append(name)
    return in_order(splits)


def in_order(splits: Splits) -> Splits:
    order = [TRAIN, *HELD_OUT, None]
    return {name: splits[name] for name in sorted(splits, key=lambda name: order.index(role_of(name)))}


def subset_folder(name: str) -> str:
    """The folders above the first that is named after a split."""
    folders = name.split("/")[:-1]
    end = next((place for place, folder in enumerate(folders) if is_only_split(folder)), len(folders))
    return "/".join(folders[:end])


def _named_split(name: str, training_patterns: set[str]) -> str | None:
    """The innermost name that is just a split, as in test/; or else the innermost that mentions one."""
    parts = _parts(name)
    suffix = suffix_of(name)
    # A document's title may hold any word: blood-test.md, or testing.md. But wiki.test.txt beside wiki.train.txt
    # is a split.
    is_titled = suffix in DOCUMENT_SUFFIXES and suffix != ".txt"
    exact = filter(is_only_split, parts[1:] if is_titled else parts)
    mentions = (part for part in parts if suffix in TABLE_SUFFIXES or _pattern(part) in training_patterns)
    if role := next(filter(None, map(role_of, [*exact, *mentions])), None):
        return role
    others = (_OTHER_NAMES.get("".join(_words(part))) for part in parts if "*" in training_patterns)
    return next(filter(None, others), None)


def is_only_split(name: str) -> bool:
    words = [word for word in _words(name) if word not in ("set", "data", "split", "of")]
    return len(words) == 1 and words[0] in _ROLES


def is_held_out(name: str) -> bool:
    """Whether a folder's or a sheet's whole name is that of a split for testing or validation."""
    return is_only_split(name) and role_of(name) in HELD_OUT


def names_training(file: str) -> bool:
    return TRAIN in map(role_of, _parts(file))


def _pattern(name: str) -> str:
    """The name with a gap for each word that could be a split."""
    return " ".join("*" if word in _ROLES else word for word in _words(name))


def _words(name: str) -> list[str]:
    words = " ".join(_WORD.findall(name)).lower()
    return words.replace("held out", "heldout").replace("hold out", "holdout").split()


def _parts(name: str) -> list[str]:
    """The file's name without its suffix, and then its folders from the innermost."""
    return [PurePosixPath(name.removesuffix(".gz")).stem, *reversed(name.split("/")[:-1])]


def _folder(name: str) -> str:
    return name.rpartition("/")[0]

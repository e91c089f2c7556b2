"""The examples that a run trains and validates on, as views of the cached tokens."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from studio.config import DataConfig
from studio.config.data import Thinking
from studio.data.answers import Answers
from studio.data.dataset import Dataset
from studio.data.examples import Document, Example
from studio.data.findings import find, goal_mismatch
from studio.data.prepared.tokenized import CONTINUES, THOUGHT, TOOLS, Tokenized
from studio.data.selection import Selection
from studio.data.split import hold_out
from studio.engine.text.encoder import Encoder
from studio.engine.text.token_cache import tokenize
from studio.engine.text.tokens import EncodedExample, Tokens
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.seen import SeenRows, among
from studio.results.task import Task

_SCAN_TOKENS = 2**22


class Examples(Protocol):
    """Encoded examples by number."""

    @property
    def encoder(self) -> Encoder: ...

    @property
    def kind(self) -> str:
        """Whether they are "conversations", "pairs" or "text"."""

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each, both sides of a pair summed."""

    @property
    def digests(self) -> np.ndarray:
        """By which each is known again, [examples, 2]: one of its whole row, and one of its prompt."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> EncodedExample: ...

    def example(self, index: int) -> Example:
        """What it was encoded from; for plain text, the text of its window."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """`starts` and `sizes` have a column for each side of an example; `rows` says where it came from."""

    dataset: Dataset
    tokens: Tokenized
    encoder: Encoder
    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> EncodedExample:
        sides = zip(self.starts[index], self.sizes[index], strict=True)
        paired = self.starts.shape[1] > 1
        return tuple(
            self.encoder.fit(Tokens(*self.tokens.read(start, size)), paired) for start, size in sides
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.sizes.sum(axis=1)

    @property
    def kind(self) -> str:
        return self.dataset.kind

    @property
    def answers(self) -> np.ndarray:
        """A digest of each example's last answer."""
        return self.dataset.index["answer"][self.rows]

    @property
    def digests(self) -> np.ndarray:
        if self.kind == "text":
            return np.stack([self.prompts] * 2, axis=1)
        index = self.dataset.index
        cells = index["key"][self.rows]  # They stay the same under any template. An added row has none.
        return np.stack([np.where(cells, cells, index["digest"][self.rows]), self.prompts], axis=1)

    @property
    def prompts(self) -> np.ndarray:
        """A digest of what each asks. The windows of one long document differ, so that some can be held out."""
        prompts = self.dataset.index["prompt"][self.rows]
        if self.kind != "text":
            return prompts
        inside = self.starts[:, 0] - self.tokens.starts[np.searchsorted(self.tokens.rows, self.rows)]
        return prompts + inside.astype(np.uint64)

    def occurring(self, ids: Collection[int]) -> set[int]:
        found: set[int] = set()
        for start in range(0, int(self.tokens.lengths.sum()) if ids else 0, _SCAN_TOKENS):
            chunk, _ = self.tokens.read(start, _SCAN_TOKENS)
            found.update(np.unique(chunk[np.isin(chunk, list(ids))]).tolist())
        return found

    def example(self, index: int) -> Example:
        if self.dataset.kind == "text":
            return Document(self.encoder.decode(self[index][0].ids.tolist()))
        return self.dataset.example(int(self.rows[index]))

    def subset(self, which: np.ndarray) -> "Corpus":
        return replace(self, rows=self.rows[which], starts=self.starts[which], sizes=self.sizes[which])


@dataclass(frozen=True)
class Split:
    train: Corpus
    validation: Corpus | None
    shape: str
    task: Task

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the examples or their split do, wherever the files are."""
        digest = hashlib.sha256()
        for corpus in filter(None, (self.train, self.validation)):
            digest.update(corpus.dataset.index["digest"][corpus.rows].tobytes() + b"|")
        return digest.hexdigest()

    @property
    def absent_labels(self) -> int:
        """How many of the labels in training have no validation example."""
        if self.task.kind != "labels" or not self.validation:
            return 0
        return len(np.setdiff1d(self.train.answers, self.validation.answers))

    @property
    def has_tools(self) -> bool:
        return bool(self.train.tokens.flagged(TOOLS)[self.train.rows].any())

    def thinking(self, parent: Thinking | None) -> Thinking | None:
        """How to ask a model that was trained on this. Plain text leaves it as its `parent` was."""
        setting = self.train.encoder.thinking
        if setting != "auto":
            return setting
        if self.train.kind == "text":
            return parent or "auto"
        return "on" if self.train.tokens.flagged(THOUGHT)[self.train.rows].any() else "off"

    def occurring(self, ids: Collection[int]) -> set[int]:
        """Which of `ids` are anywhere in the data."""
        return self.train.occurring(ids) | (self.validation.occurring(ids) if self.validation else set())


def prepare(
    data: DataConfig,
    encoder: Encoder,
    monitor: Monitor,
    *,
    pairs: bool,
    seed: int,
    seen: SeenRows | None = None,
    earlier: Task | None = None,
) -> Split:
    """Reads, tokenizes and splits. The length limit is the encoder's, which may be below the setting."""
    return with_held_out(
        read(data, encoder, monitor, pairs=pairs, earlier=earlier), data, seed, monitor, seen
    )


def read(
    data: DataConfig, encoder: Encoder, monitor: Monitor, *, pairs: bool, earlier: Task | None = None
) -> Split:
    """Every example, and those of the validation file if there is one. `earlier` is the model's task so far."""
    version1 = encoder.thinking is None
    dataset = Dataset.open(data, monitor, version1=version1)
    held = Dataset.open(data, monitor, validation=True, version1=version1) if data.validation_path else None
    train, answers = _corpus(data, dataset, held, encoder, monitor, pairs, "data.path")
    task = answers.task_of(np.isin(np.arange(len(dataset)), train.rows), earlier)
    validation = None
    if held is not None:
        validation, _ = _corpus(data, held, None, encoder, monitor, pairs, "data.validation_path")
    return Split(train, validation, dataset.shape, task)


def with_held_out(
    whole: Split, data: DataConfig, seed: int, monitor: Monitor, seen: SeenRows | None = None
) -> Split:
    """`seen` is of the model that is to be trained."""
    if whole.validation or not data.validation_split:
        return whole
    train, validation = _split(whole.train, data, seed, seen, monitor)
    if validation is None:
        monitor.log("Validation is off: there are too few different examples to spare one.")
    return replace(whole, train=train, validation=validation)


def _corpus(
    data: DataConfig,
    dataset: Dataset,
    held: Dataset | None,
    encoder: Encoder,
    monitor: Monitor,
    pairs: bool,
    field: str,
) -> tuple[Corpus, Answers]:
    dataset.require_examples(field)
    if mismatch := goal_mismatch(dataset.kind, pairs):
        raise StudioError(*mismatch, field=field)
    tokens = tokenize(dataset, encoder, monitor)
    limit = encoder.max_length
    selection = Selection(data, dataset, tokens, held, pairs, limit, thorough=False)
    for finding in find(selection, data, "dpo" if pairs else None):
        if finding.level != "error" and finding.code not in ("few_examples", "validation_rows"):
            text = f"Validation file: {finding.text}" if field != "data.path" else finding.text
            (monitor.warn if finding.level == "warning" else monitor.log)(text)
    used = tokens.used(dataset.kind, pairs)
    used = used[selection.kept[tokens.rows[used]]]
    if dataset.kind == "text":
        corpus = Corpus(dataset, tokens, encoder, *_windows(tokens, used, limit))
    else:
        sides = used[tokens.answers[used] < limit].reshape(-1, 2 if pairs else 1)
        sizes = np.minimum(tokens.lengths[sides], limit)
        corpus = Corpus(dataset, tokens, encoder, tokens.rows[sides[:, 0]], tokens.starts[sides], sizes)
    if not len(corpus):
        row = int(dataset.usable.argmax())
        file, line = dataset.place(row)
        too_short = selection.marks.get("answerless", selection.kept).any()
        raise StudioError(
            f"No example of {file} is left to train on. Line {line}: {selection.remark(row)}",
            f"Raise data.max_length above {limit}."
            if too_short
            else "See `whetstone data --model` for every row.",
            field="data.max_length" if too_short else field,
        )
    return corpus, selection.answers


def _windows(tokens: Tokenized, used: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts each document into full windows. The passages of a file lie together, and count as one."""
    rows = tokens.rows[used]
    goes_on = tokens.flagged(CONTINUES)[rows] & (np.diff(rows, prepend=-2) == 1)
    firsts = np.flatnonzero(~goes_on)
    begins = tokens.starts[used[firsts]]
    totals = np.add.reduceat(tokens.lengths[used], firsts) if len(used) else firsts
    counts = (totals + limit - 2) // limit  # A last window of one token has nothing to predict.
    offsets = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * limit
    starts = np.repeat(begins, counts) + offsets
    sizes = np.minimum(np.repeat(totals, counts) - offsets, limit)
    return tokens.rows[np.searchsorted(tokens.starts, starts, "right") - 1], starts[:, None], sizes[:, None]


def _split(
    corpus: Corpus, data: DataConfig, seed: int, seen: SeenRows | None, monitor: Monitor
) -> tuple[Corpus, Corpus | None]:
    keys = [corpus.prompts]
    if corpus.kind != "text":
        keys.append(corpus.dataset.index["digest"][corpus.rows])
    draw = partial(
        hold_out, keys, data.validation_split, seed, corpus.answers if data.stratify is True else None
    )
    held = draw()
    if seen:
        # A prompt that it has learnt to answer gives away no preference between two answers.
        digests = corpus.digests[:, :1] if corpus.kind == "pairs" else corpus.digests
        learnt = among(digests, seen.learnt)
        if learnt[held].any():
            # Not just any that it has not learnt: those would be the new rows, which it is meant to learn.
            unlearnt = draw(allowed=(held | among(digests, seen.held_out)) & ~learnt)
            if unlearnt.any():
                held = unlearnt
                monitor.log("Examples that the starting model has learnt are not held out.")
            else:
                monitor.warn("The starting model has learnt the held-out examples, so they will flatter it.")
    if not held.any():
        return corpus, None
    # Shuffled, so that its first few are a fair sample of a sorted file.
    return corpus.subset(~held), corpus.subset(np.random.default_rng(seed).permutation(np.flatnonzero(held)))

"""Marks the rows whose answer is out of line with the others'."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from studio.data.answers import Answers, folded
from studio.data.answers.label_slips import LabelSlips
from studio.data.dataset import Dataset
from studio.data.prepared.json_forms import form_of
from studio.data.prepared.traits import CALLS, MEDIA, ONLY, TERSE

_EXCEPTIONS = 10  # So many rows, or a tenth of them, are too few to be the rule.
_OPEN_ENDED = 3  # A prompt with more different answers than this, like "Name a fruit", has no right one.


class AnswerMarks:
    """`by_name` has a function for each mark, so that none is computed unasked."""

    def __init__(self, dataset: Dataset, answers: Answers) -> None:
        self._dataset = dataset
        self._answers = answers

    @property
    def by_name(self) -> dict[str, Callable[[], np.ndarray]]:
        return {
            "label_variants": lambda: self._answers.among(self.labels.variants),
            "label_typos": lambda: self._answers.among(self.labels.typos),
            "conflicts": self._conflicts,
            "rare_labels": self._rare_labels,
            "broken_json": self._broken_json,
        }

    @cached_property
    def labels(self) -> LabelSlips:
        answers = self._answers
        return LabelSlips(answers.counts(answers.rows) if answers.task == "labels" else {})

    def breach(self, row: int) -> str:
        return self._answers.form.breach(form_of(self._answers.text(row)))

    def _rare_labels(self) -> np.ndarray:
        # The first rows of a sorted file may stop in the middle of a label.
        return self._answers.among(self.labels.rare if self._dataset.about["complete"] else ())

    def _broken_json(self) -> np.ndarray:
        answers = self._answers
        if answers.task != "json":
            return np.zeros_like(answers.rows)
        broken = [form for form, row, _ in answers.representatives("form", answers.rows) if self.breach(row)]
        return answers.rows & np.isin(self._dataset.index["form"], broken)

    def _conflicts(self) -> np.ndarray:
        """Every row of a prompt that has two answers, unless the data seems to vary them on purpose."""
        if not self._dataset.has_repeats("prompt"):
            return np.zeros_like(self._answers.rows)
        index = self._dataset.index
        labelled = self._answers.task == "labels"
        rows = self._answers.rows & (index["traits"] & (ONLY | MEDIA | CALLS) == ONLY)
        rows = disagreeing(index["prompt"], index["answer"], rows)
        if not labelled and rows.sum() > max(_EXCEPTIONS, self._answers.rows.sum() / 10):
            # Then sentences may be wordings of one answer. "Paris" and "Lyon" still are not.
            rows = disagreeing(index["prompt"], index["answer"], rows & (index["traits"] & TERSE > 0))
        if not rows.any():
            return rows
        # Only now is any text read, to see which of these answers merely differ in spelling.
        spellings: dict[str, int] = {}
        renamed = {}
        for digest, row, _ in self._answers.representatives("answer", rows):
            text = self._answers.text(row)
            renamed[digest] = spellings.setdefault(folded(self.labels.typos.get(text, text)), digest)
        answers = index["answer"].copy()
        answers[rows] = [renamed.get(digest, digest) for digest in answers[rows].tolist()]
        return disagreeing(index["prompt"], answers, rows, most=None if labelled else _OPEN_ENDED)


def disagreeing(
    prompts: np.ndarray, answers: np.ndarray, rows: np.ndarray, most: int | None = None
) -> np.ndarray:
    """Marks those of `rows` whose prompt has two different answers among them, or up to `most`."""
    marked = np.zeros_like(rows)
    groups = np.unique(prompts[rows], return_inverse=True)[1]
    pairs = np.sort(groups << 32 | answers[rows])
    different = np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] >> 32)
    marked[rows] = ((different > 1) & (different <= (most or np.inf)))[groups]
    return marked

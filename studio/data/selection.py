"""Which rows reach training. The report and the training run both ask here, so they cannot disagree."""

import functools

import numpy as np

from studio.config import DataConfig
from studio.data.answers import Answers
from studio.data.answers.marks import AnswerMarks
from studio.data.dataset import Dataset
from studio.data.prepared.tokenized import (
    DROPPED_TEXT,
    EMPTY_THOUGHT,
    REFUSED,
    SPECIAL_TEXT,
    TAGGED_CALLS,
    THOUGHT,
    TOOLS_AS_TEXT,
    UNOFFERED_CALL,
    Tokenized,
)
from studio.data.prepared.traits import MEDIA
from studio.data.rows import Fault

_REASONS = {
    "answerless": "The length limit cuts off the whole answer.",
    "duplicates": "It repeats an earlier row.",
    "overlap": "Its prompt is also in the validation file.",
    "truncated": "It is longer than the length limit.",
    "special_tokens": "Its text holds one of the model's special tokens.",
    "dropped_text": "The model's chat template drops the text of one of its messages.",
    "unoffered_calls": "It calls a tool that it does not offer.",
    "media": "It refers to an image or a recording that the model will not get.",
    "label_variants": "Its label is written another way in other rows.",
    "label_typos": "Its label looks like a typo.",
    "conflicts": "Another row gives its prompt another answer.",
    "rare_labels": "Few other rows have its label.",
}
_TOKEN_FLAGS = {
    "thoughts_left_out": THOUGHT,
    "thoughts_as_text": THOUGHT,
    "empty_thoughts": EMPTY_THOUGHT,
    "tools_as_text": TOOLS_AS_TEXT,
    "tagged_calls": TAGGED_CALLS,
}


class Selection:
    """`marks` has a mask over the rows for each thing noticed, and `kept` those that are trained on."""

    def __init__(
        self,
        config: DataConfig,
        dataset: Dataset,
        tokens: Tokenized | None,
        validation: Dataset | None,
        pairs: bool,
        limit: int,
        *,
        thorough: bool = True,
    ) -> None:
        """Unless `thorough`, answers are compared with each other only where that leaves rows out."""
        self.dataset = dataset
        self.tokens = tokens
        self.validation = validation
        self.pairs = pairs
        self.limit = limit
        self.answers = Answers(dataset, config.task)
        self.answer_marks = AnswerMarks(dataset, self.answers)
        self.marks = {"media": dataset.usable & (dataset.index["traits"] & MEDIA > 0)}
        self.marks["duplicates"] = dataset.duplicates()
        self.lengths: np.ndarray | None = None
        if validation is not None:
            self.marks["overlap"] = dataset.overlap(validation)
        if tokens is not None:
            self.lengths = tokens.row_lengths(dataset.kind, pairs)
            self.marks["refused"] = tokens.flagged(REFUSED)
            self.marks["special_tokens"] = tokens.flagged(SPECIAL_TEXT)
            self.marks["dropped_text"] = tokens.flagged(DROPPED_TEXT)
            self.marks["unoffered_calls"] = tokens.flagged(UNOFFERED_CALL)
            if dataset.kind != "text":  # Text is cut into windows, and loses nothing.
                self.marks["answerless"] = tokens.answerless(dataset.kind, pairs, limit)
                self.marks["truncated"] = (self.lengths > limit) & ~self.marks["answerless"]
        for name, mark in self.answer_marks.by_name.items():
            if thorough or name in config.leave_out:
                self.marks[name] = mark()
        # Most marks are on no row. They share one value, since two selections are held while an edit is applied.
        nowhere = np.broadcast_to(False, len(dataset))
        self.marks = {name: mask if mask.any() else nowhere for name, mask in self.marks.items()}
        self.dropped = [name for name in ("refused", "answerless", *config.leave_out) if name in self.marks]
        self.kept = dataset.usable.copy()
        for name in self.dropped:
            self.kept &= ~self.marks[name]

    def remark(self, row: int) -> str:
        """Why the row is left out or, if it is kept, what is doubtful about it."""
        if not self.dataset.usable[row]:
            return self.dataset.record(row)["reason"]
        name = next((name for name in (*self.dropped, *self.marks) if self.marks[name][row]), "")
        if name == "broken_json":
            return f"Its answer {self.answer_marks.breach(row)}."
        return self.tokens.refusal(row) if name == "refused" and self.tokens else _REASONS.get(name, "")

    def doubtful(self) -> np.ndarray:
        """Marks every row that has a remark."""
        return functools.reduce(np.logical_or, self.marks.values(), ~self.dataset.usable)

    def rows_of(self, code: str) -> np.ndarray | None:
        """Marks the rows that the finding with this code is about, if it is about some."""
        if code == "edits":
            edited = np.zeros(len(self.dataset), bool)
            edited[list(self.dataset.applied)] = True
            return edited
        if code.upper() in Fault.__members__:
            return self.dataset.faults == Fault[code.upper()]
        if self.tokens and code in _TOKEN_FLAGS:
            return self.tokens.flagged(_TOKEN_FLAGS[code])
        return self.marks.get(code)

    def label_counts(self) -> dict[str, int]:
        return self.answers.counts(self.kept) if self.answers.task == "labels" else {}

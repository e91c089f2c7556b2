"""What kind of answers a dataset has: labels, JSON, tool calls or free text. It reads the index, and few rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from studio.config.data import TaskKind
from studio.data.answers.schema import schema_of, style_of
from studio.data.dataset import Dataset
from studio.data.prepared.json_forms import Form, SharedForm, are_very_few, form_of
from studio.data.prepared.traits import CALLS, SHORT, answer_of
from studio.data.provenance import provenance_columns
from studio.errors import StudioError
from studio.results.task import Task

MAX_READ = 2000  # different answers, or forms of JSON, whose text is looked up
FEW_TO_SHOW_A_TASK = 50  # Fewer rows may well lack some of the keys, or any call.
_MAX_NUMBERED_LABELS = 200
_STYLE_ROWS = 200  # read for the order of their keys and their spacing
_CHUNK_ROWS = 2**15
_WORD_GAP = re.compile(r"(?<=\w)[\s_-]+(?=[^\W\d])|(?<=[^\W\d])[\s_]+(?=\d)")
_POINT_ZERO = re.compile(r"^(-?\d+)\.0$")
_NUMBER = re.compile(r"[-+$]?[\d.,/]+%?")


def folded(answer: str) -> str:
    """Without case, spacing, a full stop or the .0 that pandas adds. Signs stay, since C++ is not C and -1 is not 1."""
    text = unicodedata.normalize("NFKC", answer).casefold().strip().rstrip(".。")
    return _WORD_GAP.sub("", _POINT_ZERO.sub(r"\1", text)) or answer


class Answers:
    """The last answer of each usable conversation. Pairs and plain text have none."""

    def __init__(self, dataset: Dataset, chosen: Literal["auto"] | TaskKind = "auto") -> None:
        self._chosen = chosen
        self._dataset = dataset
        self.rows: np.ndarray = dataset.usable & (dataset.kind == "conversations")

    @cached_property
    def task(self) -> TaskKind:
        if self._chosen != "auto":
            return self._chosen
        if "source_text" in provenance_columns(self._dataset.about["columns"]):
            return "text"  # Each fact is asked about in several ways, which does not make it a label.
        index = self._dataset.index
        if self._share(index["traits"] & CALLS) >= 1 / 4:  # Data for tools also teaches when not to call.
            return "tools"
        if self._share(index["form"]) > 1 / 2:
            return "json"
        if self._share(index["traits"] & SHORT) >= 0.9 and _are_labels(self.counts(self.rows)):
            return "labels"
        return "text"

    def task_of(self, rows: np.ndarray, earlier: Task | None = None) -> Task:
        """The task, with the labels or the schema of `rows`. A few rows need not show a model's `earlier` one."""
        is_known = earlier and earlier.kind == self._chosen and rows.sum() < FEW_TO_SHOW_A_TASK
        rows = rows & self.rows
        if self._chosen in ("labels", "json") and not is_known and (reason := self._mismatch(rows)):
            raise StudioError(reason, 'Choose another task, or leave it on "auto".', field="data.task")
        task = Task(self.task, columns=self._dataset.about["mapping"])
        if self.task == "labels":
            return replace(task, labels=tuple(self.counts(rows)))
        if self.task != "json":
            return task
        form = SharedForm(self._forms(rows), are_very_few)
        numbers = np.flatnonzero(rows)
        spread = numbers[:: max(1, len(numbers) // _STYLE_ROWS)].tolist()
        one_of_each = [row for _, row, _ in self.representatives("form", rows)]
        texts = [self.text(row) for row in dict.fromkeys([*spread, *one_of_each])]
        texts = [text for text in texts if not form.breach(form_of(text))] or texts
        return replace(task, schema=schema_of(form, texts), style=style_of(texts))

    def _mismatch(self, rows: np.ndarray) -> str:
        """Why the answers cannot be what the user says they are, or nothing."""
        total = int(rows.sum())
        index = self._dataset.index
        named = "labels" if self._chosen == "labels" else "JSON"
        start = f"The task is set to {named}, but"
        if not total:
            return f"{start} the data has no prompts with one answer each."
        if self._chosen == "json":
            parsed = int(np.count_nonzero(index["form"][rows]))
            is_rare = parsed < total / 4
            return f"{start} {parsed:,} of {total:,} answers are a JSON object or list." if is_rare else ""
        counts = self.counts(rows)
        once = sum(count == 1 for count in counts.values())
        if not counts:
            return f"{start} there are more than {MAX_READ:,} different answers."
        if len(counts) == 1:
            return f"{start} every answer is the same."
        if once == total or (once > total / 2 and self._share(index["traits"] & SHORT) < 0.9):
            return f"{start} {once:,} of {total:,} answers occur only once."
        return ""

    def counts(self, rows: np.ndarray) -> dict[str, int]:
        """How many of `rows` have each answer, commonest first. Empty if the answers are too varied to list."""
        digests, counts = np.unique(self._dataset.index["answer"][rows & self.rows], return_counts=True)
        found = zip(digests.tolist(), counts.tolist(), strict=True) if self._texts else ()
        named = [(self._texts[digest], count) for digest, count in found]
        return dict(sorted(named, key=lambda pair: (-pair[1], pair[0])))

    def among(self, answers: Collection[str]) -> np.ndarray:
        """Marks the rows that have one of the answers that `counts` lists."""
        if not answers:
            return np.zeros_like(self.rows)
        digests = [digest for digest, text in self._texts.items() if text in answers]
        return self.rows & np.isin(self._dataset.index["answer"], digests)

    def text(self, row: int) -> str:
        return answer_of(self._dataset.example(row))

    def representatives(self, field: str, rows: np.ndarray) -> list[tuple[int, int, int]]:
        """The commonest values of a field of the index, each with the first of `rows` to have it, and their number."""
        stored = self._dataset.index[field]
        values, counts = np.unique(stored[rows], return_counts=True)
        order = np.argsort(-counts, kind="stable")[:MAX_READ]
        wanted = dict(zip(values[order].tolist(), counts[order].tolist(), strict=True))
        firsts: dict[int, int] = {}
        for start in range(0, len(rows), _CHUNK_ROWS):  # Sorting all the row numbers would take much memory.
            if len(firsts) == len(wanted):
                break
            numbers = start + np.flatnonzero(rows[start : start + _CHUNK_ROWS])
            found, places = np.unique(stored[numbers], return_index=True)
            for value, row in zip(found.tolist(), numbers[places].tolist(), strict=True):
                if value in wanted:
                    firsts.setdefault(value, row)
        return [(value, firsts[value], count) for value, count in wanted.items()]

    @cached_property
    def form(self) -> SharedForm:
        """The keys and types that the JSON answers share."""
        return SharedForm(self._forms(self.rows))

    def _forms(self, rows: np.ndarray) -> list[tuple[Form, int]]:
        forms = self.representatives("form", rows)
        return [(form, count) for _, row, count in forms if (form := form_of(self.text(row)))]

    @cached_property
    def _texts(self) -> dict[int, str]:
        if len(np.unique(self._dataset.index["answer"][self.rows][: 10 * MAX_READ])) > MAX_READ:
            return {}  # Free text is told from its first rows, without sorting them all.
        answers = self.representatives("answer", self.rows)
        if sum(count for *_, count in answers) < self.rows.sum():
            return {}
        return {digest: self.text(row) for digest, row, _ in answers}

    def _share(self, values: np.ndarray) -> float:
        return int(np.count_nonzero(values[self.rows])) / max(int(self.rows.sum()), 1)


def _are_labels(counts: dict[str, int]) -> bool:
    """Labels recur. A new row would seldom bring a new one, as the share that occur only once shows."""
    merged: Counter[str] = Counter()
    for answer, count in counts.items():
        merged[folded(answer)] += count
    rows = merged.total()
    once = sum(count == 1 for count in merged.values())
    if len(merged) < 2 or once > max(rows / 20, min(rows / 3, 10)):
        return False
    numbers = [answer for answer in merged if _NUMBER.fullmatch(answer)]
    if len(numbers) <= max(10, len(merged) / 2):
        return True
    # The results of sums recur too. Classes are numbered from 0 or 1, with few gaps.
    numbered = all(number.isdecimal() and int(number) <= 1.1 * len(numbers) for number in numbers)
    return numbered and len(numbers) <= _MAX_NUMBERED_LABELS

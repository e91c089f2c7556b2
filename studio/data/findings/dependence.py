"""Left-over columns that the answers seem to depend on, and those that reason towards them."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from studio.config import DataConfig
from studio.data import columns
from studio.data.answers.marks import disagreeing
from studio.data.columns import typeable
from studio.data.findings.evidence import Evidence, Seen, word_set
from studio.data.mapping import vocabulary
from studio.data.mapping.formats import FORMATS, labelled, structure
from studio.data.mapping.sample import is_chat
from studio.data.mapping.vocabulary import name_words
from studio.data.prepared import media
from studio.data.rows import listed, quoted
from studio.results.data import Finding, Remedy

_ROWS = 200
_MAX_COLUMNS = 40
_MAX_CHARS = 10_000
_PROSE_WORDS = 3
_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese are compared in pairs of letters.
_WORD = re.compile(rf"([^\W_{_UNSPACED}]+)|(?=([{_UNSPACED}]{{2}}))")

# What a word in a column's name says about it.
_BOOKKEEPING = word_set(
    "id ids idx index unnamed uuid hash url link file filename path date time timestamp created updated model "
    "generator annotator author worker rater split license seed original raw meta metadata dataset"
)
_ABOUT_THE_ROW = word_set(
    "title subject topic topics tag tags keyword keywords note notes remark remarks comment comments source"
)
_FROM_THE_ANSWER = word_set(
    "label target final result gold chosen rejected critique feedback prediction generation alternative baseline "
    "alias aliases gpt chatgpt claude gemini llama mistral qwen deepseek"
)
_GIVEN = word_set(
    "context passage premise hypothesis schema table choices options evidence knowledge background"
)
_ASKED = word_set("aspect input question hypothesis")  # even if it is one word
_REASONING = word_set(
    "reasoning rationale explanation solution steps working derivation justification thinking thought thoughts cot exp "
    "analysis begründung erklärung explicación explication объяснение 解析 解释 解説"
)


def needed_columns(evidence: Evidence, config: DataConfig, unused: Sequence[str]) -> dict[str, Finding]:
    """The finding of each column that has one. Several may share it."""
    if evidence.dataset.kind == "text":
        return {}
    names = [name for name in unused if columns.plain(name) not in _BOOKKEEPING][:_MAX_COLUMNS]
    rows = _Rows(evidence)
    candidates = [column for name in names if (column := _Column(name, rows)).is_news()]
    mapping = evidence.dataset.about["mapping"]
    can_reason = evidence.dataset.kind == "conversations" and "reasoning" not in mapping
    found = {}
    if reasoning := next((one for one in candidates if can_reason and one.is_reasoning()), None):
        found[reasoning.name] = _lost_reasoning(reasoning, evidence, config)
    reasons = {one: why for one in candidates if not one.is_reasoning() and (why := one.why_needed())}
    if reasons:
        found |= dict.fromkeys((one.name for one in reasons), _lost_input(reasons, evidence, config))
    return found


def _lost_reasoning(column: "_Column", evidence: Evidence, config: DataConfig) -> Finding:
    name = column.field(is_alone=True)
    text = f"{quoted(column.name)} seems to explain each answer, and is not used. The model learns to answer without it."
    remedies = [Remedy("Train it as reasoning", evidence.with_part(config, "reasoning", name))]
    if "response" in evidence.dataset.about["mapping"]:
        remedies.append(Remedy("Train it as the answer", evidence.with_part(config, "response", name)))
    return Finding("unused_reasoning", "warning", text, remedies=tuple(remedies))


def _lost_input(reasons: dict["_Column", str], evidence: Evidence, config: DataConfig) -> Finding:
    names = listed((quoted(column.name, 30) for column in reasons), 6)
    first, why = next(iter(reasons.items()))
    them = "it" if len(reasons) == 1 else "them"
    text = (
        f"The answers seem to depend on {names}, which no prompt holds: "
        f"{why.format('it' if len(reasons) == 1 else quoted(first.name, 30))}. The model learns to make answers up."
    )
    earlier = evidence.dataset.about["mapping"].get("input", "")
    fields = [earlier if "{" in earlier else f"{{{typeable(earlier)}}}"] if earlier else []
    fields += [column.field(is_alone=len(reasons) == 1) for column in reasons]
    changes = evidence.with_part(config, "input", "\n\n".join(fields))
    return Finding(
        "needed_columns", "warning", text, remedies=(Remedy(f"Add {them} to the prompt", changes),)
    )


class _Rows:
    """What every column is held against."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self.are_labelled = evidence.selection.answers.task == "labels"

    @cached_property
    def seen(self) -> list[Seen]:
        return self._evidence.rows[:_ROWS]

    @cached_property
    def prompts(self) -> list[set[str]]:
        return [_words(row.prompt) for row in self.seen]

    @cached_property
    def answers(self) -> list[set[str]]:
        return [_words(row.answer) for row in self.seen]

    @cached_property
    def twins(self) -> list[tuple[Seen, Seen]]:
        """Pairs of rows with one prompt, if it is usual for such rows to differ in their answers."""
        if not self._evidence.dataset.has_repeats("prompt"):
            return []
        index = self._evidence.dataset.index
        kept = self._evidence.selection.kept
        rows = np.flatnonzero(disagreeing(index["prompt"], index["answer"], kept))
        if 2 * len(rows) <= kept.sum():
            return []
        rows = rows[np.argsort(index["prompt"][rows], kind="stable")[:_ROWS]]
        return [
            (one, other) for one, other in pairwise(self._evidence.read(rows)) if one.prompt == other.prompt
        ]


class _Column:
    def __init__(self, name: str, rows: _Rows) -> None:
        self.name = name
        self._rows = rows
        self._named = name_words(name)
        self._values = [row.cells.get(name) for row in rows.seen]
        self._texts = list(map(_text, self._values))
        self._words = list(map(_words, self._texts))
        self._filled = [n for n, words in enumerate(self._words) if words]

    def is_news(self) -> bool:
        """Whether it holds text that the examples lack. Many files repeat the prompt, or the whole example."""
        if not self._filled:
            return False
        first = self._values[self._filled[0]]
        if is_chat(first) or media.in_cells({self.name: first}, ""):
            return False
        rows = self._rows
        asked = fmean(_part(self._words[n], rows.prompts[n]) for n in self._filled)
        restates = fmean(_restates(self._texts[n], rows.seen[n]) for n in self._filled)
        return asked < 0.9 and restates < 0.5

    def is_reasoning(self) -> bool:
        answers = fmean(vocabulary.word_count(self._rows.seen[n].answer) for n in self._filled)
        is_named = bool(self._named & _REASONING)
        return is_named and self._length >= max(_PROSE_WORDS, answers if "solution" in self._named else 0)

    def why_needed(self) -> str:
        """A clause with a field for the column, or nothing."""
        is_given = bool(self._named & _GIVEN)
        is_output = self._named & (_FROM_THE_ANSWER | _REASONING) or vocabulary.suggests(
            self.name, "response"
        )
        is_prompt = vocabulary.suggests(self.name, "prompt") and not self._named & _ABOUT_THE_ROW
        if is_output and not is_given:
            return ""
        if not self._is_copy and (self._is_drawn_on() or self._is_quoted()):
            return "they take words from {}"
        if self._named & _BOOKKEEPING:
            return ""
        if self._tells_twins_apart():
            return "one prompt gets different answers as {} changes"
        is_judged = self._rows.are_labelled and self._is_varied and not self._named & _ABOUT_THE_ROW
        is_prose = self._length >= _PROSE_WORDS
        if columns.plain(self.name) in _ASKED or (is_prose and (is_given or is_prompt or is_judged)):
            return "{} reads like a part of the question"
        return ""

    def field(self, *, is_alone: bool) -> str:
        """As a piece of a template. A few words, or one text of several, need the column's name before them."""
        first = structure(self._values[self._filled[0]])
        are_letters = all(re.fullmatch("[A-Z]", row.answer) for row in self._rows.seen)
        if isinstance(first, list | dict):
            is_choices = are_letters and len(first) <= 26 and len(labelled(first)) > 1
            format = "|lettered" if is_choices else "|json" if isinstance(first, dict) else "|text"
        else:
            format = ""
        is_plain = format == "|lettered" or (is_alone and self._length >= _PROSE_WORDS)
        name = typeable(self.name)
        return ("" if is_plain else f"{name}: ") + f"{{{name}{format}}}"

    @cached_property
    def _length(self) -> float:
        return fmean(vocabulary.word_count(self._texts[n]) for n in self._filled)

    @property
    def _is_varied(self) -> bool:
        return 2 * len({self._texts[n] for n in self._filled}) > len(self._filled)

    @property
    def _is_copy(self) -> bool:
        """Of the answer, as a label's name in other letters is."""
        pairs = ((self._words[n], self._rows.answers[n]) for n in self._filled)
        return fmean(len(words & answer) / len(words | answer) for words, answer in pairs) >= 0.9

    def _is_drawn_on(self) -> bool:
        """As an answer is taken from a passage, or a summary from an article."""
        rows = self._rows
        gains = [
            _part(new, self._words[n]) - _part(new, other)
            for n, other in self._with_controls()
            if (new := rows.answers[n] - rows.prompts[n])
        ]
        return bool(gains) and fmean(gains) >= 0.25

    def _is_quoted(self) -> bool:
        """As a reply gives the customer's name, or a description the product's colour."""
        rows = self._rows
        gains = [
            _part(self._words[n] - rows.prompts[n], rows.answers[n])
            - _part(other - rows.prompts[n], rows.answers[n])
            for n, other in self._with_controls()
        ]
        is_heading = self._named & _ABOUT_THE_ROW or vocabulary.suggests(self.name, "label")
        return not is_heading and bool(gains) and fmean(gains) >= 0.5

    def _with_controls(self) -> Iterator[tuple[int, set[str]]]:
        """Each row with the words of another's cell, which show what matches by chance."""
        for at, n in enumerate(self._filled):
            others = (self._words[m] for m in self._filled[at + 1 :] + self._filled[:at])
            if other := next((words for words in others if words != self._words[n]), None):
                yield n, other

    def _tells_twins_apart(self) -> bool:
        """A number, or a code that no two rows share, would do so whether or not it matters."""
        is_word = any(text[:1].isalpha() and not re.search(r"\d", text) for text in self._texts)
        is_prose = self._length >= _PROSE_WORDS
        is_heading = self._named & (_ABOUT_THE_ROW - {"topic", "source"})
        is_label = self._rows.are_labelled and not is_prose and vocabulary.suggests(self.name, "label")
        if not (is_word or is_prose) or is_heading or is_label:
            return False
        differ = [
            one.cells.get(self.name) != other.cells.get(self.name)
            for one, other in self._rows.twins
            if one.answer != other.answer
        ]
        return bool(differ) and fmean(differ) >= 0.9


def _text(value: object) -> str:
    return FORMATS["text"](value)[:_MAX_CHARS]


def _words(text: str) -> set[str]:
    return {word or pair for word, pair in _WORD.findall(text[:_MAX_CHARS].casefold())}


def _part(words: set[str], among: set[str]) -> float:
    return len(words & among) / max(len(words), 1)


def _restates(text: str, row: Seen) -> bool:
    """Whether it is the example written out: the prompt's last line, and then the answer."""
    _, asked, rest = text.partition(row.prompt.strip().rpartition("\n")[2][-100:] or "\0")
    return bool(asked) and row.answer.strip()[:100] in rest

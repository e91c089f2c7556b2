"""What a file's rows mean: the layout that its first rows show, and each row's example under it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from studio.config import DataConfig
from studio.data import columns
from studio.data.chats import Chats
from studio.data.examples import Conversation, Document, Example, is_answer
from studio.data.mapping.cell_path import CellPath, Cells
from studio.data.mapping.guess import guess
from studio.data.mapping.known import lists
from studio.data.mapping.layouts import PROSE, Layout
from studio.data.mapping.mapper import Mapper
from studio.data.mapping.refusal import ColumnsNeeded
from studio.data.mapping.sample import Sample
from studio.data.mapping.unfold import lists_named, unfolded
from studio.data.mapping.version1 import Version1Mapper
from studio.data.messages import transcript, turns_in
from studio.data.provenance import provenance_columns
from studio.data.rows import BadRow, Fault, Row, quoted
from studio.errors import StudioError
from studio.results.data import Finding, Remedy

__all__ = ["ColumnsNeeded", "Interpreter"]

_SAMPLE_ROWS = 200
_TRIED_LISTS = 8
Rows = Iterator[tuple[str, Row]]
AnyMapper = Mapper | Version1Mapper


class Interpreter:
    """`rows` has one row for each would-be example, with the name of its file."""

    def __init__(self, rows: Rows, config: DataConfig, name: str, *, version1: bool) -> None:
        """`version1` reads, and leaves out, just what that version did: its runs resume on the same rows."""
        self._config = config
        self._chats = None if version1 else Chats(config)
        self._findings: dict[str, Finding] = {}
        self._used: set[str] = set()  # the columns that any row so far was read from
        self._renamed: Counter[str] = Counter()  # how often each answer was
        self._last: tuple[tuple[str, ...] | None, Layout] = None, PROSE
        self._is_prose = False
        first, self.rows = _peeked(rows)
        if not first:
            raise StudioError(f"{name} holds no rows.", "Choose a file with examples in it.")
        self._sample = _sample(first)
        self._lists = [] if version1 else self._sample.lists
        if self._chats:
            first = self._unfold(self._chats)
        self._mapper = (Version1Mapper if version1 else Mapper)(config, self._sample)
        documents = sum(isinstance(row.value, Document) for _, row in first)
        self._is_prose = not self._sample.rows or documents > len(self._sample.rows)
        if documents > len(self._sample.rows) and (config.where or config.unfold):
            raise StudioError(
                f"{name} is plain text, which has no columns to filter or unfold.",
                "Leave out `where` and `unfold`.",
                field="data.where" if config.where else "data.unfold",
            )
        self._layout = PROSE if self._is_prose else self._main_layout()
        self._note(self._layout)
        self._require_conditions()

    def example(self, value: Any, *, filtered: bool = True) -> Example:
        """Raises a `BadRow` for a row that makes none or, if it is to be `filtered`, fails a condition."""
        if isinstance(value, Document) and self._layout.shape.kind == "text":
            return self._chats.finished(value) if self._chats else value
        names = tuple(value) if isinstance(value, dict) else None
        last_names, layout = self._last
        if names is None or names != last_names:  # Most rows have the columns of the one before.
            layout = self._layout_of(value)
            self._note(layout)
            self._last = names, layout
        if self._chats and layout.shape.kind == "pairs":
            self._require_prompt(value, layout)
        for condition, path in layout.where if filtered else ():
            condition.require(path, value)
        example = self._mapper.example(value, layout)
        if not self._chats:
            return example
        example = self._chats.finished(example)
        return _relabelled(example, self._config.relabel, self._renamed) if self._config.relabel else example

    def about(self) -> dict[str, Any]:
        """How the rows so far were read."""
        layout = self._layout
        offered = self._offered(layout.choices, [condition.written for condition, _ in layout.where])
        used = self._used | {self._sample.unfold, *provenance_columns(offered["columns"])}
        return {
            "shape": layout.name,
            "kind": layout.shape.kind,
            **offered,
            "unused": [name for name in offered["columns"] if name not in used],
            "renamed": dict(self._renamed),
            "copies": self._copies(),
            "findings": list(self._findings.values()),
            **(self._chats.about() if self._chats else {}),
        }

    def _copies(self) -> list[str]:
        """An unfolded item is in its row twice, as an object and as columns. These are the ones not read."""
        opened = self._sample.opened.items()
        return sorted(
            {one for name, keys in opened for one in (keys - self._used if name in self._used else [name])}
        )

    def _offered(self, mapping: dict[str, str], where: list[str]) -> dict[str, Any]:
        """The choices that are in force, and those that the user could make."""
        sample = Sample([]) if self._is_prose else self._sample
        return {
            "columns": sample.shown,
            "mapping": mapping if sample.rows else {},
            "unfold": sample.unfold,
            "where": where,
            "paths": list(map(str, sample.paths)),
            "lists": self._lists,
            "conditions": sample.conditions(),
        }

    def _unfold(self, chats: Chats) -> list[tuple[str, Row]]:
        """Brings the rows to one for each example, and returns the first of them."""
        unfold = self._config.unfold or ""
        if unfold:
            self._require_list(unfold)
            self.rows = unfolded(self.rows, unfold, required=True)
        first, self.rows = _peeked(chats.rows(self.rows))
        if self._config.unfold is None and (unfold := self._list_of_examples(first)):
            first, self.rows = _peeked(unfolded(self.rows, unfold, required=False))
            finding = _unfolding(unfold, is_filtered=bool(self._config.where))
            self._findings[finding.text] = finding
        self._sample = _sample(first, unfold)
        return first

    def _require_list(self, unfold: str) -> None:
        sample = self._sample
        if sample.rows and not any(map(sample.values, lists_named(unfold, sample.names))):
            remedy = f"These can be: {', '.join(map(quoted, self._lists[:8]))}." if self._lists else ""
            reason = f"There is no list named {quoted(unfold)} to unfold. {remedy}".strip()
            about = self._offered(self._config.columns, self._config.where or []) | {"unfold": unfold}
            raise ColumnsNeeded(reason, sample, about, self._config, {"unfold": next(iter(self._lists), "")})

    def _list_of_examples(self, first: list[tuple[str, Row]]) -> str:
        """The list whose items are examples, where the rows themselves are none."""
        sample = _sample(first)
        if not sample.rows:
            return ""
        layout = Mapper(self._config, sample).whole()
        if patterns := lists.patterns(sample):
            if isinstance(layout, str):
                return patterns
            asked = layout.parts.get("prompt") or layout.parts.get("text")
            return patterns if asked and CellPath(patterns) in asked.paths else ""
        if both := lists.side_by_side(sample):
            questions = both.partition(",")[0]
            if not self._config.columns or self._config.columns.get("prompt") == questions:
                return both
        if isinstance(layout, Layout) and (layout.shape.kind != "text" or self._config.columns):
            return ""
        objects = [name for name in sample.objects if isinstance(layout, str) or name in layout.used]
        # A task's instances come after a few examples that illustrate it.
        listed = sorted(sample.lists_of_objects, key=lambda name: name.casefold() != "instances")
        for unfold in [*listed, *objects][:_TRIED_LISTS]:
            inner = _sample(list(islice(unfolded(first, unfold, required=False), _SAMPLE_ROWS)), unfold)
            found = Mapper(self._config, inner).whole()
            if isinstance(found, Layout) and (found.shape.kind != "text" or self._config.columns):
                return unfold
        return ""

    def _main_layout(self) -> Layout:
        mapper, layout = self._detected(self._mapper, self._sample)
        hidden = self._hidden_in(layout)
        if self._sample.hidden and (hidden or isinstance(layout, str)):
            visible = Sample(self._sample.rows, self._sample.unfold, self._sample.hidden)
            other_mapper, other = self._detected(Mapper(self._config, visible), visible)
            if isinstance(other, Layout) and _stands_in(other, layout):
                mapper = other_mapper
                layout = (
                    other.noting(_passed_over(hidden, layout, other)) if isinstance(layout, Layout) else other
                )
            elif isinstance(layout, Layout):
                layout = layout.noting(_hidden(hidden, layout))
        if isinstance(layout, Layout):
            self._mapper = mapper
            return layout
        chosen = mapper.chosen
        about = self._offered(chosen, self._config.where or [])
        response = guess(self._sample, {}).columns.get("response", "")
        if self._chats and (joining := self._chats.way_to_join(response)):
            reason = f"{layout} The rows reply to each other, and can be joined into chats."
            raise ColumnsNeeded(reason, self._sample, about | {"hint": joining}, self._config, joining)
        # A table without a header numbers its columns.
        is_headless = self._config.header and any(
            one.isdecimal() and not self._sample.has(one) for one in chosen.values()
        )
        raise ColumnsNeeded(
            layout, self._sample, about, self._config, {"header": False} if is_headless else None
        )

    def _detected(self, mapper: AnyMapper, sample: Sample) -> tuple[AnyMapper, Layout | str]:
        """By the names of the columns, or else by what they hold."""
        layout = _commonest(mapper, sample)
        if isinstance(layout, Layout) or not self._chats or not all(map(sample.has, mapper.chosen.values())):
            return mapper, layout
        likeliest = guess(sample, mapper.chosen)
        guessing = Mapper(self._config, sample, likeliest.columns)
        if likeliest.is_sure and isinstance(guessed := _commonest(guessing, sample), Layout):
            return guessing, replace(
                guessed, findings=(_guessed(likeliest.columns, guessed), *guessed.findings)
            )
        return mapper, layout

    def _hidden_in(self, layout: Layout | str) -> list[str]:
        """The hidden columns that examples would be made from, though the user did not name them."""
        parts = layout.parts if isinstance(layout, Layout) else {}
        paths = (path for part in parts if part not in self._mapper.chosen for path in parts[part].paths)
        return sorted(self._sample.hidden.intersection(path.column for path in paths))

    def _require_conditions(self) -> None:
        """A misspelt column would keep every row, or none. With "or empty", the first file may lack it."""
        for condition, _ in self._layout.where:
            path = CellPath.find(condition.subject, self._sample.names)
            is_there = path and (not path.steps or self._sample.values(path))
            if not is_there and not condition.allows_empty:
                where = self._config.where or []
                reason = f"There is no column named {quoted(condition.subject)} to keep rows by."
                about = self._offered(self._layout.choices, where)
                others = [one for one in where if one != condition.written]
                raise ColumnsNeeded(reason, self._sample, about, self._config, {"where": others})

    def _require_prompt(self, row: Cells, layout: Layout) -> None:
        """Where the other pairs have a prompt, what two answers start with is none."""
        prompt = self._layout.parts.get("prompt")
        if prompt and not layout.parts.keys() & {"prompt", "messages"}:
            chosen = layout.read(row)["chosen"]
            if not (turns_in(chosen) or transcript(chosen)):
                raise BadRow(f"The row has no {quoted(prompt)}.")

    def _note(self, layout: Layout) -> None:
        self._used |= layout.used
        for finding in layout.findings:
            self._findings.setdefault(finding.text, finding)

    def _layout_of(self, value: Any) -> Layout:
        if isinstance(value, BadRow):
            raise value
        if not isinstance(value, dict | Document):
            raise BadRow("The row is a single value, not an object with columns.")
        main = self._layout
        layout = PROSE if isinstance(value, Document) else self._mapper.layout(value)
        if isinstance(layout, Layout) and layout.shape.kind == main.shape.kind:
            return layout
        if isinstance(layout, Layout):
            raise BadRow(f"The row holds {layout.shape.kind}, and the others hold {main.shape.kind}.")
        needed = [path.column for part in main.shape.needs for path in main.parts[part].paths]
        missing = [name for name in needed if isinstance(value, dict) and name not in value]
        raise BadRow(f"The row has no {quoted(missing[0])}." if missing else layout)


def _peeked(rows: Rows) -> tuple[list[tuple[str, Row]], Rows]:
    first = list(islice(rows, _SAMPLE_ROWS))
    return first, chain(first, rows)


def _sample(rows: list[tuple[str, Row]], unfold: str = "") -> Sample:
    return Sample([row.value for _, row in rows if isinstance(row.value, dict)], unfold)


def _commonest(mapper: AnyMapper, sample: Sample) -> Layout | str:
    """The layout of most of the first rows, or why they have none."""
    whole = mapper.whole()
    examples = {tuple(row): row for row in reversed(sample.rows)}
    seen = Counter(tuple(row) for row in sample.rows).most_common()
    layouts = (mapper.layout(examples[names]) for names, _ in seen)
    layout = next((one for one in layouts if isinstance(one, Layout)), None)
    if isinstance(whole, str):
        return whole if layout is None or mapper.chosen else layout
    if layout is None:
        return "No row has all the columns."
    return whole if whole.shape == layout.shape else layout


def _unfolding(unfold: str, *, is_filtered: bool) -> Finding:
    if is_filtered or not columns.guess("response", [unfold]):
        return Finding("unfolded", "info", f"The examples are inside {quoted(unfold)}, which is unfolded.")
    text = f"Each of the answers in {quoted(unfold)} is trained, the worse ones too. A condition can leave those out."
    return Finding("unfolded", "warning", text, remedies=(Remedy("Train them all", {"unfold": unfold}),))


def _guessed(parts: dict[str, str], layout: Layout) -> Finding:
    titles = {
        "prompt": "the prompt",
        "response": "the answer",
        "input": "added to it",
        "messages": "the conversation",
    }
    said = ", ".join(f"{quoted(choice)} is {titles[part]}" for part, choice in parts.items())
    text = f"The columns were guessed from what they hold: {said}. If that is wrong, choose others."
    return Finding(
        "guessed_columns", "warning", text, remedies=(Remedy("That is right", {"columns": layout.choices}),)
    )


def _stands_in(visible: Layout, layout: Layout | str) -> bool:
    """A long passage or a repeated system prompt is often hidden only to save room."""
    return visible.shape.kind != "text" and (
        isinstance(layout, str) or len(visible.parts) >= len(layout.parts)
    )


def _passed_over(hidden: list[str], layout: Layout, visible: Layout) -> Finding:
    text = f"Hidden in the sheet, and so replaced by visible columns: {', '.join(map(quoted, hidden))}."
    remedies = (
        Remedy("Use the hidden columns", {"columns": layout.choices}),
        Remedy("That is right", {"columns": visible.choices}),
    )
    return Finding("hidden_columns", "warning", text, remedies=remedies)


def _hidden(hidden: list[str], layout: Layout) -> Finding:
    text = f"Hidden in the sheet, but trained on: {', '.join(map(quoted, hidden))}. If that is wrong, choose others."
    remedy = Remedy("That is right", {"columns": layout.choices})
    return Finding("hidden_columns", "warning", text, remedies=(remedy,))


def _relabelled(example: Example, relabel: dict[str, str], renamed: Counter[str]) -> Example:
    for message in filter(is_answer, example.messages if isinstance(example, Conversation) else ()):
        if message["content"] and message["content"] in relabel:  # A tool call has no text.
            renamed[message["content"]] += 1
            message["content"] = relabel[message["content"]]
            if not message["content"].strip():
                raise BadRow("The answer is empty once it is renamed.", Fault.EMPTY_ANSWER)
    return example

"""Rows to examples. Rows may differ in their columns, so each set of names has its own layout."""

import difflib
from contextlib import suppress
from dataclasses import replace

from studio.config import DataConfig
from studio.data import columns
from studio.data.examples import Conversation, Example, Message
from studio.data.mapping import known
from studio.data.mapping.cell_path import Cells
from studio.data.mapping.conditions import Condition
from studio.data.mapping.known.lists import has_unanswerable
from studio.data.mapping.known.thumbs import about_thumbs, thumbs_column
from studio.data.mapping.layouts import Layout, by_names, templates, whole_choice
from studio.data.mapping.sample import Sample
from studio.data.mapping.shapes import built_with_input, with_rejected_chat
from studio.data.mapping.templates import Template, find_template
from studio.data.messages import as_text, read_messages
from studio.data.messages.providers import OTHER_ROLES, openai_turns
from studio.data.rows import BadRow, quoted
from studio.results.data import Finding, Remedy

_MAX_LAYOUTS = 1000
_NO_ANSWER = "The text does not say."
_SENTENCE_ENDS = tuple(".!?:。！？")


class Mapper:
    """`guessed` has columns that their contents suggest, for the rows whose names give no layout."""

    def __init__(self, config: DataConfig, sample: Sample, guessed: dict[str, str] | None = None) -> None:
        self.chosen = {part: choice for part, choice in config.columns.items() if choice}
        self._where = config.where
        self._relabel = config.relabel
        self._roles = OTHER_ROLES | {columns.plain(name): role for name, role in config.roles.items()}
        self._sample = sample
        self._guessed = guessed
        self._layouts: dict[tuple[str, ...], Layout | str] = {}
        self._has_system_text = _is_system_text(self.chosen.get("system", ""), sample)

    def layout(self, row: Cells) -> Layout | str:
        """The layout of rows with these columns, or why they have none."""
        names = tuple(row)
        if (found := self._layouts.get(names)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            found = self._layouts[names] = self._detect(self._sample.for_row(row), lenient=True)
        return found

    def whole(self) -> Layout | str:
        """The layout of a row that had all the columns."""
        return self._detect(self._sample, lenient=False)

    def example(self, row: Cells, layout: Layout) -> Example:
        if layout.exchange:  # Most rows are two plain texts, and a file may have millions.
            prompt, response = layout.exchange
            if _is_plain(asked := row[prompt]) and _is_plain(answer := row[response]):
                return Conversation(
                    [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
                )
        parts = layout.read(row)
        if "" in self._relabel and "response" in parts and not as_text(parts["response"]).strip():
            parts["response"] = self._relabel[""]
        if layout.shape.kind == "pairs":
            parts = with_rejected_chat(parts, self._read)
        if "input" in parts:
            return built_with_input(layout.shape, parts, self._read)
        return layout.shape.build(parts, self._read)

    def _read(self, turns: object) -> list[Message]:
        return read_messages(openai_turns(turns), self._roles)

    def _detect(self, sample: Sample, lenient: bool) -> Layout | str:
        parts = self._templates(self.chosen, sample, lenient)
        if isinstance(parts, str):
            return parts
        inner = [path for template in parts.values() for path in template.paths if path.steps]
        if not lenient and (empty := [path for path in inner if not sample.values(path)]):
            return f"There is nothing at {quoted(empty[0])} in the first rows."
        shape = whole_choice(parts)
        layout = Layout(shape, parts) if shape else self._completed(parts, sample)
        if isinstance(layout, str):
            return layout
        if self._has_system_text and " " not in self.chosen["system"]:
            text = f"No column is named {quoted(self.chosen['system'])}, so it is the system prompt of every row."
            layout = layout.noting(Finding("system_text", "info", text))
        if "" not in self._relabel and has_unanswerable(sample, layout.choices):
            text = "Questions that their passage does not answer are left out."
            remedy = Remedy(f"Answer them with {_NO_ANSWER!r}", {"relabel": self._relabel | {"": _NO_ANSWER}})
            layout = layout.noting(Finding("unanswerable", "info", text, remedies=(remedy,)))
        return self._filtered(layout, sample)

    def _templates(self, chosen: dict[str, str], sample: Sample, lenient: bool) -> dict[str, Template] | str:
        def find(part: str, choice: str) -> Template | str:
            is_text = part == "system" and self._has_system_text and choice == self.chosen["system"]
            return (
                Template((choice,))
                if is_text and choice not in sample.names
                else find_template(choice, sample.names)
            )

        return templates(chosen, find, lenient=lenient)

    def _completed(self, chosen: dict[str, Template], sample: Sample) -> Layout | str:
        """What the usual names give, with each known layout that fits on top of it."""
        given = {part: str(template) for part, template in chosen.items()}
        layout = by_names(chosen, sample.nameable)
        if self._guessed and isinstance(guessed := self._laid_out(self._guessed | given, sample), Layout):
            layout = guessed
        findings = []
        for entry in known.ENTRIES:
            with suppress(BadRow):  # A cell that cannot be read is no evidence.
                found = entry(sample, layout.choices if isinstance(layout, Layout) else given)
                if not found or not set(given.values()) <= set(found.columns.values()):
                    continue
                if isinstance(better := self._laid_out(found.columns, sample), Layout):
                    layout = better
                    findings += [found.finding] if found.finding else []
        return layout if isinstance(layout, str) else replace(layout, findings=tuple(findings))

    def _laid_out(self, choices: dict[str, str], sample: Sample) -> Layout | str:
        parts = self._templates(choices, sample, lenient=True)
        return parts if isinstance(parts, str) else by_names(parts, sample.nameable)

    def _filtered(self, layout: Layout, sample: Sample) -> Layout:
        written = self._where or []
        is_open = self._where is None and layout.shape.kind == "conversations"
        if is_open and (thumbs := thumbs_column(sample, layout.choices)):
            condition, finding = about_thumbs(sample, thumbs)
            written = [condition]
            layout = layout.noting(finding)
        conditions = map(Condition.parse, written)
        return replace(layout, where=tuple((one, one.path(sample.names)) for one in conditions))


def _is_plain(cell: object) -> bool:
    """Text that is not blank, and cannot be a list of turns."""
    return type(cell) is str and cell[:1] not in ("", "[") and not cell.isspace()


def _is_system_text(choice: str, sample: Sample) -> bool:
    """Whether the choice is one system prompt for every row. What looks like a misspelt column is not."""
    if not choice or columns.pieces(choice, ()) != ["", choice, ""] or choice in sample.names:
        return False
    if choice.rstrip().endswith(_SENTENCE_ENDS):
        return True
    found = find_template(choice, sample.names)
    if isinstance(found, Template):
        return bool(found.paths[0].steps) and " " in choice and not sample.values(found.paths[0])
    usual = [*map(columns.plain, sample.names), *columns.NAMES["system"].split()]
    is_identifier = " " not in choice and any(mark in choice for mark in "_.[")
    return not is_identifier and not difflib.get_close_matches(columns.plain(choice), usual, 1, 0.8)

"""A new row to a prompt, by the columns and templates that training used."""

from collections.abc import Mapping, Sequence

from studio.config import DataConfig
from studio.config.data import PARTS, part_named
from studio.data import columns
from studio.data.chats import Chats
from studio.data.examples import Conversation, Message
from studio.data.mapping.cell_path import Cells
from studio.data.mapping.layouts import Layout, whole_choice
from studio.data.mapping.mapper import Mapper
from studio.data.mapping.sample import Sample
from studio.data.mapping.templates import Template, find_template
from studio.data.readers.grid import BadCell
from studio.data.rows import BadRow, listed, quoted
from studio.errors import StudioError

_QUESTIONS = ("prompt", "messages")
_CONTEXT = ("input", "system", "history", "tools")
_STAND_IN = Template(("?",))  # for the answer, so that training's own code builds the example


class PromptFormat:
    """How a sheet with the columns `names` is asked.

    A field is a column or a path that a trained part names, alone or in braces. `chosen` gives a field the sheet's
    column for it, or "" for none. It may also give a part a new template. `system` is for a sheet that has no
    system prompts of its own.
    """

    def __init__(
        self, trained: Mapping[str, str], chosen: Mapping[str, str], names: Sequence[str], system: str | None
    ) -> None:
        self._names = names
        self._system = system
        self.parts = {part: choice for part, choice in trained.items() if part in _QUESTIONS + _CONTEXT}
        is_known = bool(self.parts.keys() & set(_QUESTIONS))
        if not is_known or ("messages" in self.parts and not self._has(self.parts["messages"])):
            self.parts = _detected(names)
        if system is not None and not self._has(self.parts.get("system", "")):
            self.parts.pop("system", None)
        self._renamed: dict[str, str] = {}
        for key, choice in chosen.items():
            self._choose(key, choice)

    @property
    def fields(self) -> dict[str, str | None]:
        """The sheet's column or path for each field: "" where the user wants none, and None where it is missing."""
        found: dict[str, str | None] = {}
        for field in (field for part in self.parts for field in self._fields_of(part)):
            choice = self._renamed.get(field, field)
            found[field] = choice and (str(find_template(choice, self._names)) if self._has(choice) else None)
        return found if any(found.values()) else dict.fromkeys(found)

    def builder(self, reading: DataConfig) -> "PromptBuilder":
        """Raises an error that says what to map, if the sheet lacks a field."""
        fields = self.fields
        if missing := [field for field, choice in fields.items() if choice is None]:
            raise self._lacking(missing)
        templates = {part: self._template(choice, list(fields)) for part, choice in self.parts.items()}
        renamed = {field: self._template(choice, []) if choice else None for field, choice in fields.items()}
        return PromptBuilder(templates, renamed, self._system, reading)

    def _choose(self, key: str, choice: str) -> None:
        part = part_named(key)
        field = columns.find(key, self.fields)
        is_template = bool(choice) and columns.pieces(choice, self._names) != ["", choice, ""]
        own = self._fields_of(part) if part in self.parts else []
        if part == "system" and not choice:
            self.parts.pop(part, None)
        elif field and not (is_template and own):
            self._renamed[field] = choice
        elif len(own) == 1 and not is_template:  # The trained template stays around the new column.
            self._renamed[own[0]] = choice
        elif part in _QUESTIONS + _CONTEXT:
            replaced = _QUESTIONS if part in _QUESTIONS else (part,)
            self.parts = {one: old for one, old in self.parts.items() if one not in replaced}
            self.parts |= {part: choice} if choice or part in _QUESTIONS else {}
        elif part not in PARTS:  # The parts of an answer play no role here.
            known = ", ".join(map(quoted, dict.fromkeys([*self.fields, "prompt"])))
            raise StudioError(f"There is no {quoted(key)} to map.", f"Use one of {known}.", field="columns")

    def _fields_of(self, part: str) -> list[str]:
        return columns.pieces(self.parts[part], self._names)[1::2]

    def _has(self, choice: str) -> bool:
        return isinstance(find_template(choice, self._names), Template)

    def _template(self, choice: str, fields: list[str]) -> Template:
        template = find_template(choice, [*fields, *self._names])
        assert isinstance(template, Template)
        return template

    def _lacking(self, missing: list[str]) -> StudioError:
        absent = " or ".join(quoted(self._renamed.get(field) or field) for field in missing)
        there = listed(map(quoted, self._names), 12)
        is_prompt = "prompt" in self.parts and self._fields_of("prompt") == missing
        keys = ["prompt"] if is_prompt else missing
        flags = " ".join(f"--map {key if key.isidentifier() else quoted(key)}=COLUMN" for key in keys)
        without = "" if is_prompt else " Leave out COLUMN to go without one."
        return StudioError(
            f"The prompt needs a column named {absent}, and the file has {there}.",
            f"Say which to use, with {flags}.{without}",
            field="columns",
        )


class PromptBuilder:
    def __init__(
        self,
        parts: dict[str, Template],
        fields: dict[str, Template | None],
        system: str | None,
        reading: DataConfig,
    ) -> None:
        if system and "system" not in parts:
            parts = parts | {"system": Template((system,))}
        if "messages" in parts:  # A whole conversation has its history in it.
            parts = {part: template for part, template in parts.items() if part != "history"}
        parts = parts | {"response": _STAND_IN}
        shape = whole_choice(parts)
        assert shape
        self._layout = Layout(shape, parts)
        self._readers = {field: template and template.reader() for field, template in fields.items()}
        self._columns = {path.column for one in fields.values() if one for path in one.paths}
        self._mapper = Mapper(reading, Sample([]))
        self._chats = Chats(reading)

    def build(self, row: Cells | BadRow) -> Conversation:
        """The turns that the model is to answer. Raises a `BadRow` if the row makes none."""
        if isinstance(row, BadRow):
            raise BadRow(f"{row.reason} It reads: {row.subject}" if row.subject else row.reason)
        own = {column: row.get(column) for column in self._columns}
        for cell in own.values():
            if isinstance(cell, BadCell):
                raise BadRow(cell.reason)
        cells = {field: read(own) if read else "" for field, read in self._readers.items()}
        example = self._chats.finished(self._mapper.example(cells, self._layout))
        assert isinstance(example, Conversation)
        messages = _before_last_answer(example.messages)
        try:
            "".join(message["content"] for message in messages).encode()
        except UnicodeEncodeError:
            raise BadRow("The row holds bytes that are not text in the file's encoding.") from None
        return Conversation(messages, example.tools)


def _detected(names: Sequence[str]) -> dict[str, str]:
    """For a model whose training says nothing of this sheet: the usual names, or its only column of content."""
    content = [name for name in names if not columns.is_metadata(name)]
    asked = columns.guess("prompt", names) or columns.guess("text", names)
    chat = columns.guess("messages", names)
    parts = (
        {"messages": chat} if chat else {"prompt": asked or (content[0] if len(content) == 1 else "prompt")}
    )
    for part in ("system", "tools") if chat else _CONTEXT:
        if name := columns.guess(part, [name for name in names if name not in parts.values()]):
            parts[part] = name
    return parts


def _before_last_answer(messages: list[Message]) -> list[Message]:
    return messages[: max(at for at, message in enumerate(messages) if message["role"] == "assistant")]

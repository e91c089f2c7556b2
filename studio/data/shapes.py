"""Rows to examples. A shape names the parts that it needs, and builds an example from their cells."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from studio.config import DataConfig
from studio.data import columns
from studio.data.examples import Conversation, Document, Example, Message, Pair, is_answer
from studio.data.messages import as_text, read_messages, read_tools, transcript, turns_in, unpacked
from studio.data.providers import openai_tools, openai_turns
from studio.data.rows import BadRow, Fault, quoted
from studio.data.thoughts import require_answer_after_thought

Parts = dict[str, Any]
Read = Callable[[Any], list[Message]]  # turns as they are written, to messages
_OPTIONAL = ("input", "system", "history", "tools", "reasoning")
_METADATA = {
    "id",
    "idx",
    "index",
    "1",
    "unnamed0",
    "title",
    "url",
    "source",
    "meta",
    "metadata",
    "date",
    "timestamp",
}
_METADATA |= {"author", "language", "lang", "file", "filename", "path", "name", "opens", "closes"}


def _turns(value: Any, role: str, read: Read) -> list[Message]:
    turns = turns_in(value)
    return read(turns) if turns else [{"role": role, "content": as_text(value)}]


def _with_system(parts: Parts, messages: list[Message]) -> list[Message]:
    system = as_text(parts.get("system"))
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def _prompt(parts: Parts, read: Read) -> list[Message]:
    if turns := turns_in(parts.get("prompt")):
        return read(turns)
    history = unpacked(parts.get("history")) or []
    if isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        history = [
            {"role": r, "content": t}
            for turn in history
            for r, t in zip(("user", "assistant"), turn, strict=True)
        ]
    texts = [text for part in ("prompt", "input") if (text := as_text(parts.get(part))).strip()]
    earlier = read(history) if history else []
    return [*earlier, {"role": "user", "content": "\n\n".join(texts)}] if texts else []


def _check(prompt: list[Message], rest: list[Message], answer: str = "answer") -> None:
    """There must be an answer to learn, none empty, and something before the first."""
    if not any(map(is_answer, rest)):
        raise BadRow(f"There is no {answer}: no assistant message to learn from.", Fault.EMPTY_ANSWER)
    if any(is_answer(m) and not m["content"].strip() and "tool_calls" not in m for m in rest):
        raise BadRow(f"The {answer} is empty.", Fault.EMPTY_ANSWER)
    if not any(m["role"] != "assistant" and m["content"].strip() for m in prompt + rest):
        raise BadRow("The prompt is empty.")


def _conversation(parts: Parts, messages: list[Message]) -> Conversation:
    _check([], messages)
    messages = _with_system(parts, messages)
    if messages[0]["role"] == "assistant":  # A greeting: context, since nothing asked for it.
        messages[0]["weight"] = 0
        _check([], messages)
    if (thought := as_text(parts.get("reasoning"))).strip():
        next(filter(is_answer, reversed(messages)))["reasoning_content"] = thought
    return Conversation(messages, _tools(parts))


def _tools(parts: Parts) -> Any:
    inner = parts.get("prompt")  # OpenAI's preference format keeps them inside its input.
    return read_tools(
        parts.get("tools") or (inner.get("tools") if turns_in(inner) and isinstance(inner, dict) else None)
    )


def _chat(parts: Parts, read: Read) -> Example:
    messages = read(unpacked(parts["messages"]))
    if as_text(parts.get("response")).strip() and messages and messages[-1]["role"] != "assistant":
        messages += _turns(parts["response"], "assistant", read)
    return _conversation(parts, messages)


def _exchange(parts: Parts, read: Read) -> Example:
    return _conversation(parts, _prompt(parts, read) + _turns(parts["response"], "assistant", read))


def _implicit(chosen: Any, rejected: Any) -> tuple[Any, Any]:
    """Two texts that each start with the prompt, as two conversations."""
    if transcript(chosen) and transcript(rejected):
        return transcript(chosen), transcript(rejected)
    if not (isinstance(chosen, str) and isinstance(rejected, str)) or turns_in(chosen):
        return chosen, rejected
    shared = next(
        (n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b),
        min(len(chosen), len(rejected)),
    )
    cut = max(chosen.rfind(space, 0, shared) for space in " \n") + 1
    first, second = (
        [{"role": "user", "content": text[:cut].rstrip()}, {"role": "assistant", "content": text[cut:]}]
        for text in (chosen, rejected)
    )
    return first, second


def _pair(parts: Parts, read: Read) -> Example:
    sides = parts["chosen"], parts["rejected"]
    if not parts.keys() & {"prompt", "input", "messages", "unexplained"}:
        sides = _implicit(*sides)
    chosen, rejected = (_turns(side, "assistant", read) for side in sides)
    if chosen == rejected and any(message["content"].strip() for message in chosen):
        raise BadRow("The chosen and the rejected answer are identical.", Fault.IDENTICAL_PAIR)
    if chosen and chosen[0]["role"] != "assistant":  # Two whole conversations: the prompt is what they share.
        shared = next(
            (n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b),
            min(len(chosen), len(rejected)),
        )
        prompt = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif not (prompt := _prompt(parts, read)) and parts.get("messages"):
        prompt = read(unpacked(parts["messages"]))
    if any(side and side[0]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRow("The chosen and the rejected conversation differ before the answer.")
    _check(prompt, chosen, "chosen answer")
    _check(prompt, rejected, "rejected answer")
    return Pair(_with_system(parts, prompt), chosen, rejected, _tools(parts))


def _document(parts: Parts, read: Read) -> Example:
    text = as_text(parts["text"])
    if not text.strip():
        raise BadRow("The text is empty.")
    return Document(text)


@dataclass(frozen=True)
class Shape:
    name: str
    kind: str
    needs: tuple[str, ...]
    takes: tuple[str, ...]
    build: Callable[[Parts, Read], Example]


# A row gets the first shape that its columns fit.
SHAPES = (
    Shape(
        "preference",
        "pairs",
        ("chosen", "rejected"),
        ("prompt", "input", "system", "history", "messages", "tools"),
        _pair,
    ),
    Shape("messages", "conversations", ("messages",), ("system", "tools", "response", "reasoning"), _chat),
    Shape(
        "prompt_completion",
        "conversations",
        ("prompt", "response"),
        ("input", "system", "history", "tools", "reasoning"),
        _exchange,
    ),
    Shape("text", "text", ("text",), (), _document),
)


@dataclass(frozen=True)
class Layout:
    """How rows with certain columns are read. Each part is text and column names by turns."""

    shape: Shape
    parts: dict[str, list[str]]

    @property
    def name(self) -> str:
        """The shape, under the name that people know it by."""
        first = columns.plain(self.choices[self.shape.needs[0]])
        return {"conversations": "sharegpt", "instruction": "alpaca"}.get(first, self.shape.name)

    @property
    def choices(self) -> dict[str, str]:
        """The parts as `DataConfig.columns` would name them."""
        return {
            part: pieces[1]
            if _is_column(pieces)
            else "".join(f"{{{p}}}" if n % 2 else p for n, p in enumerate(pieces))
            for part, pieces in self.parts.items()
        }

    @property
    def used(self) -> set[str]:
        return {name for pieces in self.parts.values() for name in pieces[1::2]}


def _is_column(pieces: list[str]) -> bool:
    return len(pieces) == 3 and not pieces[0] and not pieces[2]


def _cell(row: dict[str, Any], pieces: list[str]) -> Any:
    if _is_column(pieces):
        return row[pieces[1]]
    cells = [as_text(row[name]) for name in pieces[1::2]]
    if cells and not any(cell.strip() for cell in cells):  # The template alone must not pass for content.
        return ""
    return "".join(cells[n // 2] if n % 2 else piece for n, piece in enumerate(pieces))


class Mapper:
    """Turns rows into examples. Rows may differ in their columns, so each set of names has its own layout."""

    def __init__(self, config: DataConfig, *, version1: bool = False) -> None:
        """`version1` reads, and leaves out, just what that version did: its runs resume on the same rows."""
        self._version1 = version1
        self._chosen = {part: choice for part, choice in config.columns.items() if choice}
        self._roles = {columns.plain(name): role for name, role in config.roles.items()}
        self.layout = functools.lru_cache(256)(self._layout)
        self.chosen_by_user = bool(self._chosen)
        self.used: set[str] = set()  # the columns that any row so far was read from

    def example(self, row: dict[str, Any], layout: Layout) -> Example:
        parts = {part: _cell(row, pieces) for part, pieces in layout.parts.items()}
        if layout.shape.kind == "pairs" and any(isinstance(row[name], str) for name in _others(layout, row)):
            parts["unexplained"] = (
                True  # The prompt may be there, so it must not be guessed from the answers.
            )
        self.used |= layout.used
        example = layout.shape.build(parts, self._read)
        if self._version1 or isinstance(example, Document):
            return example
        messages = (
            example.messages if isinstance(example, Conversation) else example.chosen + example.rejected
        )
        for message in filter(is_answer, messages):
            require_answer_after_thought(message)
        return replace(example, tools=openai_tools(example.tools)) if example.tools else example

    def _read(self, turns: Any) -> list[Message]:
        return read_messages(turns if self._version1 else openai_turns(turns), self._roles)

    def _layout(self, names: tuple[str, ...], lenient: bool = True) -> Layout | str:
        """The layout of rows with these columns, or why they have none. `lenient` lets optional ones be absent."""
        chosen: dict[str, list[str]] = {}
        for part, choice in self._chosen.items():
            pieces = columns.pieces(choice, names)
            found = [columns.find(name, names) for name in pieces[1::2]]
            if part == "system" and found == [None] and pieces[1] == choice and " " in choice:
                pieces = [choice]  # One system prompt for every row
            elif found == [None] and part in _OPTIONAL and lenient:
                continue
            elif None in found:
                return f"There is no column named {quoted(pieces[1::2][found.index(None)])}."
            else:
                pieces[1::2] = [name for name in found if name is not None]
            chosen[part] = pieces
        shapes = [shape for shape in SHAPES if chosen.keys() <= {*shape.needs, *shape.takes}]
        if not shapes:
            return f"No example is made of {' and '.join(chosen)} together."
        for shape in shapes:
            if chosen.keys() >= set(shape.needs):  # A whole choice is taken as it is.
                return Layout(shape, chosen)
        layouts = [_completed(shape, chosen, names) for shape in shapes]
        fitting = next((layout for layout in layouts if layout), None)
        if fitting and fitting.shape.kind == "text":
            return _text_or_task(fitting, names)
        return fitting or "The columns don't show which is the prompt and which the answer."


def _completed(shape: Shape, chosen: dict[str, list[str]], names: tuple[str, ...]) -> Layout | None:
    layout = Layout(shape, dict(chosen))
    for part in (*shape.needs, *shape.takes):
        if part not in layout.parts and (
            name := columns.guess(part, [n for n in names if n not in layout.used])
        ):
            layout.parts[part] = ["", name, ""]
    return layout if layout.parts.keys() >= set(shape.needs) else None


def _others(layout: Layout, names: Iterable[str]) -> list[str]:
    used = layout.used
    return [name for name in names if name not in used and columns.plain(name) not in _METADATA]


def _text_or_task(layout: Layout, names: tuple[str, ...]) -> Layout | str:
    """Text beside a label is a task. Read as prose, it would train without a sign that the labels were lost."""
    others = _others(layout, names)
    labels = [
        name for name in others if columns.plain(name) in columns.LABELS or columns.guess("response", [name])
    ]
    if len(labels) == 1:
        return Layout(SHAPES[2], {"prompt": layout.parts["text"], "response": ["", labels[0], ""]})
    if labels or len(others) == 1:
        return f"It is unclear whether {quoted((labels or others)[0])} holds answers, or this is plain text."
    return layout

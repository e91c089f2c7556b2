"""Conversations in the forms that other programs write them, turned into plain messages."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from studio.config import DataConfig
from studio.data.chats import glaive, message_rows, templated
from studio.data.chats.calls import with_listed_calls, with_listed_tools
from studio.data.chats.rewriter import Rewriter
from studio.data.columns import LABELS, guess, plain
from studio.data.examples import Conversation, Document, Example, Message, Pair, Tools, is_answer
from studio.data.messages import fields_of, read_messages, turns_in
from studio.data.messages.marks import thumb_down, unused_grades
from studio.data.messages.providers import note_marks, role_of
from studio.data.messages.thoughts import require_answer_after_thought
from studio.data.messages.tool_schemas import openai_tools
from studio.data.rows import BadRow, Fault, Row

_SAMPLE_ROWS = 200


class Chats:
    """Two steps around the mapping of columns. A run of version 1 takes neither."""

    def __init__(self, config: DataConfig) -> None:
        self._chosen = {part: choice for part, choice in config.columns.items() if choice}
        self._roles = {plain(name): role for name, role in config.roles.items()}
        self._counts: Counter[str] = Counter()
        self._noticed: dict[str, Any] = {}
        self._rewriter = Rewriter(self._chosen, self._counts)

    def rows(self, rows: Iterator[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
        """With each chat in the column `messages`. Other rows pass as they are."""
        for source, named in groupby(rows, itemgetter(0)):
            for number, row in enumerate(self._of_file(map(itemgetter(1), named))):
                if number < _SAMPLE_ROWS and isinstance(row.value, dict):
                    self._notice_marks(row.value)
                yield source, row

    def finished(self, example: Example) -> Example:
        """With its calls, tools and answers in one form. Raises a `BadRow` for one that cannot be learned."""
        if isinstance(example, Document):
            self._notice_markers(example.text)
            return example
        if isinstance(example, Conversation) and _is_plain(example):
            return example
        if isinstance(example, Conversation) and (listed := with_listed_tools(example)) is not example:
            self._noticed["listed_tools"] = True
            example = listed
        tools = openai_tools(example.tools)
        if isinstance(example, Conversation):
            messages = self._prompt(example.messages)
            if messages is not example.messages:
                messages = _unspaced(messages)
            chat = Conversation(self._answers(messages, tools), tools)
            return glaive.read_glaive(chat) if glaive.is_glaives(chat) else chat
        prompt = self._prompt(example.prompt)
        chosen, rejected = (
            self._answers(side if prompt is example.prompt else _unspaced(side), tools)
            for side in (example.chosen, example.rejected)
        )
        if chosen == rejected:
            raise BadRow("The chosen and the rejected answer are identical.", Fault.IDENTICAL_PAIR)
        return Pair(prompt, chosen, rejected, tools)

    def about(self) -> dict[str, Any]:
        """What was done so far, for `chats.findings`."""
        return {"chats": {**self._noticed, **self._counts}}

    def way_to_join(self, response: str) -> dict[str, Any] | None:
        """The changes that would make chats of rows that reply to each other, if no other column is the `response`."""
        replies = self._noticed.get("replies")
        if not replies or self._chosen or (response and response not in replies.values()):
            return None
        return {"columns": {"messages": replies["content"]}}

    def _of_file(self, rows: Iterator[Row]) -> Iterator[Row]:
        sample = list(islice(rows, _SAMPLE_ROWS))
        rows = chain(sample, rows)
        tables = [row.value for row in sample if isinstance(row.value, dict)]
        names = list(dict.fromkeys(name for table in tables for name in table))
        if not self._rewriter.may_rewrite or _has_answers(names):
            return self._rewriter.rewritten(rows)
        if "replies" not in names and (columns := message_rows.find_columns(tables, self._roles)):
            is_chosen = plain(self._chosen.get("messages", "")) == plain(columns.content)
            if is_chosen or not columns.by_opener:
                self._noticed["joined"] = vars(columns) | {"is_chosen": is_chosen}
                name = columns.content if is_chosen else "messages"
                return message_rows.joined(rows, columns, name, self._counts, self._noticed)
            self._noticed["replies"] = vars(columns)
        if column := _templated_column(tables, names):
            return (self._read_back(row, column) for row in rows)
        return self._rewriter.rewritten(rows)

    def _read_back(self, row: Row, column: str) -> Row:
        text = row.value.get(column) if isinstance(row.value, dict) else None
        if not isinstance(text, str):
            return row
        turns = templated.read_chat(text)
        if turns is None:
            reason = "The text cannot be read as a chat with an answer, as that of the other rows can."
            return row._replace(value=BadRow(reason, subject=text))
        if "templated" not in self._noticed and (form := templated.form_of(text)):
            self._noticed["templated"] = [column, form.name]
        if "thought_section" not in self._noticed and any("reasoning_content" in turn for turn in turns):
            self._noticed["thought_section"] = templated.thought_heading(text)
        return row._replace(value=self._rewriter.moved(row.value, "messages", column, turns))

    def _prompt(self, messages: list[Message]) -> list[Message]:
        """With the turns of a first question that is itself a templated chat."""
        at = int(messages[0]["role"] == "system") if messages else 0
        text = messages[at]["content"] if at < len(messages) and messages[at]["role"] == "user" else ""
        if not templated.marker_in(text) and not templated.is_transcript_prompt(text):
            return messages
        turns = templated.read_prompt(text)
        if turns is None:
            self._notice_markers(text)
            return messages
        self._noticed["templated_prompts"] = True
        earlier = read_messages([{**turn, "weight": 0} for turn in turns], self._roles)
        return messages[:at] + earlier + messages[at + 1 :]

    def _answers(self, messages: list[Message], tools: Tools) -> list[Message]:
        return [self._answer(m, tools) if m["role"] == "assistant" else m for m in messages]

    def _answer(self, message: Message, tools: Tools) -> Message:
        written = message["content"]
        if templated.ends_in_marker(written):
            text = templated.without_ends(written)
            self._noticed["end_marker"] = written[len(text) :].strip()[:40]
            if not text.strip() and "tool_calls" not in message and is_answer(message):
                raise BadRow("The answer is empty, but for an end marker.", Fault.EMPTY_ANSWER)
            message = {**message, "content": text}
        if tools:
            message = with_listed_calls(message, tools)
        if is_answer(message):
            require_answer_after_thought(message)
        return message

    def _notice_marks(self, row: dict[str, Any]) -> None:
        cells = (turns_in(cell) or cell for cell in row.values())
        lists = [turns for turns in cells if isinstance(turns, list)]
        if key := max(chain.from_iterable(map(note_marks, lists)), default=""):
            self._noticed["private"] = key
        if guess("chosen", row):  # A pair's marks say which answer is which.
            return
        for turn in chain.from_iterable(lists):
            if not isinstance(turn, dict) or role_of(turn) != "assistant":
                continue
            if key := thumb_down(fields_of(turn)):
                self._noticed["thumb_down"] = key
            if grades := unused_grades(turn):
                self._noticed.setdefault("grade", next(iter(grades.items())))

    def _notice_markers(self, text: str) -> None:
        if "markers" not in self._noticed and (marker := templated.marker_in(text)):
            self._noticed["markers"] = marker


def _is_plain(chat: Conversation) -> bool:
    """With nothing that a marker, a tag or a call needs, as most are. It is asked of millions."""
    for message in chat.messages:
        text = message["content"]
        if "<" in text or "[" in text or "###" in text or "Assistant:" in text:
            return False
    return not chat.tools and not glaive.is_glaives(chat)


def _unspaced(messages: list[Message]) -> list[Message]:
    """The space that starts an answer after a templated prompt is the template's."""
    return [{**m, "content": m["content"].removeprefix(" ")} if is_answer(m) else m for m in messages]


def _has_answers(names: list[str]) -> bool:
    is_exchange = guess("prompt", names) and guess("response", names)
    return bool(is_exchange or guess("chosen", names) or "messages" in map(plain, names))


def _templated_column(tables: list[dict[str, Any]], names: list[str]) -> str | None:
    """The one column in which most rows have a whole chat as text."""
    if any(isinstance(table.get(guess("messages", names) or ""), list) for table in tables):
        return None
    # Beside a label or a summary, a transcript is what the model is asked about. A category is just a note.
    is_task = any(plain(name) in LABELS and plain(name) != "category" for name in names)
    found = []
    for name in names:
        texts = [text for table in tables if isinstance(text := table.get(name), str)]
        if is_task:
            texts = [text for text in texts if templated.marker_in(text)]
        if 2 * sum(templated.read_chat(text) is not None for text in texts) > len(tables):
            found.append(name)
    return found[0] if len(found) == 1 else None

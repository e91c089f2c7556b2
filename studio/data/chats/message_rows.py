"""Files with one message a row, joined into chats. The rows wait on the disk, so they may come in any order."""

import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from studio.data.chats.trees import UNSOUND, best_branch, is_sound
from studio.data.columns import LABELS, first_named, plain
from studio.data.messages import ROLES, Turn, as_text, fields_of
from studio.data.messages.marks import THUMB_KEYS
from studio.data.messages.providers import ROLE_FLAGS, TURN_KEYS, flagged_role, note_marks, role_of
from studio.data.readers.grid import BadCell
from studio.data.readers.json_rows import Number
from studio.data.rows import MAX_MESSAGES, BadRow, Row, quoted
from studio.errors import StudioError

_CHATS = "conversation conv dialogue dialog chat session thread ticket messagetree"
_NAMES = {
    "role": ("role", "speaker", "from", "sender", "authorrole", "sendertype", "author"),
    "content": ("content", "text", "message", "utterance", "value", "body", "messagetext"),
    "chat": (
        *(chat + ending for ending in ("id", "no", "number", "") for chat in _CHATS.split()),
        *("callid", "caseid", "interactionid"),
    ),
    "id": ("messageid", "id", "uuid"),
    "order": (
        *(word + ending for word in ("turn", "utterance") for ending in ("id", "index", "idx", "number")),
        *("turn", "messageindex", "position", "order", "sequence", "seq", "timestamp", "createdat", "sentat"),
        *("datetime", "messageid"),
    ),
}
_PARENT = re.compile(r"(?:parent|(?:in)?(?:reply|response)to)(\w*?)(?:id)?")
_MESSAGE_WORDS = ("", "message", "msg", "tweet", "status", "post", "comment", "mail", "email", "utterance")
_AUTHORS = ("authorid", "userid", "senderid", "username", "user")
_DIRECTIONS = {"inbound": "user", "incoming": "user", "outbound": "assistant", "outgoing": "assistant"}
_JUDGEMENTS = ("rank", "deleted", "reviewresult")
_NO_PARENT = ("", "0", "-1", "null", "none", "nan")
_FEW_SPEAKERS = 4
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:[\d:.+Z-]+)?")


@dataclass(frozen=True)
class Columns:
    """`by_opener` if no column tells the user from the assistant. Then `role` has the authors, if any does."""

    role: str
    content: str
    chat: str = ""
    id: str = ""
    parent: str = ""
    order: str = ""
    by_opener: bool = False

    @property
    def link(self) -> str:
        """The column by which rows are joined, if there is one."""
        return self.parent or self.chat


def find_columns(sample: list[dict[str, Any]], roles: Mapping[str, str]) -> Columns | None:
    """If the rows are single messages."""
    names = {plain(name): name for row in sample for name in row}
    found = {part: next((names[one] for one in usual if one in names), "") for part, usual in _NAMES.items()}
    if not found["content"]:
        return None
    found["id"], found["parent"] = _reply_link(sample, names, found["id"])
    if found["id"] and not found["chat"] and not found["parent"]:
        # An id that stays from one row to the next is the chat's.
        ids = [row.get(found["id"]) for row in sample]
        found["chat"] = (
            found["id"] if any(one and one == following for one, following in pairwise(ids)) else ""
        )
    columns = Columns(**found, by_opener=False)
    is_linked = columns.parent or _repeats(sample, columns.chat)
    # In rows that are not linked, a flag such as is_human is a label.
    flags = [names[one] for one in (*ROLE_FLAGS, "direction") if one in names and is_linked]
    # The other side may come later in the file. Beside a label, it more likely never does.
    may_be_sorted = is_linked and names.keys().isdisjoint(LABELS)
    for role in filter(None, [columns.role, *flags]):
        speakers = [plain(as_text(_speaker(row, role))) for row in sample]
        known = [speaker for speaker in speakers if speaker in ROLES or speaker in map(plain, roles)]
        if 2 * len(known) > len(speakers) and (may_be_sorted or len(set(known)) > 1):
            return replace(columns, role=role)
    authors = {as_text(row.get(columns.role)) for row in sample}
    if is_linked and 1 < len(authors) <= _FEW_SPEAKERS < len(sample):
        return columns
    # A forum's posts have parents too, but many authors.
    author = columns.role or first_named(_AUTHORS, names.values()) or ""
    is_answered = _links(sample, columns.id, columns.parent)
    return replace(columns, role=author, by_opener=True) if is_answered else None


def _reply_link(sample: list[dict[str, Any]], names: dict[str, str], usual_id: str) -> tuple[str, str]:
    """The column of ids, and the one that names the id which a row replies to, such as parent_post_id."""
    parents = {found[1]: name for key, name in names.items() if (found := _PARENT.fullmatch(key))}
    for word in filter(parents.__contains__, _MESSAGE_WORDS):
        for own in filter(None, [usual_id, *(names.get(f"{one}id") for one in _MESSAGE_WORDS)]):
            if _links(sample, own, parents[word]):
                return own, parents[word]
    return usual_id, (parents.get("") or parents.get("message", "")) if usual_id else ""


def _links(sample: list[dict[str, Any]], own: str, parent: str) -> bool:
    """Whether some row replies to another."""
    parents = {_key(row.get(parent)) for row in sample if parent} - set(_NO_PARENT)
    return any(_key(row.get(own)) in parents for row in sample)


def _key(cell: Any) -> str:
    """pandas writes the ids of a column with blanks as 7.0."""
    return as_text(cell).strip().removesuffix(".0")


def _speaker(row: dict[str, Any], column: str) -> Any:
    cell = row.get(column)
    if plain(column) == "direction":
        return _DIRECTIONS.get(plain(as_text(cell)), cell)
    return flagged_role(column, cell) or cell


def _repeats(sample: list[dict[str, Any]], name: str) -> bool:
    """A list of tickets has a ticket_id and an author too, but one row for each."""
    values = [as_text(row[name]) for row in sample if name and name in row]
    return len(set(values)) < len(values)


def joined(
    rows: Iterable[Row], columns: Columns, name: str, counts: Counter[str], noticed: dict[str, Any]
) -> Iterator[Row]:
    """Each chat is in the column `name`, and has the line of its first message.

    `counts` gains the messages that are in none, and `noticed` what the findings say of the others.
    """
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as store:  # a temporary file
            store.execute("CREATE TABLE rows (chat, id, parent, place, row)")
            previous = ""
            number = 0
            last_chat = ""
            lost_line = 0  # of an unreadable row since the last message
            for row in rows:
                if not isinstance(row.value, dict):
                    lost_line = row.line
                    yield row
                    continue
                turn = _turn(row, columns)
                number += role_of(turn) == "system" != previous  # Without a link, it starts a new chat.
                previous = role_of(turn) or ""
                about = _about(row, columns, number)
                if lost_line and about["chat"] == last_chat and not columns.parent:
                    about["fault"] = (
                        f"The chat lacks its message on line {lost_line:,}, which cannot be read."
                    )
                last_chat = about["chat"]
                lost_line = 0
                place = _place(row.value.get(columns.order))
                written = json.dumps({**turn, "": about}, default=str)
                entry = (about["chat"], about["id"], about["parent"], place, written)
                store.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", entry)
                counts["passed_over"] += 1
            store.execute("CREATE INDEX replies ON rows (chat, parent)")
            for turns in _branches(store) if columns.parent else _groups(store):
                counts["passed_over"] -= len(turns)
                yield _chat(_by_opener(turns) if columns.by_opener else turns, columns, name, noticed)
    except sqlite3.OperationalError as error:
        raise StudioError(
            f"The messages could not be joined into chats: {error}.", "Free some space for temporary files."
        ) from None


def _turn(row: Row, columns: Columns) -> Turn:
    content = row.value.get(columns.content)
    return {
        **row.value,
        "role": _speaker(row.value, columns.role),
        "content": as_text(content) if isinstance(content, Number) else content,
    }


def _about(row: Row, columns: Columns, number: int) -> dict[str, Any]:
    """The message's keys, its place in the file, and any fault that costs its chat."""
    chat, own, parent = (_key(row.value.get(name)) for name in (columns.chat, columns.id, columns.parent))
    about = {
        "chat": ascii((row.sheet, chat if columns.link else number)),
        "id": ascii(own),
        "parent": ascii(parent),
        "line": row.line,
        "sheet": row.sheet,
    }
    content = row.value.get(columns.content)
    if isinstance(content, BadCell):
        about["fault"] = content.reason
    if columns.chat and not columns.parent and not chat:
        about["fault"] = f"The message has no {quoted(columns.chat)}."
        about["chat"] = ascii((row.sheet, None, row.line))
    elif parent.lower() not in _NO_PARENT:
        about["orphaned"] = f"The message replies to {quoted(parent)}, which is not in the file."
    return about


def _place(value: Any) -> float | str | None:
    """Only numbers and ISO dates are sure to sort rightly."""
    text = as_text(value).strip()
    try:
        return float(text)
    except ValueError:
        return text if _DATE.fullmatch(text) else None


def _groups(store: sqlite3.Connection) -> Iterator[list[Turn]]:
    chats = "SELECT chat, count(place) = count(*) FROM rows GROUP BY chat ORDER BY min(rowid)"
    for chat, is_numbered in store.execute(chats):
        query = "SELECT row FROM rows WHERE chat = ? ORDER BY CASE WHEN ? THEN place END, rowid LIMIT ?"
        turns = [json.loads(row) for (row,) in store.execute(query, (chat, is_numbered, MAX_MESSAGES + 1))]
        if sound := list(filter(is_sound, turns)):
            yield sound


def _branches(store: sqlite3.Connection) -> Iterator[list[Turn]]:
    def replies(turn: Turn) -> list[Turn]:
        query = "SELECT row FROM rows WHERE chat = ? AND parent = ? AND id != parent ORDER BY rowid LIMIT ?"
        found = store.execute(query, (turn[""]["chat"], turn[""]["id"], MAX_MESSAGES))
        return [json.loads(row) for (row,) in found]

    store.execute("CREATE INDEX ids ON rows (chat, id)")
    roots = """
        SELECT row FROM rows AS reply WHERE id = parent
        OR NOT EXISTS (SELECT 1 FROM rows WHERE chat = reply.chat AND id = reply.parent) ORDER BY rowid
    """
    for (row,) in store.execute(roots):
        root = json.loads(row)
        about = root[""]
        if "orphaned" in about and about["id"] != about["parent"]:
            about["fault"] = about["orphaned"]
        elif not is_sound(root):
            about["fault"] = UNSOUND
        yield best_branch(root, replies)


def _by_opener(turns: list[Turn]) -> list[Turn]:
    """Up to the last answer. Without authors, the user and the assistant take turns."""
    opener = turns[0]["role"]
    asks = [turn["role"] == opener if opener else at % 2 == 0 for at, turn in enumerate(turns)]
    end = max((at for at, is_user in enumerate(asks) if not is_user), default=0) + 1
    return [turn | {"role": "user" if asks[at] else "assistant"} for at, turn in enumerate(turns[:end])]


def _chat(turns: list[Turn], columns: Columns, column: str, noticed: dict[str, Any]) -> Row:
    about = turns[0][""]
    if faults := [turn[""]["fault"] for turn in turns if "fault" in turn[""]]:
        return Row(about["line"], BadRow(faults[0], subject=as_text(turns[0]["content"])), about["sheet"])
    spent = {"", *vars(columns).values()}
    messages = []
    others: dict[str, Any] = {}
    varying = noticed.setdefault("varying", [])
    for turn, mark in zip(turns, note_marks(turns), strict=True):
        messages.append({"role": turn["role"], "content": turn["content"]})
        if mark:  # It is left out as any such turn is, and says nothing of its chat.
            noticed["private"] = mark
            messages[-1][mark] = fields_of(turn)[mark]
            continue
        for name, value in turn.items():
            if name in spent or value is None or value == "" or plain(name) in _JUDGEMENTS:
                continue
            if plain(name) in TURN_KEYS:
                messages[-1][name] = value
            else:  # The last answer's value, such as its rating, stands for the chat.
                if others.get(name, value) != value and name not in varying:
                    varying.append(name)
                others[name] = value
    thumbs = [name for name in others if plain(name) in THUMB_KEYS]
    for message, turn in zip(messages, turns, strict=True):
        message |= {name: turn[name] for name in thumbs if turn.get(name) not in (None, "", others[name])}
    return Row(about["line"], {**others, column: messages}, about["sheet"])

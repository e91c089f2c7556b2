"""Other programs' spellings of a list of turns, turned into OpenAI's."""

import re
from itertools import chain, starmap
from typing import Any

from studio.data.columns import plain
from studio.data.messages import (
    CONTENT_KEYS,
    ROLE_KEYS,
    ROLES,
    Turn,
    as_text,
    fields_of,
    first,
    is_plain_turn,
    parts,
    unpacked,
)
from studio.data.messages.marks import MASK_KEYS, is_no, is_untrained, is_yes, private_by, require_whole
from studio.data.messages.python_calls import python_calls
from studio.data.messages.thoughts import split_thought
from studio.data.readers.json_rows import parse
from studio.data.rows import MAX_MESSAGES

_THOUGHT_KEYS = ("reasoningcontent", "reasoning", "thinking", "thought", "toolplan", "thinkingblocks")
_CONTENT_KEYS = (*CONTENT_KEYS, "mes", "utterance", "body", "refusal")
_CALL_KEYS = ("toolcalls", "functioncall", "functioncalls")
# All that is read from a turn
TURN_KEYS = {*ROLE_KEYS, *_CONTENT_KEYS, *_CALL_KEYS, *_THOUGHT_KEYS, *MASK_KEYS}
TURN_KEYS |= {"toolcallid", "name", "channel", "attachments", "files"}
# In a turn with no role, each of these keys holds a message.
_SPEAKERS = {
    **ROLES,
    **dict.fromkeys(("instruction", "question", "query", "prompt", "request", "q", "usermessage"), "user"),
    **dict.fromkeys(("message", "input", "context"), "user"),
    **dict.fromkeys(("answer", "response", "output", "completion", "reply", "a"), "assistant"),
    **dict.fromkeys(("assistantmessage", "assistantresponse", "botresponse"), "assistant"),
}
OTHER_ROLES = {"environment": "tool", "enduser": "user"}  # Version 1 did not know these.
# Whether each flag is set on the user's messages.
ROLE_FLAGS = {
    **dict.fromkeys(("isuser", "ishuman", "iscustomer", "inbound", "isinbound", "incoming"), True),
    **dict.fromkeys(("isbot", "isagent", "isassistant", "outbound", "isoutbound", "outgoing"), False),
}
_ORDER = ("system", "user", "assistant")
_LABELLED = re.compile(r"(\w+): ?(.*)", re.DOTALL)


def openai_turns(turns: Any) -> Any:
    """What is malformed is passed on, for `read_messages` to say why."""
    if isinstance(turns, dict):
        turns = _transposed(turns)
    if not isinstance(turns, list) or len(turns) > MAX_MESSAGES or all(map(is_plain_turn, turns)):
        return turns
    if all(isinstance(turn, str) for turn in turns):
        turns = _from_texts(turns)
    found: list[Any] = []
    turns = list(chain.from_iterable(map(_with_roles, turns)))
    for turn, is_note in zip(turns, note_marks(turns), strict=True):
        if is_note:
            continue
        for one in _turns(turn) if isinstance(turn, dict) else [turn]:
            _append(found, one)
    return found


def role_of(turn: Turn) -> str | None:
    speaker = plain(as_text(_speaker(fields_of(turn))))
    return ROLES.get(speaker) or OTHER_ROLES.get(speaker)


def note_marks(turns: list[Any]) -> list[str]:
    """For each turn, any key that marks it as a note among the staff. A mark on all of them is about the chat."""
    marks = [private_by(fields_of(turn)) if isinstance(turn, dict) else "" for turn in turns]
    if not any(marks):
        return marks
    said = {at: mark for at, mark in enumerate(marks) if _is_said(turns[at])}
    return ["" if all(said.values()) else said.get(at, "") for at in range(len(turns))]


def _is_said(turn: Any) -> bool:
    """A system prompt, a call and its result are hidden from a customer too, but the answers depend on them."""
    if not isinstance(turn, dict) or role_of(turn) in ("system", "tool", "call"):
        return False
    return not any(map(fields_of(turn).get, _CALL_KEYS))


def is_spoken(turn: Any) -> bool:
    """Whether this is a message, by a speaker whose role is known."""
    return isinstance(turn, dict) and bool(role_of(turn) and first(fields_of(turn), _CONTENT_KEYS))


def flagged_role(key: str, value: Any) -> str | None:
    """The role that a flag such as `is_user` gives."""
    if plain(key) not in ROLE_FLAGS or not (is_yes(value) or is_no(value)):
        return None
    return "user" if is_yes(value) == ROLE_FLAGS[plain(key)] else "assistant"


def are_unattributed(turns: Any) -> bool:
    """Whether these are texts that nothing but their order gives a speaker."""
    are_texts = isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)
    return are_texts and bool(turns) and not _attributed(turns)


def _speaker(fields: Turn) -> Any:
    speaker = first(fields, ROLE_KEYS)
    return speaker.get("role") if isinstance(speaker, dict) else speaker


def _transposed(lists: dict[str, Any]) -> Any:
    """A list of roles beside a list of texts, as the `datasets` library stores a sequence of messages."""
    lengths = {len(items) if isinstance(items, list) else None for items in lists.values()}
    if len(lists) < 2 or len(lengths) > 1 or None in lengths:
        return lists.get("messages", lists)
    return [dict(zip(lists, turn, strict=True)) for turn in zip(*lists.values(), strict=True)]


def _from_texts(texts: list[str]) -> list[Any]:
    """Unless they say who speaks, the user and the assistant take turns."""
    by_turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return _attributed(texts) or by_turns


def _attributed(texts: list[str]) -> list[Any]:
    """The turns, if each text is a message in JSON or starts with its speaker."""
    parsed = [parse(text) for text in texts if text.startswith("{")]
    if len(parsed) == len(texts) and all(isinstance(turn, dict) for turn in parsed):
        return parsed
    labelled = [found.groups() for text in texts if (found := _LABELLED.match(text))]
    if len(labelled) == len(texts) and all(plain(speaker) in ROLES for speaker, _ in labelled):
        return [{"role": speaker, "content": text} for speaker, text in labelled]
    return []


def _with_roles(turn: Any) -> list[Any]:
    """A turn that names no role may be a whole exchange, or a single part."""
    if isinstance(turn, list) and len(turn) == 2:
        if isinstance(turn[0], str) and turn[0] in ROLES:
            return [{"role": turn[0], "content": turn[1]}]
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    fields = fields_of(turn) if isinstance(turn, dict) else {}
    if not fields or fields.keys() & set(ROLE_KEYS):
        return [turn]
    if parts.read_part(turn).kind in ("thought", "call", "result"):
        return [{"role": "assistant", "content": [turn]}]
    if "parts" in fields:  # Gemini's default
        return [{**turn, "role": "user"}]
    if role := next(filter(None, starmap(flagged_role, fields.items())), None):
        return [{**turn, "role": role}]
    if fields.keys() == {"type", "data"} and isinstance(fields["data"], dict):  # LangChain's
        return [{**fields["data"], "role": fields["type"]}]
    is_answered = any(_SPEAKERS.get(key) == "assistant" for key in fields.keys() - {"model"})
    if fields.keys() & set(_CONTENT_KEYS) and not ("message" in fields and is_answered):
        return [{**turn, "role": first(fields, ("sender", "type"))}]
    return _exchange(turn, fields) or [turn]


def _exchange(turn: Turn, fields: dict[str, Any]) -> list[Turn]:
    keys = [key for key in _SPEAKERS if key in fields]
    said = {role: [fields[key] for key in keys if _SPEAKERS[key] == role] for role in _ORDER}
    if not any(said.values()):  # Such as a doctor and a patient: `roles` can say who is who.
        speakers = [{"role": key, "content": text} for key, text in turn.items() if isinstance(text, str)]
        return speakers if len(speakers) <= 2 else []
    if len(said["user"]) > 1:  # an instruction, and its input
        said["user"] = ["\n\n".join(filter(None, map(as_text, said["user"])))]
    if "model" in fields and len(said["assistant"]) > 1:  # It names the model that answered.
        said["assistant"].remove(fields["model"])
    rest = {key: value for key, value in fields.items() if key not in _SPEAKERS}
    return [{**rest, "role": role, "content": said[role][0]} for role in _ORDER if said[role]]


def _turns(turn: Turn) -> list[Turn]:
    """The turn with text for its content, after any results that were among its parts."""
    fields = fields_of(turn)
    if isinstance(fields.get("additionalkwargs"), dict):  # LangChain's
        fields = fields_of(fields["additionalkwargs"]) | fields
    if fields.get("attachments") or fields.get("files"):
        raise parts.not_text("file")
    if is_untrained(fields):
        fields["weight"] = 0
    fields["role"] = _speaker(fields)
    # Where a turn has both, its content is only the text of its parts.
    has_parts = isinstance(fields.get("parts"), list) and fields["parts"]
    fields["content"] = fields["parts"] if has_parts else first(fields, _CONTENT_KEYS)
    fields["reasoningcontent"] = _thought(fields)
    role = role_of(fields)
    if role == "call":
        thought, calls = _split_call(fields["content"])
        thought = thought or fields["reasoningcontent"]
        return [{**fields, "content": _calls(calls), "reasoningcontent": thought}]
    if role == "assistant":
        require_whole(fields)
    if calls := next(filter(None, map(fields.get, _CALL_KEYS)), None):
        fields["toolcalls"] = _calls(calls)
    if fields.get("channel") == "analysis" and role == "assistant":  # gpt-oss's thought
        return [{**fields, "content": "", "reasoningcontent": parts.text_in(fields["content"])}]
    found = parts.read_parts(fields["content"])
    results = [parts.result_in(part.body) for part in found or () if part.kind == "result"]
    if role == "tool":
        return results or [{**fields, "content": parts.returned(fields["content"])}]
    if found is None:
        return [fields]
    said = _from_parts(fields, found)
    return results if results and len(results) == len(found) else [*results, said]


def _split_call(content: Any) -> tuple[str, Any]:
    """The thought that may stand before a call's JSON, and the call."""
    return split_thought({"content": content}) if isinstance(content, str) else ("", content)


def _calls(written: Any) -> Any:
    """From objects, from their JSON, or from lines such as weather(city="Oslo")."""
    calls = python_calls(written) if isinstance(written, str) else None
    calls = calls or unpacked(written)
    if not calls or not isinstance(calls, list | dict):
        return calls
    return list(map(parts.call_in, calls if isinstance(calls, list) else [calls]))


def _from_parts(fields: Turn, found: list[parts.Part]) -> Turn:
    parts.require_text(found)
    turn = {**fields, "content": parts.joined([part.body for part in found if part.kind == "text"])}
    if thought := _paragraphs([part.body for part in found if part.kind == "thought"]):
        turn["reasoningcontent"] = thought
    if calls := [parts.call_in(part.body) for part in found if part.kind == "call"]:
        turn["toolcalls"] = calls
    return turn


def _thought(fields: Turn) -> str:
    """A text, a list of steps or blocks, or OpenRouter's details, of which the encrypted have no text."""
    written = first(fields, _THOUGHT_KEYS) or fields.get("reasoningdetails")
    steps = written if isinstance(written, list) else [written]
    full = [one for one in steps if not (isinstance(one, dict) and one.get("type") == "reasoning.summary")]
    text = _paragraphs(full) or _paragraphs(steps)
    # Steps under keys of the file's own stay as their JSON.
    is_own = written and not any(isinstance(one, dict) and "type" in one for one in steps)
    return text or (as_text(written) if is_own else "")


def _paragraphs(bodies: list[Any]) -> str:
    return "\n\n".join(filter(None, map(parts.text_in, bodies)))


def _append(turns: list[Any], turn: Any) -> None:
    """A thought that stands as a turn of its own joins the answer or the call that it leads to."""
    before = turns[-1] if turns else None
    if (
        isinstance(before, dict)
        and isinstance(turn, dict)
        and before.get("reasoningcontent")
        and not (before["content"] or before.get("toolcalls") or before.get("functioncall"))
        and ROLES.get(plain(as_text(turn["role"]))) in ("assistant", "call")
    ):
        thoughts = [turns.pop()["reasoningcontent"], turn.get("reasoningcontent")]
        turn = {**turn, "reasoningcontent": "\n\n".join(map(as_text, filter(None, thoughts)))}
    turns.append(turn)

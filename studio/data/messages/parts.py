"""A message's content as a list of parts, in the spellings of OpenAI, Anthropic, Gemini, Bedrock and others."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

from studio.data.columns import plain
from studio.data.messages import as_text, fields_of, first, unpacked
from studio.data.rows import BadRow, Fault, quoted

# A part's kind is its `type` or, in Gemini and Bedrock, its only key.
_SPELLINGS = {
    "text": "text inputtext outputtext refusal guardcontent",
    "thought": "thinking reasoning reasoningcontent thought redactedthinking",
    "call": "tooluse toolcall functioncall",
    "result": "toolresult toolresponse functionresponse functioncalloutput",
    "nothing": "cachepoint stepstart",
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_MEDIA = re.compile("(input|output)?(image|audio|video|file|document|inlinedata|attachment)(s|url|data)?")
_REMARKS = {"thought", "thoughtsignature", "cachecontrol", "videometadata", "mediaresolution"}
_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "reasoningtext", "summary", "refusal")
_CLOSING = ".,;:!?)。、，"
_ID_KEYS = ("tooluseid", "toolcallid", "callid", "id")


class Part(NamedTuple):
    """`kind` is a key of `_SPELLINGS`, "media" or "unknown". `name` is that as the data has it."""

    kind: str
    name: str
    body: Any


def not_text(name: str, fault: Fault = Fault.MEDIA) -> BadRow:
    return BadRow(f"A message holds {quoted(name)} content, and only text can be trained on.", fault)


def read_part(part: Any) -> Part:
    if isinstance(part, str):
        return Part("text", "text", part)
    fields = fields_of(part) if isinstance(part, dict) else {}
    keys = [key for key in fields if key not in _REMARKS]
    if "type" in fields:
        name = as_text(fields["type"])[:60]
        inner = fields.get(plain(name))
        body = inner if isinstance(inner, dict) else part
    elif len(keys) == 1:
        name = next(key for key in part if plain(key) == keys[0])
        body = fields[keys[0]]
    else:
        return Part("nothing" if fields and not keys else "unknown", "", part)
    kind = _KINDS.get(plain(name), "media" if _MEDIA.fullmatch(plain(name)) else "unknown")
    return Part("thought" if kind == "text" and fields.get("thought") is True else kind, name, body)


def read_parts(content: Any) -> list[Part] | None:
    """None if the content is text, or a structure that is meant as it is, such as an answer in JSON."""
    if isinstance(content, dict):
        fields = fields_of(content)
        is_text = fields.get("type") == "text" and "text" in fields
        content = [content] if is_text else fields.get("parts") if _wraps_parts(fields) else None
    if not isinstance(content, list):
        return None
    parts = list(map(read_part, content))
    kinds = {part.kind for part, raw in zip(parts, content, strict=True) if not isinstance(raw, str)}
    return None if kinds == {"unknown"} else parts


def require_text(parts: list[Part]) -> None:
    for part in parts:
        if part.kind == "media":
            raise not_text(part.name)
        if part.kind == "unknown":
            raise not_text(part.name or "unknown", Fault.MALFORMED)


def _wraps_parts(fields: dict[str, Any]) -> bool:
    return fields.keys() <= {"parts", "role", "contenttype"}


def text_in(body: Any) -> str:
    """However deep it lies. Mistral's thought, for one, is itself a list of parts."""
    if isinstance(body, list):
        return joined(body)
    return text_in(first(fields_of(body), _TEXT_KEYS)) if isinstance(body, dict) else as_text(body)


def joined(bodies: list[Any]) -> str:
    """Each text starts a line, unless it goes on with the one before, as those around a citation do."""
    texts = list(filter(None, map(text_in, bodies)))
    if any(isinstance(body, dict) and body.get("citations") for body in bodies):
        return "".join(texts)
    later = (text if _goes_on(before, text) else f"\n{text}" for before, text in pairwise(texts))
    return "".join([*texts[:1], *later])


def _goes_on(before: str, text: str) -> bool:
    return before[-1].isspace() or text[0].isspace() or text[0] in _CLOSING


def call_in(body: Any) -> Any:
    """In the form that `read_call` takes."""
    if not isinstance(body, dict):
        return unpacked(body)
    fields = fields_of(body)
    name = first(fields, ("name", "toolname"))
    if name is None:
        inner = first(fields, ("function", "value", "content", "text"))
        return inner and {"id": first(fields, _ID_KEYS), "function": call_in(inner)}
    arguments = first(fields, ("arguments", "input", "args", "parameters"))
    return {"id": first(fields, _ID_KEYS), "name": name, "arguments": arguments}


def result_in(body: Any) -> dict[str, Any]:
    """As a tool's message."""
    fields = fields_of(body) if isinstance(body, dict) else {"content": body}
    return {
        "role": "tool",
        "tool_call_id": first(fields, _ID_KEYS),
        "name": first(fields, ("name", "toolname")),
        "content": returned(first(fields, ("content", "response", "output", "result", "value", "text"))),
    }


def returned(content: Any) -> str:
    """What a tool gave, which may be parts or any JSON."""
    if not (isinstance(content, list) and content and all(isinstance(raw, dict) for raw in content)):
        return as_text(content)
    parts = list(map(read_part, content))
    for part in parts:
        # A list of files is an ordinary result. A picture comes with its bytes.
        if part.kind == "media" and isinstance(part.body, dict) and part.body.keys() & {"source", "data"}:
            raise not_text(part.name)
    if all(part.kind == "text" or part.name == "json" for part in parts):
        return joined([part.body if part.kind == "text" else as_text(part.body) for part in parts])
    return as_text(content)

"""Answers that are a list of calls in JSON, as xLAM's are, or as in Python, as ToolACE's are."""

import json
import re
from itertools import filterfalse
from typing import Any

from studio.data.examples import Conversation, Message, Tools
from studio.data.messages import as_text, read_call, read_tools
from studio.data.messages.python_calls import python_calls
from studio.data.readers.json_rows import parse_cell
from studio.data.rows import BadRow, Fault

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "function"}
_LIST_OF_OBJECTS = re.compile(r'\[\s*\{\s*"(?:name|type|description)"')
_LEAD_IN = re.compile(r"[^.\n]{0,200}(?:function|tool|API)[^.\n]{0,200}:\s*\Z", re.IGNORECASE)
_ASKS_FOR_LIST = re.compile(r"\[\w+\(\w+=")
_ABOUT_FORM = re.compile(r"\[\w+\(|other text|you decide to return the function call", re.IGNORECASE)
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?]) ")


def with_listed_calls(message: Message, tools: Tools) -> Message:
    """With `tool_calls` in place of a text that is nothing but calls."""
    text = message["content"].strip()
    if "tool_calls" in message or not text.startswith(("[", "{")):
        return message
    offered = names_of(tools)
    written = python_calls(text, offered) if starts_call(text, offered) else parse_cell(text)
    if isinstance(written, dict) and written.keys() == {"tool_calls"}:
        written = written["tool_calls"]
    if written == []:
        raise BadRow("The answer is an empty list of calls.", Fault.EMPTY_ANSWER)
    listed: list[Any] = written if isinstance(written, list) else [written]
    if not all(isinstance(call, dict) and call.keys() <= _CALL_KEYS for call in listed):
        return message
    try:
        calls = list(map(read_call, listed))
    except BadRow:
        return message
    has_arguments = all(call.keys() & {"arguments", "parameters", "function"} for call in listed)
    if has_arguments or any(call["function"]["name"] in offered for call in calls):
        return {**message, "content": "", "tool_calls": calls}
    return message


def names_of(tools: Tools) -> list[str]:
    functions = (tool["function"] for tool in tools or ())
    return [as_text(function.get("name")) for function in functions if isinstance(function, dict)]


def starts_call(text: str, offered: list[str]) -> bool:
    """Whether the text opens a list with a call to one of these tools."""
    return text.startswith("[") and text[1:].lstrip().startswith(tuple(f"{name}(" for name in offered))


def with_listed_tools(chat: Conversation) -> Conversation:
    """With the tools out of a system prompt that lists them in JSON, if they are called as in Python.

    The sentences that ask for that form go too, since the model is taught its own.
    """
    system, *turns = chat.messages
    text = system["content"]
    found = _LIST_OF_OBJECTS.search(text) if system["role"] == "system" and not chat.tools else None
    if not found:
        return chat
    try:
        listed, end = json.JSONDecoder().raw_decode(text, found.start())
        tools = read_tools(listed)
    except (ValueError, RecursionError, BadRow):
        return chat
    offered = names_of(tools)
    is_called = any(starts_call(m["content"].lstrip(), offered) for m in turns if m["role"] == "assistant")
    if not (offered and all(offered) and (is_called or _ASKS_FOR_LIST.search(text))):
        return chat
    lead_in = _LEAD_IN.search(text, max(found.start() - 500, 0), found.start())
    before = text[: (lead_in if lead_in and "you are" not in lead_in[0].lower() else found).start()]
    text = "\n".join(filter(None, map(_without_form, (before, text[end:].removeprefix(".")))))
    return Conversation([{**system, "content": text}, *turns] if text else turns, tools)


def _without_form(text: str) -> str:
    lines = (filterfalse(_ABOUT_FORM.search, _BETWEEN_SENTENCES.split(line)) for line in text.splitlines())
    return "\n".join(map(" ".join, lines)).strip()

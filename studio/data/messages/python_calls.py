"""Calls that are written as in Python: weather(city="Oslo"), one a line or in a list."""

import re
from collections.abc import Iterable
from typing import Any

from studio.data.readers.json_rows import parse_cell
from studio.data.rows import BadRow

_KEYWORD = re.compile(r"\s*+([^=,()\n\"']{1,200})=")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[][(){},]""", re.DOTALL)
_GAP = re.compile(r"[\s,;]*+")
_NOT_LITERAL = "A tool call is not a function with named, literal arguments."


def python_calls(text: str, offered: Iterable[str] = ()) -> list[dict[str, Any]] | None:
    """None unless the text starts with a call.

    Python's parser would not do: an `offered` name may have spaces, and a keyword may be `from` or `api-key`.
    """
    names = [one for one in offered if one and f"{one}(" in text]
    name = re.compile("(" + "|".join([*map(re.escape, names), r"[.\w]++"]) + r")\(")
    text = text.strip()
    if text.startswith("["):
        text = text[1:].removesuffix("]").strip()
    calls = []
    at = 0
    while found := name.match(text, at):
        arguments, at = _arguments(text, found.end())
        calls.append({"name": found[1], "arguments": arguments})
        at = _after_gap(text, at)
    if calls and at < len(text):
        raise BadRow(_NOT_LITERAL)
    return calls or None


def _arguments(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Up to the closing parenthesis, and the place after it."""
    arguments = {}
    while not text.startswith(")", at := _after_gap(text, at)):
        if not (keyword := _KEYWORD.match(text, at)):
            raise BadRow(_NOT_LITERAL)
        at = _end_of_value(text, keyword.end())
        value = parse_cell(text[keyword.end() : at])
        if isinstance(value, BadRow):
            raise BadRow(_NOT_LITERAL)
        arguments[keyword[1].strip()] = value
    return arguments, at + 1


def _end_of_value(text: str, at: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, at):
        if not depth and token[0] in (",", ")"):
            return token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    raise BadRow(_NOT_LITERAL)


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at

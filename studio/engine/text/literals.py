"""Reads a value as models write them: JSON, Python's literals and keyword arguments, or with bare keys."""

import json
import re
from typing import Any

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]]+")
_WORD = re.compile(r"[\w.+\-]+")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"{": "}", "(": ")", "[": "]"}


def read_literal(text: str, at: int, quote: str = '"') -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends. Raises ValueError if there is none.

    A `quote` longer than a character is a token of its own, and nothing between two of them is escaped.
    """
    at = _skip(text, at)
    if len(quote) > 1 and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if string := _STRING.match(text, at):
        return _unescaped(string[0][1:-1]), string.end()
    if text[at : at + 1] in _CLOSERS:
        return _collection(text, at, quote)
    word = _WORD.match(text, at)
    if not word:
        raise ValueError("no value")
    return json.loads(_CONSTANTS.get(word[0], word[0]), parse_constant=_not_a_number), word.end()


def _collection(text: str, at: int, quote: str) -> tuple[Any, int]:
    closer = _CLOSERS[text[at]]
    items = []
    at = _skip(text, at + 1)
    while not text.startswith(closer, at):
        if closer == "]":
            item, at = read_literal(text, at, quote)
        else:
            item, at = _entry(text, at, quote)
        items.append(item)
        at = _skip(text, at)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
        elif not text.startswith(closer, at):
            raise ValueError("no comma")
    return items if closer == "]" else dict(items), at + 1


def _entry(text: str, at: int, quote: str) -> tuple[tuple[str, Any], int]:
    bare = None if text.startswith((quote, '"', "'"), at) else _BARE_KEY.match(text, at)
    key, at = (bare[0], bare.end()) if bare else read_literal(text, at, quote)
    at = _skip(text, at)
    if not isinstance(key, str) or not text.startswith((":", "="), at):
        raise ValueError("no key")
    value, at = read_literal(text, at + 1, quote)
    return (key, value), at


def _unescaped(inside: str) -> str:
    """By JSON's rules, with either quote escaped or not."""
    as_json = re.sub(r'\\.|"', lambda found: {"\\'": "'", '"': '\\"'}.get(found[0], found[0]), inside)
    text: str = json.loads(f'"{as_json}"', strict=False)
    text.encode()  # Half of a surrogate pair raises a ValueError here, and not in the tokenizer.
    return text


def _not_a_number(word: str) -> None:
    raise ValueError(word)


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at

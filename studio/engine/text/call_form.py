"""How a model writes a call to a tool, learned from what its template makes of calls with marked parts.

There are two kinds. Arguments are one literal, as in `{"city": "Oslo"}` or `(city='Oslo')`, or each is raw
text between tags. All that surrounds them is taken from the template.
"""

import os
import re
from dataclasses import dataclass
from typing import Any

from studio.data.examples import Tools
from studio.data.rows import BadRow
from studio.engine.text.jinja import MARK, REPLY
from studio.engine.text.literals import read_literal
from studio.engine.text.template import Template
from studio.engine.text.tools import PROBE_TOOLS, call_to, calling
from studio.results.evaluation import Call

NAME = "Zq7name"
_KEYS = ("Zq7a", "Zq7b")
_TEXTS = ("Zq7c", "Zq7d")
_NUMBERS = (70707, 80808)
_WORD = r"([\w.\-]+)"
_BRACKET = re.compile(r"[{(]")


@dataclass(frozen=True)
class Syntax:
    """Arguments of one type: `first` KEY `equals` VALUE `comma` KEY `equals` VALUE `last`."""

    first: str
    equals: str
    comma: str
    last: str


@dataclass(frozen=True)
class CallForm:
    """Calls are `opening` NAME arguments, then `between` NAME arguments for each further one.

    `between` starts where `text.last` does: at the end of a value.
    """

    opening: str
    text: Syntax
    number: Syntax
    between: str | None  # None if a turn holds one call at most

    @property
    def quote(self) -> str:
        """What a string has around it, or nothing if arguments are raw text between tags."""
        has_more = self.text.equals.startswith(self.number.equals)
        return self.text.equals[len(self.number.equals) :] if has_more else ""

    @property
    def closing(self) -> str:
        """What ends the arguments after the last string: the literal's bracket, or the value's tag."""
        if self.quote:
            return self.text.last[: len(self.quote) + 1]
        shared = os.path.commonprefix([self.text.comma, self.text.last])  # noqa: RUF071
        return shared[: shared.rfind(">") + 1]

    def start(self, text: str) -> int | None:
        found = re.search(_loosely(self.opening), text)
        return found.start() if found else None

    def read(self, text: str, tools: Tools) -> list[Call]:
        """The calls that `text` starts with."""
        calls = []
        end = 0
        heading = re.compile(rf"{_loosely(self.opening)}\s*{_WORD}")
        between = (self.between or self.text.last + self.opening).removeprefix(self.closing)
        while named := heading.match(text, end):
            try:
                if self.quote:
                    arguments, end = self._literal(text, named.end())
                else:
                    arguments, end = self._tagged(text, named, _text_parameters(named[1], tools))
            except (ValueError, RecursionError):
                break
            calls.append(Call(named[1], arguments))
            heading = re.compile(rf"\s*{_loosely(between)}\s*{_WORD}")
        return calls

    def _literal(self, text: str, at: int) -> tuple[dict[str, Any], int]:
        # Only the brackets are counted: models vary the words between a name and its arguments.
        for _ in _BRACKET.findall(self.text.first):
            bracket = _BRACKET.search(text, at)
            if not bracket:
                raise ValueError("no arguments")
            at = bracket.end()
        arguments, end = read_literal(text, at - 1, self.quote)
        if not isinstance(arguments, dict):
            raise ValueError("no arguments")
        return arguments, end

    def _tagged(self, text: str, named: re.Match[str], texts: set[str]) -> tuple[dict[str, Any], int]:
        key_opening = self.text.comma.removeprefix(self.closing).strip()
        heading = self.text.first.rstrip().removesuffix(key_opening).replace(NAME, named[1])
        begun = re.compile(_loosely(heading)).match(text, named.end())
        if not begun:
            raise ValueError("no arguments")
        equals = f"({re.escape(self.text.equals)}|{re.escape(self.number.equals)})"
        argument = re.compile(
            rf"\s*{re.escape(key_opening)}([^<>\"\n]+){equals}(.*?){re.escape(self.closing)}", re.DOTALL
        )
        arguments = {}
        end = begun.end()
        while found := argument.match(text, end):
            key, written, value = found.groups()
            is_marked = self.text.equals != self.number.equals
            is_text = written == self.text.equals if is_marked else key in texts
            arguments[key] = value if is_text else _value(value)
            end = found.end()
        if text[end:].lstrip().startswith(key_opening):
            raise ValueError("an unfinished argument")
        return arguments, end


def find_call_form(template: Template) -> CallForm | None:
    def written(*values: tuple[object, ...]) -> str:
        calls = [call_to(NAME, dict(zip(_KEYS, two, strict=True)), n) for n, two in enumerate(values, 1)]
        try:
            return template.written(calling(*calls), PROBE_TOOLS)
        except BadRow:
            return ""

    one = written(_TEXTS)
    text = _syntax(one, _TEXTS)
    number = _syntax(written(_NUMBERS), _NUMBERS)
    if not text or not number:
        return None
    opening = one.partition(NAME)[0]
    if template.always_thinks:
        opening = opening.partition(template.thoughts.closing.strip())[2]
    else:  # A turn may begin with an empty text.
        plain = template.written(REPLY).partition(MARK)[0]
        opening = opening.removeprefix(plain) if plain.strip() else opening
    between, second, _ = written(_TEXTS, _TEXTS).partition(_TEXTS[1])[2].partition(NAME)
    return CallForm(opening, text, number, between if second else None) if opening.strip() else None


def _syntax(written: str, values: tuple[object, ...]) -> Syntax | None:
    marks = [NAME, _KEYS[0], values[0], _KEYS[1], values[1], ""]
    found = re.search("(.*?)".join(map(str, marks)) + r"\Z", written, re.DOTALL)
    return Syntax(found[1], found[2], found[3], found[5]) if found else None


def _loosely(text: str) -> str:
    """A pattern for `text` with any spacing, and any id where it has a call's."""
    pattern = r"\s*".join(map(re.escape, text.split()))
    return re.sub(r"call\d{5}", r"\\w+", pattern)


def _text_parameters(name: str, tools: Tools) -> set[str]:
    """Raw text has no type of its own, so the tool's description says whether 12 is a string."""
    for function in (tool.get("function", tool) for tool in tools or ()):
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        if function.get("name") == name and isinstance(properties, dict):
            return {k for k, v in properties.items() if isinstance(v, dict) and v.get("type") == "string"}
    return set()


def _value(text: str) -> Any:
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    return text if text[end:].strip() else value

"""Holds an answer to calls of given tools, in the form that the model's own template writes them."""

import json
import re
from typing import Any

import llguidance
import torch

from studio.engine.generate.constraints import as_trained
from studio.engine.generate.json_grammar import GrammarConstraint, compiled, json_rule, vocabulary
from studio.engine.text.call_form import NAME
from studio.engine.text.encoder import Encoder
from studio.engine.text.jinja import MARK
from studio.engine.text.tools import PROBE_TOOLS, call_to, calling
from studio.errors import StudioError
from studio.results.task import JsonStyle

Schema = dict[str, Any]

_MAX_CHARACTERS = 2**22
_OPENING_TOKENS = 48  # enough to spell the opening of a call
_SINGLE_QUOTED = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties"}


class CallGrammar:
    """`functions` are described as in OpenAI's API. Their arguments follow their schemas: exactly, or with an
    error, for those marked `strict`, and as far as can be held for the others.

    With `several`, a turn may have more than one call. With `otherwise`, it may be JSON of that schema instead.
    """

    def __init__(
        self, encoder: Encoder, functions: list[Schema], *, several: bool, otherwise: Schema | None = None
    ) -> None:
        form = encoder.replies.calls
        if not form:
            raise StudioError("This model's chat template has no form of call that can be read.")
        self._encoder = encoder
        self._form = form
        self._otherwise = otherwise
        self._style = JsonStyle(
            item_separator=", " if form.number.comma.startswith(", ") else ",",
            key_separator=": " if form.number.equals.endswith(" ") else ":",
        )
        self._rules: list[str] = []
        self._size = 0
        self._matchers: dict[str, llguidance.LLMatcher] = {}
        call = self._rule(" | ".join(map(self._call, functions)))
        further = ""
        if several and form.between:
            further = f"({self._literal(form.between.removeprefix(form.closing))} {call})*"
        # From the first function's name to the end of the turn.
        self._calls = self._rule(f"{call} {further} {self._literal(self._ending())}")

    def start(self, thought_end: str) -> GrammarConstraint:
        """The answer begins with a call."""
        message = calling(call_to(NAME, {"x": MARK}))
        written = as_trained(self._encoder, message, thought_end, PROBE_TOOLS)[1]
        choices = [f"{self._literal(written.partition(NAME)[0])} {self._calls}"]
        rules = []
        if self._otherwise is not None:
            choices.append(f"{self._literal(self._text_lead(thought_end))} value")
            rules.append(f"value: {json_rule(self._otherwise, JsonStyle())}")
        return GrammarConstraint([], self._matcher(" | ".join(choices), *rules))

    def start_free(self, thought_end: str) -> "OnceOpened":
        """The answer is free, unless the model opens a call."""
        if self._form.start(self._text_lead(thought_end)) is not None:
            raise StudioError(
                "This model opens a call as it opens any answer, so only a required one is held."
            )
        return OnceOpened(self._encoder, self._form.opening, self._matcher(self._calls))

    def _text_lead(self, thought_end: str) -> str:
        return as_trained(self._encoder, MARK, thought_end)[1].partition(MARK)[0]

    def _matcher(self, start: str, *rules: str) -> llguidance.LLMatcher:
        if start not in self._matchers:
            lark = "\n".join([f"start: {start}", *rules, *self._rules])
            self._matchers[start] = compiled(self._encoder, lark, needs_trial=not self._matchers)
        return self._matchers[start].deep_copy()

    def _ending(self) -> str:
        """What follows the last call's arguments, up to the stop token."""
        ending = self._form.text.last.removeprefix(self._form.closing)
        for stop in self._encoder.tokenizer.convert_ids_to_tokens(self._encoder.stop_ids):
            ending = ending.partition(stop)[0]
        return ending

    def _call(self, function: Schema) -> str:
        form = self._form
        strict = bool(function.get("strict"))
        schema = _closed(function.get("parameters") or {"properties": {}})
        head = function["name"] + form.number.first.replace(NAME, function["name"])
        if head.endswith('{"'):  # The arguments are JSON.
            arguments = self._rule(json_rule(schema, self._style, lenient=not strict))
            return f"{self._literal(head[:-2])} {arguments}"
        if form.quote:  # They are as in f(a=1, b=2) or f{a:1,b:2}.
            arguments = self._arguments(schema, strict, "", form.number.comma)
            return f"{self._literal(head)} {arguments} {self._literal(form.closing[-1])}"
        key_opening = form.text.comma.removeprefix(form.closing)
        arguments = self._arguments(schema, strict, key_opening, "")
        return f"{self._literal(head.removesuffix(key_opening))} {arguments}"

    def _arguments(self, schema: Schema, strict: bool, key_opening: str, comma: str) -> str:
        """Each property in the schema's order, if it is required or the model wants it."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not _names_all(schema):
            raise StudioError("A tool's parameters must describe each required one under `properties`.")
        _require_held(schema, _OF_OBJECTS, strict)
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        # What is left to write if no argument has come yet, and if one has.
        as_first = as_later = '""'
        for key, described in reversed(properties.items()):
            own = described if isinstance(described, dict) else {}
            value = self._value(definitions | own if "$ref" in json.dumps(own) else own, strict)
            onward = self._rule(f"{self._literal(key_opening + key)} {value} {as_later}")
            is_optional = key not in required
            as_first = self._rule(onward + f" | {as_first}" * is_optional)
            as_later = self._rule(f"{self._literal(comma)} {onward}" + f" | {as_later}" * is_optional)
        return as_first

    def _value(self, schema: Schema, strict: bool) -> str:
        """All that follows a key."""
        form = self._form
        # Between tags, or quotes that are tokens, a string has no escapes. Python's strings take JSON's.
        if schema.get("type") == "string" and len(form.quote) != 1:
            text = self._raw_text(schema, strict, form.quote or form.closing)
            return f"{self._literal(form.text.equals)} {text}"
        value = self._rule(json_rule(schema, self._style, lenient=not strict))
        if form.quote == "'" and schema.get("type") == "string" and schema.keys() <= {"type", *_NOTES}:
            value = self._rule(f"{value} | {_SINGLE_QUOTED}")
        closing = "" if form.quote else form.closing
        return f"{self._literal(form.number.equals)} {value} {self._literal(closing)}"

    def _raw_text(self, schema: Schema, strict: bool, closing: str) -> str:
        _require_held(schema, {"type", "enum", "const"}, strict)
        words = [schema["const"]] if "const" in schema else schema.get("enum")
        if words and isinstance(words, list):
            return self._rule(" | ".join(self._literal(f"{word}{closing}") for word in words))
        first, *others = self._terminals(closing)
        if first.startswith("<["):  # No pattern matches a special token.
            return " ".join(["/(?s:.*)/", first, *others])
        return " ".join([self._rule(f"/(?s:.*)/ {first}", "[lazy]"), *others])

    def _rule(self, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > _MAX_CHARACTERS:  # Each argument that refers to the definitions has a copy of them.
            raise StudioError("Calls cannot be held to these tools: their schemas are too large.")
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        return " ".join(self._terminals(text)) or '""'

    def _terminals(self, text: str) -> list[str]:
        """A special token is matched by its id, and all else by its spelling."""
        terminals = []
        end = 0
        for added in self._encoder.template.added.finditer(text):
            token = self._encoder.tokenizer.convert_tokens_to_ids(added[0])
            if vocabulary(self._encoder).is_special_token(token):
                terminals += [json.dumps(text[end : added.start()], ensure_ascii=False), f"<[{token}]>"]
                end = added.end()
        terminals.append(json.dumps(text[end:], ensure_ascii=False))
        return [terminal for terminal in terminals if terminal != '""']


class OnceOpened:
    """Leaves an answer free until it spells `opening`, and holds the rest to the matcher."""

    def __init__(self, encoder: Encoder, opening: str, matcher: llguidance.LLMatcher) -> None:
        self._encoder = encoder
        self._opening = re.compile(r"\s*".join(map(re.escape, opening.split())))
        self._matcher = matcher
        self._rest = GrammarConstraint([], matcher)
        self._recent: list[int] = []
        self._is_open = False

    @property
    def failure(self) -> str:
        return self._rest.failure

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        return self._rest.mask(logits) if self._is_open else logits

    def advance(self, token: int) -> None:
        if self._is_open:
            self._rest.advance(token)
            return
        self._recent = [*self._recent[-_OPENING_TOKENS:], token]
        text = self._encoder.tokenizer.decode(self._recent, clean_up_tokenization_spaces=False)
        if opened := self._opening.search(text):
            self._is_open = True
            # The last token may have begun the function's name.
            self._matcher.consume_tokens(vocabulary(self._encoder).greedy_tokenize(text[opened.end() :]))


def _closed(schema: Schema) -> Schema:
    """An object with no keys but those described, unless the schema asks for others."""
    is_closed = "properties" in schema and _names_all(schema)
    return ({"additionalProperties": False} if is_closed else {}) | schema | {"type": "object"}


def _names_all(schema: Schema) -> bool:
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _require_held(schema: Schema, held: set[str], strict: bool) -> None:
    if strict and (others := sorted(schema.keys() - held - _NOTES)):
        raise StudioError(
            f"This model does not write its calls as JSON, so `{others[0]:.60}` cannot be held."
        )

"""Holds an answer to a JSON Schema, written as the training answers were. llguidance works out the masks."""

import json
import re
import threading
from typing import Any
from weakref import WeakKeyDictionary

import llguidance
import llguidance.hf
import torch

from studio.engine.generate import grammar_trial
from studio.engine.generate.constraints import as_trained, only
from studio.engine.text.encoder import Encoder
from studio.engine.text.jinja import MARK
from studio.errors import StudioError
from studio.results.task import JsonStyle

_INDENT = r"\r?\n[ \t]{0,64}"
_AS_TEXT = 'To leave the answers free, use --no-hold with predict, or set data.task = "text".'
_vocabularies: WeakKeyDictionary[Encoder, llguidance.LLTokenizer] = WeakKeyDictionary()
_building = threading.Lock()


class GrammarConstraint:
    """The tokens of `heading`, and then what the matcher allows."""

    def __init__(self, heading: list[int], matcher: llguidance.LLMatcher) -> None:
        self._heading = heading
        self._matcher = matcher

    @property
    def failure(self) -> str:
        """Why the grammar has given up, if it has. It then allows only a stop token."""
        return _reason(self._matcher)

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        if self._heading:
            return only(self._heading[:1], logits)
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        allowed = torch.zeros(len(logits), dtype=torch.bool)  # A head may be wider than the vocabulary.
        allowed[: len(bias)] = bias[: len(logits)] > 0
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        if self._heading:
            del self._heading[0]
        else:
            self._matcher.consume_token(token)


class JsonGrammar:
    """A schema that is `foreign` came from another program, and is tried apart first."""

    def __init__(
        self, encoder: Encoder, schema: dict[str, Any], style: JsonStyle, *, foreign: bool = False
    ) -> None:
        self._encoder = encoder
        self._is_foreign = foreign
        self._style = style
        self._value = json_rule(schema, style)
        self._starts: dict[str, tuple[list[int], llguidance.LLMatcher]] = {}

    def start(self, thought_end: str) -> GrammarConstraint:
        if thought_end not in self._starts:
            self._starts[thought_end] = self._compile(thought_end)
        heading, matcher = self._starts[thought_end]
        return GrammarConstraint(list(heading), matcher.deep_copy())

    def _compile(self, thought_end: str) -> tuple[list[int], llguidance.LLMatcher]:
        before, written = as_trained(self._encoder, MARK, thought_end)
        lead = written.partition(MARK)[0]
        heading = lead.rstrip()  # The space after it may share a token with the first brace.
        opening = lead.removeprefix(heading) + self._style.opening
        parts = [
            opening and json.dumps(opening),
            "value",
            self._style.closing and json.dumps(self._style.closing),
        ]
        lark = f"start: {' '.join(parts)}\nvalue: {self._value}"
        matcher = compiled(self._encoder, lark, needs_trial=self._is_foreign and not self._starts)
        return self._encoder.continuation(before, heading), matcher


def json_rule(schema: dict[str, Any], style: JsonStyle, *, lenient: bool = False) -> str:
    """The body of a Lark rule. If `lenient`, keywords that cannot be held are passed over, and not refused."""
    options = {
        "item_separator": re.escape(style.item_separator),
        "key_separator": re.escape(style.key_separator),
        "whitespace_flexible": False,
        "whitespace_pattern": _INDENT if style.indented else None,
        "json_allow_general_unicode_escapes": True,  # as json.dumps writes all but ASCII
        "lenient": lenient,
        "coerce_one_of": lenient,
    }
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def compiled(encoder: Encoder, lark: str, *, needs_trial: bool) -> llguidance.LLMatcher:
    if needs_trial and not grammar_trial.is_safe(lark):
        raise StudioError("Answers cannot be held to this schema: it is too deep or too complex.", _AS_TEXT)
    matcher = llguidance.LLMatcher(vocabulary(encoder), lark, log_level=0)
    if matcher.is_error():
        raise StudioError(f"Answers cannot be held to this schema: {_reason(matcher)}", _AS_TEXT)
    return matcher


def vocabulary(encoder: Encoder) -> llguidance.LLTokenizer:
    """The bytes of each token. It takes about a second to build, so it is kept as long as the encoder."""
    with _building:
        if encoder not in _vocabularies:
            try:
                built = llguidance.hf.from_tokenizer(encoder.tokenizer, eos_token=encoder.stop_ids)
            except ValueError as error:
                cause = f"Answers cannot be held to a schema with this tokenizer: {error}"
                raise StudioError(cause, _AS_TEXT) from None
            _vocabularies[encoder] = built
        return _vocabularies[encoder]


def _reason(matcher: llguidance.LLMatcher) -> str:
    """Without its place in the Lark grammar, which the user never sees."""
    line = matcher.get_error().partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:200]

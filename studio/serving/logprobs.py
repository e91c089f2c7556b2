"""The log-probabilities of the tokens that spell an answer's text, and not of its thought, calls or markup."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from studio.engine.generate.json_grammar import vocabulary
from studio.engine.text.encoder import Encoder

_LOWEST = -9999.0  # JSON has no infinity.


class _Token(NamedTuple):
    start: int  # of the characters that it has a part in
    end: int
    entry: dict[str, Any]


class TokenLog:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._vocabulary = vocabulary(encoder)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._written = ""
        self._text_at: int | None = None
        self._unsent: deque[_Token] = deque()
        self.count = 0

    def add(self, token: int, logprob: float, alternatives: Sequence[tuple[int, float]]) -> None:
        self.count += 1
        if not self._encoder.decode([token]) and self._vocabulary.is_special_token(token):
            return
        start = len(self._written)
        self._written += self._decoder.decode(self._bytes(token))
        has_loose_bytes = bool(self._decoder.getstate()[0])
        entry = self._entry(token, logprob) | {"top_logprobs": [self._entry(*one) for one in alternatives]}
        self._unsent.append(_Token(start, len(self._written) + has_loose_bytes, entry))

    def take(self, text: str) -> list[dict[str, Any]]:
        """The entries that `text` has gained since the last call. It is the whole text so far."""
        if not text:
            return []
        if self._text_at is None:
            self._text_at = max(0, self._written.rfind(text))
        entries = []
        while self._unsent and self._unsent[0].start < self._text_at + len(text):
            token = self._unsent.popleft()
            if token.end > self._text_at:
                entries.append(token.entry)
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._bytes(token)
        return {
            "token": spelt.decode(errors="replace"),
            "logprob": max(_LOWEST, logprob),
            "bytes": list(spelt),
        }

    def _bytes(self, token: int) -> bytes:
        """A head may be wider than the vocabulary."""
        return self._vocabulary.decode_bytes([token]) if token < self._vocabulary.vocab_size else b""

"""What is asked of the generator, and the answer as it grows."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from studio.config.chat import SamplingConfig
from studio.data.examples import Tools
from studio.engine.generate.constraints import Constraint
from studio.engine.text.encoder import Encoder
from studio.engine.text.replies import Reply, without_start_of
from studio.results.evaluation import Answer

UNFINISHED_CHARACTER = "\ufffd"
_PROMPT_END = 24  # tokens: enough to show whether a prompt has opened a thought


def greedy(max_tokens: int) -> SamplingConfig:
    return SamplingConfig(temperature=0, max_tokens=max_tokens)


@dataclass(frozen=True)
class Request:
    ids: Sequence[int]
    sampling: SamplingConfig
    tools: Tools = None
    constraint: Constraint | None = None
    stop: Sequence[str] = ()  # The text ends before the first of these. A thought may hold them.
    logprobs: int | None = None  # how many of the likeliest tokens to give beside each chosen one's
    reads_calls: bool = True  # Otherwise what looks like a call stays text.
    on_text: Callable[[str], None] | None = None
    on_thought: Callable[[str], None] | None = None


class Generation:
    """A request under way. The log-probabilities are the model's own, before any sampling setting or constraint."""

    def __init__(self, request: Request, encoder: Encoder, limit: int) -> None:
        self.request = request
        self.limit = limit  # of `ids`
        self.prompt = list(map(int, request.ids))
        self.ids: list[int] = []  # with the stop token, if it came
        self.logprobs: list[float] = []
        self.alternatives: list[list[tuple[int, float]]] = []
        self.cached_tokens = 0  # of the prompt, which were not computed again
        self.answer: Answer | None = None
        self.is_cancelled = False
        # Its own, so that an answer depends neither on its neighbours nor on torch's global generator.
        self.random = random.Random(request.sampling.seed)
        self._encoder = encoder
        self._prompt_end = self._spelt(self.prompt[-_PROMPT_END:])
        self._stops = [stop for stop in request.stop if stop]
        self._thoughts = _Stream(request.on_thought)
        self._texts = _Stream(request.on_text)
        self._written = ""
        self._last_piece = slice(0, 0)  # of `ids`: those that `_written` ends in

    @property
    def all_ids(self) -> list[int]:
        return self.prompt + self.ids

    def cancel(self) -> None:
        """From any thread. It ends in the generator's next step."""
        self.is_cancelled = True

    def add(self, token: int) -> None:
        request = self.request
        self.ids.append(token)
        if request.constraint:
            request.constraint.advance(token)
        is_watched = self._stops or request.on_text or request.on_thought
        if token in self._encoder.stop_ids or (is_watched and self._meets_stop()):
            self.end("stop")
        elif len(self.ids) >= self.limit:
            self.end("length")

    def end(self, ending: Literal["stop", "length", "cut"]) -> None:
        ids = self.ids[:-1] if self.ids and self.ids[-1] in self._encoder.stop_ids else self.ids
        thought, text, calls = self._read(self._spelt(ids), finished=True)
        text = self._before_stop(text)
        self.answer = Answer(text, len(ids), ending, thought, calls)
        self._thoughts.send(thought)
        self._texts.send(text)

    def _meets_stop(self) -> bool:
        """Otherwise it streams what is new, but for what may be the start of a stop string."""
        self._spell_new()
        thought, text, _ = self._read(self._written, finished=False)
        if self._before_stop(text) != text:
            return True
        self._thoughts.send(thought)
        self._texts.send(min([text, *(without_start_of(stop, text) for stop in self._stops)], key=len))
        return False

    def _spell_new(self) -> None:
        """After the piece before, since a token's spelling can depend on it. A character waits for all its bytes."""
        known = self._spelt(self.ids[self._last_piece])
        longer = self._spelt(self.ids[self._last_piece.start :])
        if len(longer) > len(known) and not longer.endswith(UNFINISHED_CHARACTER):
            self._written += longer[len(known) :]
            self._last_piece = slice(self._last_piece.stop, len(self.ids))

    def _before_stop(self, text: str) -> str:
        return min([text, *(text.partition(stop)[0] for stop in self._stops)], key=len)

    def _read(self, written: str, *, finished: bool) -> Reply:
        request = self.request
        return self._encoder.replies.read(
            self._prompt_end, written, request.tools, finished=finished, calls=request.reads_calls
        )

    def _spelt(self, ids: list[int]) -> str:
        return self._encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class _Stream:
    """Sends each new piece of a growing text."""

    def __init__(self, on_piece: Callable[[str], None] | None) -> None:
        self._on_piece = on_piece
        self._sent = 0

    def send(self, text: str) -> None:
        if self._on_piece and len(text) > self._sent:
            self._on_piece(text[self._sent :])
            self._sent = len(text)

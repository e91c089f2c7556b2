"""What an answer may be. A constraint follows one answer, a token at a time, and knows nothing of batches."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from studio.data.examples import Message, Tools
from studio.engine.text.encoder import Encoder
from studio.engine.text.jinja import ASK, REPLY

_THOUGHT = "Zq7thought"
_MARKER_TOKENS = 32  # enough to spell the end of a thought


class Constraint(Protocol):
    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        """`logits` [vocabulary], with minus infinity for each token that may not come next."""

    def advance(self, token: int) -> None:
        """Takes the token that was chosen. The last one is a stop token."""


C = TypeVar("C", bound=Constraint)


def only(tokens: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
    masked = torch.full_like(logits, -torch.inf)
    masked[list(tokens)] = logits[list(tokens)]
    return masked


def as_trained(
    encoder: Encoder, answer: str | Message, thought_end: str, tools: Tools = None
) -> tuple[str, str]:
    """The text before an answer, and all that training has the model write from there to the end of its turn.

    `thought_end` is the marker that closed a thought, with any more that its last token spelt. It is empty if the
    model did not think.
    """
    template = encoder.template
    message = {"role": "assistant", "content": answer} if isinstance(answer, str) else answer
    if not thought_end:
        return template.prompt([ASK], thinks=False), template.written(message, tools)
    closing = template.thoughts.closing.strip()
    turn = template.written({**message, "reasoning_content": _THOUGHT}, tools, thinks=True)
    return thought_end, turn.split(closing, 1)[-1].removeprefix(thought_end.removeprefix(closing))


def _thought_opening(encoder: Encoder) -> list[int]:
    template = encoder.template
    turn = template.written({**REPLY, "reasoning_content": _THOUGHT}, thinks=True)
    opening, found, _ = turn.partition(_THOUGHT)
    return encoder.continuation(template.prompt([ASK], thinks=True), opening.rstrip()) if found else []


class Held(Generic[C]):
    """Leaves a thought free, for up to `thought_tokens`, and holds the answer after it to a constraint.

    `start` makes that constraint, given the `thought_end` of `as_trained`.
    """

    def __init__(
        self, encoder: Encoder, prompt: Sequence[int], thought_tokens: int, start: Callable[[str], C]
    ) -> None:
        self._encoder = encoder
        self._form = encoder.template.thoughts
        self._thought_tokens = thought_tokens
        self._start = start
        is_thinking = bool(thought_tokens) and self._form.is_open(self._spelt(prompt))
        # What is left of the tokens that open a thought, for as long as the model may yet start one.
        self._opening = _thought_opening(encoder) if thought_tokens and not is_thinking else []
        self._closing: list[int] = []
        self.answer: C | None = None if is_thinking else start("")  # None while it thinks
        self.tokens: list[int] = []
        self.answer_at = 0  # where among `tokens` the answer starts
        self.bound = False  # whether the likeliest token was ever ruled out

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        likeliest = int(logits.argmax())
        masked = self.answer.mask(logits) if self.answer else self._mask_thought(logits, likeliest)
        if masked[likeliest].isneginf():
            if self._opening[:1] == [likeliest]:
                self.answer = None
                # Any other that was drawn would be neither thought nor answer.
                return only([likeliest], logits)
            self.bound = True
        return masked

    def advance(self, token: int) -> None:
        self.tokens.append(token)
        if self._opening == [token]:
            self.answer = None
        self._opening = self._opening[1:] if self._opening[:1] == [token] else []
        if self.answer:
            self.answer.advance(token)
            return
        del self._closing[:1]
        _, closing, beyond = self._spelt(self.tokens).partition(self._form.closing.strip())
        if closing:
            self.answer = self._start(closing + beyond)
            self.answer_at = len(self.tokens)

    def _mask_thought(self, logits: torch.Tensor, likeliest: int) -> torch.Tensor:
        """A thought that would leave no answer is closed for the model."""
        is_over = len(self.tokens) >= self._thought_tokens or likeliest in self._encoder.stop_ids
        if is_over and not self._opening and not self._closing:
            self._closing = self._encoder.continuation(".", self._form.closing)
        forced = self._opening or self._closing
        if forced:
            return only(forced[:1], logits)
        # A stop token can be drawn without being the likeliest.
        return logits.index_fill(0, torch.tensor(self._encoder.stop_ids, device=logits.device), -torch.inf)

    def _spelt(self, ids: Sequence[int]) -> str:
        last = list(map(int, ids[-_MARKER_TOKENS:]))
        return self._encoder.tokenizer.decode(last, clean_up_tokenization_spaces=False)

"""One answer under way. All but `abandon` belongs to the generator's thread."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from studio.engine.generate.generator import Generator
from studio.engine.generate.requests import Generation, Request
from studio.errors import StudioError
from studio.results.evaluation import Answer
from studio.serving.errors import ApiError, fault, stopping
from studio.serving.logprobs import TokenLog
from studio.serving.models import Question
from studio.serving.updates import Delta, Finished, Update

log = logging.getLogger(__name__)


class Choice:
    """It can be started again after its batch has failed, and then sends only what it has not sent before."""

    def __init__(self, question: Question, index: int, deliver: Callable[[Update], object]) -> None:
        self.side = question.model.side
        self.is_abandoned = False
        self.has_ended = False
        self._question = question
        self._index = index
        self._deliver = deliver
        self._thought = _Growing()
        self._text = _Growing()
        self._failure: ApiError | None = None

    def abandon(self) -> None:
        self.is_abandoned = True

    def start(self, generator: Generator) -> None:
        try:
            self._generation = generator.submit(self._request())
        except StudioError as error:
            self.fail(ApiError(str(error), "messages"))
        except Exception as error:
            log.exception("A request could not start")
            self.fail(fault(error))
        else:
            self._deliver(Delta(self._index))

    def follow(self) -> int:
        """Passes on what the last step wrote. Returns the answer's tokens if it has just been finished."""
        generation = self._generation
        self._failure = self._failure or self._constraint.failure
        if not self._failure and not self.is_abandoned:
            try:
                return self._publish(generation)
            except ApiError as error:
                self._failure = error
            except Exception as error:
                log.exception("An answer could not be read")
                self._failure = fault(error)
        generation.cancel()
        if generation.answer:  # Only now is its place free.
            self.fail(self._failure or stopping())
        return 0

    def fail(self, error: ApiError) -> None:
        self.has_ended = True
        self._deliver(error)

    def _request(self) -> Request:
        question = self._question
        request = question.request
        self._constraint = _Constraint(question)
        self._tokens = TokenLog(question.model.encoder) if request.logprobs else None
        self._thought.restart()
        self._text.restart()
        return Request(
            question.ids,
            question.sampling(self._index),
            tools=question.tools,
            constraint=self._constraint if self._constraint.parts else None,
            stop=request.stop,
            logprobs=request.top_logprobs if request.logprobs else None,
            reads_calls=bool(question.tools),
            # A token's place in the text is found as it is written.
            on_text=self._text.add if request.stream or request.logprobs else None,
            on_thought=self._thought.add if request.stream else None,
        )

    def _publish(self, generation: Generation) -> int:
        answer = generation.answer
        # Space at the end waits for more text: before a call, it is no part of the answer.
        text = answer.text if answer else self._text.written.rstrip()
        thought = answer.thought if answer else self._thought.written
        logprobs = []
        if self._tokens:
            for at in range(self._tokens.count, len(generation.ids)):
                alternatives = generation.alternatives[at] if self._question.request.top_logprobs else ()
                self._tokens.add(generation.ids[at], generation.logprobs[at], alternatives)
            logprobs = self._tokens.take(text)
        delta = Delta(self._index, self._thought.news(thought), self._text.news(text), logprobs)
        if delta.thought or delta.text:
            self._deliver(delta)
        if not answer:
            return 0
        finished = self._finished(generation, answer)
        self.has_ended = True
        self._deliver(finished)
        return finished.tokens

    def _finished(self, generation: Generation, answer: Answer) -> Finished:
        request = self._question.request
        if answer.ending == "cut":
            raise stopping()
        if request.tool_choice.requires_call and answer.ending == "stop" and not answer.calls:
            raise ApiError(
                "The model ended its answer without a call that can be read.", "tool_choice", status=500
            )
        calls = answer.calls if request.allows_several_calls else answer.calls[:1]
        return Finished(
            self._index,
            "length" if answer.ending == "length" else "tool_calls" if calls else "stop",
            answer.thought,
            answer.text,
            calls,
            tokens=len(generation.ids),
            thought_tokens=self._thought_tokens(generation.ids) if answer.thought else 0,
            cached_tokens=generation.cached_tokens,
        )

    def _thought_tokens(self, ids: list[int]) -> int:
        """Up to and with the marker that closes the thought."""
        encoder = self._question.model.encoder
        closing = encoder.template.thoughts.closing.strip()
        return bisect_left(
            range(len(ids)), True, key=lambda count: closing in encoder.tokenizer.decode(ids[:count])
        )


class _Growing:
    """A text that is sent as it grows."""

    def __init__(self) -> None:
        self.written = ""
        self._sent = ""
        self._promised = ""  # what was sent before the answer was started again

    def add(self, piece: str) -> None:
        self.written += piece

    def restart(self) -> None:
        self.written = ""
        self._promised = self._sent

    def news(self, text: str) -> str:
        if not self._promised.startswith(text[: len(self._promised)]):
            raise ApiError("The answer was interrupted, and could not be continued. Try again.", status=503)
        piece = text[len(self._sent) :]
        self._sent += piece
        return piece


class _Constraint:
    """A request's penalties and grammar. They run inside a step, which their failure must not take from the others."""

    def __init__(self, question: Question) -> None:
        self._held = question.held()
        self._param = "tools" if question.tools else "response_format"
        self._raised: ApiError | None = None
        self.parts = [part for part in (question.penalties(), self._held) if part]

    @property
    def failure(self) -> ApiError | None:
        if self._held and self._held.answer and (reason := self._held.answer.failure):
            return ApiError(f"The answer could not be held to the schema: {reason}", self._param)
        return self._raised

    def mask(self, logits: Any) -> Any:
        try:
            for part in self.parts:
                logits = part.mask(logits)
        except Exception as error:
            self._give_up(error)
        return logits

    def advance(self, token: int) -> None:
        try:
            for part in self.parts:
                part.advance(token)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.parts = []
        if isinstance(error, StudioError):
            self._raised = ApiError(error.cause, self._param)
        else:
            log.error("A constraint failed", exc_info=error)
            self._raised = fault(error)

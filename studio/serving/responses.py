"""A completion in the API's own form: whole, or as the chunks of a stream."""

import json
import secrets
import string
import time
from collections.abc import Iterator, Sequence
from typing import Any

from studio.results.evaluation import Call
from studio.serving.updates import Delta, Finished

Json = dict[str, Any]
DONE = "data: [DONE]\n\n"
_CALL_ID_LENGTH = 9  # Mistral's templates insist on nine letters and digits.


class Completion:
    """Gathers the updates of a request's choices."""

    def __init__(self, model: str, prompt_tokens: int, *, logprobs: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self._has_logprobs = logprobs
        self._begun: set[int] = set()

    def whole(self, updates: Sequence[Delta | Finished]) -> Json:
        deltas: dict[int, list[Delta]] = {update.index: [] for update in updates}
        for update in updates:
            if isinstance(update, Delta):
                deltas[update.index].append(update)
        ends = sorted((one for one in updates if isinstance(one, Finished)), key=lambda end: end.index)
        choices = [self._choice(deltas[end.index], end) for end in ends]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage(ends)}

    def chunks(self, update: Delta | Finished) -> Iterator[Json]:
        index = update.index
        if index not in self._begun:
            self._begun.add(index)
            yield self._chunk(index, {"role": "assistant", "content": ""})
        if isinstance(update, Finished):
            for number, call in enumerate(update.calls):
                yield self._chunk(index, {"tool_calls": [{"index": number} | _call(call)]})
            yield self._chunk(index, {}, finish_reason=update.reason)
            return
        if update.thought:
            yield self._chunk(index, {"reasoning_content": update.thought})
        if update.text:
            yield self._chunk(index, {"content": update.text}, logprobs=self._logprobs([update]))

    def usage_chunk(self, ends: Sequence[Finished]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": [], "usage": self._usage(ends)}

    def _choice(self, deltas: Sequence[Delta], end: Finished) -> Json:
        message: Json = {"role": "assistant", "content": end.text, "refusal": None}
        if end.thought:
            message["reasoning_content"] = end.thought
        if end.calls:
            message |= {"content": end.text or None, "tool_calls": list(map(_call, end.calls))}
        logprobs = self._logprobs(deltas)
        return {"index": end.index, "message": message, "logprobs": logprobs, "finish_reason": end.reason}

    def _chunk(self, index: int, delta: Json, **others: Any) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | others
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json | None:
        if not self._has_logprobs:
            return None
        return {"content": [entry for delta in deltas for entry in delta.logprobs], "refusal": None}

    def _usage(self, ends: Sequence[Finished]) -> Json:
        written = sum(end.tokens for end in ends)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": min(end.cached_tokens for end in ends)},
            "completion_tokens_details": {"reasoning_tokens": sum(end.thought_tokens for end in ends)},
        }


def event(data: Json) -> str:
    """One server-sent event. It is ASCII, since some clients also end a line at U+2028."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def _call(call: Call) -> Json:
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": name, "type": "function", "function": {"name": call.name, "arguments": arguments}}

"""What a recipe asks of a teacher, and what comes back."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from studio.data.examples import Message
from studio.results.documents import TeacherRecord
from studio.results.task import Task

_BYTES_PER_TOKEN = 3  # English has about 4, and other scripts fewer.
_MARKUP_TOKENS = 6  # around each message


@dataclass(frozen=True, eq=False)
class Query:
    messages: list[Message]
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    task: Task = Task()  # noqa: RUF009 (frozen) It holds the reply to its labels or schema.
    thought_tokens: int = 0  # on top of `max_tokens`

    @cached_property
    def digest(self) -> str:
        asked = [self.messages, self.max_tokens, self.temperature, self.seed, self.thought_tokens]
        return hashlib.sha256(json.dumps([*asked, self.task.labels, self.task.schema]).encode()).hexdigest()[
            :32
        ]

    @cached_property
    def tokens_sent(self) -> int:
        """An estimate, since the tokenizer behind an API is not known."""
        return sum(estimated_tokens(message["content"]) + _MARKUP_TOKENS for message in self.messages)

    @property
    def most_tokens_received(self) -> int:
        return self.max_tokens + self.thought_tokens


@dataclass(frozen=True)
class Reply:
    text: str = ""  # without any thought
    is_whole: bool = False  # whether the teacher ended it itself
    tokens: int = 0  # sent and received
    seconds: float = 0.0  # its share of the wall time
    refusal: str = ""  # why the teacher could not take the query


class Teacher(Protocol):
    name: str
    identity: str  # Replies are kept under it.

    def open(self) -> None:
        """Gets ready to reply, if it is not yet."""

    def replies(self, queries: Iterable[Query]) -> Iterator[tuple[Query, Reply]]:
        """Takes queries as it has room, and yields each reply as it comes. Cancelling raises."""

    def record(self) -> TeacherRecord: ...

    def close(self) -> None: ...


def estimated_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)


def few_shot(
    instruction: str, examples: Sequence[tuple[str, str]], turns: Sequence[Message]
) -> list[Message]:
    """What all queries share comes first, so that a teacher computes it once."""
    if turns[0]["role"] == "system":
        instruction = f"{instruction}\n\n{turns[0]['content']}".strip()
        turns = turns[1:]
    messages = [{"role": "system", "content": instruction}] if instruction else []
    for prompt, answer in examples:
        messages += [user(prompt), {"role": "assistant", "content": answer}]
    return [*messages, *turns]


def user(text: str) -> Message:
    return {"role": "user", "content": text}

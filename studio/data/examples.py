"""The three kinds of example. Messages are OpenAI-style dicts whose `content` is always a string."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Conversation:
    """Every assistant turn is an answer to learn, except those with `"weight": 0`."""

    messages: list[Message]
    tools: Tools = None


@dataclass(frozen=True)
class Pair:
    """A better and a worse way to go on from `prompt`. Each starts with an assistant turn."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: Tools = None


@dataclass(frozen=True)
class Document:
    """Plain text. A long file arrives in passages, of which the first `opens` and the last `closes` it."""

    text: str
    opens: bool = True
    closes: bool = True


Example = Conversation | Pair | Document


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def conversations(example: Conversation | Pair) -> list[list[Message]]:
    """The whole chat or, of a pair, the chosen one and the rejected one. Nothing in a pair's prompt is an answer."""
    if isinstance(example, Conversation):
        return [example.messages]
    prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in example.prompt]
    return [prompt + example.chosen, prompt + example.rejected]


def to_record(example: Example) -> dict[str, Any]:
    """The example as JSON, without the fields that have their default."""
    return {key: value for key, value in vars(example).items() if value is not None and value is not True}


def from_record(record: dict[str, Any]) -> Example:
    if "messages" in record:
        return Conversation(**record)
    return Pair(**record) if "chosen" in record else Document(**record)

"""The reasoning before an answer, which data holds in `reasoning_content` or between tags in the text."""

import re
from collections.abc import Iterable

from studio.data.examples import Message, is_answer

# How a thought is opened and closed inside a text. The first is written for a model with no form of its own.
TAGS = (
    ("<think>\n", "\n</think>\n\n"),
    ("<thinking>\n", "\n</thinking>\n\n"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "\n<channel|>"),
)
# Text that was generated after a prompt ending in <think> has only the closing tag.
_CLOSED_ONLY = re.compile(r"\n</think>|</think>\n")


def split_thought(message: Message) -> tuple[str, str]:
    """An assistant message's thought, which may be empty, and its text without it."""
    inline, text = _split_tags(message.get("content") or "")
    thoughts = [(message.get("reasoning_content") or "").strip(), inline.strip()]
    return "\n\n".join(dict.fromkeys(filter(None, thoughts))), text


def has_thought(messages: Iterable[Message]) -> bool:
    return any(split_thought(message)[0] for message in messages if is_answer(message))


def _split_tags(text: str) -> tuple[str, str]:
    start = text.lstrip()
    for opening, closing in TAGS:
        if start.startswith(opening.strip()) and closing.strip() in start:
            thought, _, rest = start.removeprefix(opening.strip()).partition(closing.strip())
            return thought, rest.lstrip("\n")
    closed = _CLOSED_ONLY.search(text)
    if closed and "<think>" not in text[: closed.start()]:
        return text[: closed.start()], text[closed.end() :].lstrip("\n")
    return "", text

"""Turns an example into something to ask a model, with the answer that is expected."""

from dataclasses import dataclass
from typing import Any

from studio.data.examples import Conversation, Document, is_answer
from studio.engine.text.corpus import Examples
from studio.engine.text.encoder import Encoder

OPENING_TOKENS = 24  # Plain text is asked about by its opening, which the model continues.


@dataclass(frozen=True)
class Question:
    ids: list[int]
    prompt: str
    expected: str = ""
    expected_tokens: int = 0


def from_text(encoder: Encoder, prompt: str, *, is_text: bool) -> Question:
    messages = [{"role": "user", "content": prompt}]
    ids = encoder.tokenizer(prompt).input_ids if is_text else encoder.prompt_ids(messages)
    return Question(ids, prompt)


def from_example(examples: Examples, index: int) -> Question | None:
    """Asks for the example's last answer. None if nothing comes before it, or more than the length limit."""
    example = examples.example(index)
    encoder = examples.encoder
    if isinstance(example, Document):
        ids = examples[index][0].ids.tolist()
        cut = min(OPENING_TOKENS, len(ids) // 2)
        rest = ids[cut : cut + OPENING_TOKENS]
        return (
            Question(ids[:cut], encoder.decode(ids[:cut]), encoder.decode(rest), len(rest)) if cut else None
        )
    messages = example.messages if isinstance(example, Conversation) else [*example.prompt, *example.chosen]
    last = max((place for place, message in enumerate(messages) if is_answer(message)), default=0)
    prompt_ids = encoder.prompt_ids(messages[:last], example.tools) if last else []
    if not 0 < len(prompt_ids) < encoder.max_length:
        return None
    expected = _words(messages[last])
    return Question(
        prompt_ids,
        _words(messages[last - 1]),
        expected,
        len(encoder.tokenizer(expected, add_special_tokens=False).input_ids),
    )


def _words(message: dict[str, Any]) -> str:
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    lines = [message.get("content"), *(f"{call.get('name')}({call.get('arguments')})" for call in calls)]
    return "\n".join(line for line in lines if line)

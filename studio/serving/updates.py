"""What the web server hears of a choice: any number of `Delta`, and then one `Finished` or one `ApiError`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from studio.results.evaluation import Call
from studio.serving.errors import ApiError


@dataclass(frozen=True)
class Delta:
    index: int  # of the choice
    thought: str = ""
    text: str = ""
    logprobs: Sequence[dict[str, Any]] = ()  # of the tokens of `text`


@dataclass(frozen=True)
class Finished:
    index: int
    reason: Literal["stop", "length", "tool_calls"]
    thought: str
    text: str
    calls: Sequence[Call]
    tokens: int
    thought_tokens: int  # among `tokens`
    cached_tokens: int  # of the prompt


Update = Delta | Finished | ApiError

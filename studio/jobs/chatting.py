"""Conversation with one model, or with two that are given the same messages."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from studio.config.chat import ChatConfig, SamplingConfig
from studio.engine import hardware
from studio.engine.generate.answers import generate
from studio.engine.model.pool import Lineup, needing_memory, trained_bits
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import load_tokenizer
from studio.errors import StudioError
from studio.events import Monitor, Text
from studio.models import resolve
from studio.results.evaluation import Answer

MAX_CHARACTERS = 4_000_000  # about a million tokens: more than a local model holds
_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python holds the bytes of an argument that is not UTF-8


class Chat:
    """Holds the models until `close`, or the end of a `with` block. The caller keeps the conversation."""

    def __init__(self, config: ChatConfig, monitor: Monitor | None = None) -> None:
        monitor = monitor or Monitor()
        self.config = config
        device = hardware.pick_device(config.device)
        sources = [resolve(name, monitor) for name in config.sources]
        trust = config.trust_remote_code
        self._encoders = [Encoder(load_tokenizer(s, trust_remote_code=trust), sys.maxsize) for s in sources]
        bits = min(map(trained_bits, sources)) if config.base_bits == "auto" else config.base_bits
        self._lineup: Lineup | None = Lineup(sources, device, monitor, bits=bits, trust_remote_code=trust)

    def reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: SamplingConfig | None = None,
        monitor: Monitor | None = None,
    ) -> tuple[Answer, ...]:
        """An answer from each source in turn, streamed as `Text`. Cancelling returns what has been said."""
        monitor = monitor or Monitor()
        if not self._lineup:
            raise StudioError("This chat is closed.", "Open a new one.")
        if not messages:
            raise StudioError("There is no message to answer.", "Give at least one.")
        if sum(len(str(message.get("content"))) for message in messages) > MAX_CHARACTERS:
            raise StudioError(f"The conversation is over {MAX_CHARACTERS:,} characters.", "Shorten it.")
        if any(_UNDECODED.search(str(message.get("content"))) for message in messages):
            raise StudioError("A message is not valid text.", "Give it as UTF-8.")
        conversation, sampling = [dict(message) for message in messages], sampling or SamplingConfig()
        answers: list[Answer] = []
        for side, encoder in enumerate(self._encoders):
            if monitor.cancelled:
                answers.append(Answer("", 0, "cut"))
                continue
            prompts, send = [encoder.prompt_ids(conversation)], partial(_send, monitor, side)
            with (
                self._lineup.using(side) as model,
                needing_memory("answer", "Start a new chat, or use 4 bits."),
            ):
                answers += generate(model, encoder, prompts, sampling, monitor, on_text=send)
        return tuple(answers)

    def close(self) -> None:
        self._lineup = None
        hardware.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _send(monitor: Monitor, side: int, text: str) -> None:
    monitor.emit(Text(text, side))

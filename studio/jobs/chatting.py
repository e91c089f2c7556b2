"""Conversation with one model, or with two that are given the same messages."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from studio.config.chat import ChatConfig, SamplingConfig
from studio.data.messages.toolbox import checked_tools
from studio.engine import hardware
from studio.engine.generate.loaded import Generators
from studio.engine.generate.requests import Request
from studio.engine.text.asking import can_think, prompt_for, with_system, with_temperature
from studio.errors import StudioError
from studio.events import Monitor, Text, Thought
from studio.models.lineage import short_name
from studio.models.lookup import resolve
from studio.models.trained import with_bits
from studio.results.evaluation import Answer

MAX_CHARACTERS = 4_000_000  # about a million tokens: more than a local model holds
_UNDECODED = re.compile("[\ud800-\udfff]")  # how Python holds the bytes of an argument that is not UTF-8


class Chat:
    """Holds the models until `close`, or the end of a `with` block. The caller keeps the conversation."""

    def __init__(self, config: ChatConfig, monitor: Monitor | None = None) -> None:
        monitor = monitor or Monitor()
        self.config = config
        device = hardware.pick_device(config.device)
        found = [resolve(name, monitor, trust=config.trust_remote_code) for name in config.sources]
        self._models = found
        self.system_prompt = found[0].system_prompt
        self._generators: Generators | None = Generators(with_bits(found, config.base_bits), device, monitor)

    def reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: SamplingConfig | None = None,
        monitor: Monitor | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> tuple[Answer, ...]:
        """An answer from each source in turn, streamed as `Thought` and `Text`.

        The first source's training decides the system prompt and the temperature, unless they are given. An empty
        system message stands for none. Cancelling returns what has been said.
        """
        monitor = monitor or Monitor()
        if not self._generators:
            raise StudioError("This chat is closed.", "Open a new one.")
        if not messages:
            raise StudioError("There is no message to answer.", "Give at least one.")
        if sum(len(str(message.get("content"))) for message in messages) > MAX_CHARACTERS:
            raise StudioError(f"The conversation is over {MAX_CHARACTERS:,} characters.", "Shorten it.")
        if any(_UNDECODED.search(str(message.get("content"))) for message in messages):
            raise StudioError("A message is not valid text.", "Give it as UTF-8.")
        conversation = with_system([dict(message) for message in messages], self.system_prompt)
        offered = checked_tools(list(tools or ()))
        sampling = with_temperature(self._models[0], sampling or SamplingConfig())
        answers: list[Answer] = []
        for side, encoder in enumerate(self._generators.encoders):
            if monitor.cancelled:
                answers.append(Answer("", 0, "cut"))
                continue
            model = self._models[side]
            if sampling.thinking == "on" and not can_think(model, encoder):
                monitor.warn(
                    f"{short_name(model.name)} has no form for thoughts, and was not trained on any."
                )
            request = Request(
                prompt_for(model, encoder, conversation, offered, sampling.thinking),
                sampling,
                offered,
                on_text=partial(_send, monitor, Text, side),
                on_thought=partial(_send, monitor, Thought, side),
            )
            with (
                self._generators.using(side) as generator,
                hardware.needing_memory("answer", "Start a new chat, or use 4 bits."),
            ):
                generator.monitor = monitor
                answers.append(generator.answer(request))
        return tuple(answers)

    def close(self) -> None:
        self._generators = None
        hardware.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _send(monitor: Monitor, kind: type[Text | Thought], side: int, text: str) -> None:
    monitor.emit(kind(text, side))

"""Conversation with one model, or with two that are given the same messages."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from studio.config.chat import ChatConfig, SamplingConfig
from studio.config.data import Thinking
from studio.data.examples import Message, Tools
from studio.data.messages.toolbox import checked_tools
from studio.engine import hardware
from studio.engine.generate.loaded import Generators
from studio.engine.generate.requests import Request
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor, Text, Thought
from studio.models.lineage import short_name
from studio.models.lookup import resolve
from studio.models.trained import TrainedModel, with_bits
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
        conversation = _with_system([dict(message) for message in messages], self.system_prompt)
        offered = checked_tools(list(tools or ()))
        sampling = sampling or SamplingConfig()
        if self._models[0].is_greedy and "temperature" not in sampling.model_fields_set:
            sampling = sampling.changed({"temperature": 0})
        answers: list[Answer] = []
        for side, encoder in enumerate(self._generators.encoders):
            if monitor.cancelled:
                answers.append(Answer("", 0, "cut"))
                continue
            prompt = _prompt(self._models[side], encoder, conversation, offered, sampling.thinking, monitor)
            request = Request(
                prompt,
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


def _with_system(messages: list[Message], default: str | None) -> list[Message]:
    if messages[0].get("role") == "system":
        return messages if messages[0].get("content") else messages[1:]
    return [{"role": "system", "content": default}, *messages] if default else messages


def _prompt(
    model: TrainedModel,
    encoder: Encoder,
    messages: list[Message],
    tools: Tools,
    setting: Thinking,
    monitor: Monitor,
) -> list[int]:
    template = encoder.template
    thinks = model.thinks if setting == "auto" else setting == "on"
    can_think = template.thoughts.is_own or model.thinks is True
    if setting == "on" and not can_think:
        monitor.warn(f"{short_name(model.name)} has no form for thoughts, and was not trained on any.")
    return encoder.prompt_ids(messages, tools, thinks, hush=setting == "off" and can_think)


def _send(monitor: Monitor, kind: type[Text | Thought], side: int, text: str) -> None:
    monitor.emit(kind(text, side))

"""Runs a tokenizer's chat template, and finds by trial how it takes text and how its thinking is switched."""

import re
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from studio.data.examples import Message, Tools
from studio.data.rows import BadRow, Fault

MARK = "Zq7probe"
ASK: Message = {"role": "user", "content": "Hello"}
REPLY: Message = {"role": "assistant", "content": MARK}
_OWN_DEFAULT = re.compile(r"\A\{# Thinking as in training #\}.*?\{% endif %\}")


class Switch(NamedTuple):
    """A template's variable for thinking, and its two values."""

    name: str
    on: bool | str
    off: bool | str


_SWITCHES = (
    Switch("enable_thinking", True, False),
    Switch("thinking", True, False),
    Switch("reasoning_effort", "high", "none"),
)


class Jinja:
    """In each method, `thinks` sets the template's switch if it has one, and None leaves its default."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.switch: Switch | None = None
        self._wants_parts = False
        if MARK not in self.attempt([ASK, REPLY]):  # Some templates for images read only lists of parts.
            self._wants_parts = MARK in self.attempt([_in_parts(ASK), _in_parts(REPLY)])
        self.switch = next(filter(self._obeys, _SWITCHES), None)

    def render(
        self, messages: list[Message], tools: Tools = None, thinks: bool | None = None, prompt: bool = False
    ) -> str:
        variables = {}
        if self.switch and thinks is not None:
            variables[self.switch.name] = self.switch.on if thinks else self.switch.off
        return self._run(messages, tools, prompt, variables)

    def attempt(
        self, messages: list[Message], tools: Tools = None, thinks: bool | None = None, prompt: bool = False
    ) -> str:
        """The text, or nothing if the template refuses."""
        try:
            return self.render(messages, tools, thinks, prompt)
        except BadRow:
            return ""

    def is_default(self, thinks: bool) -> bool:
        return self.attempt([ASK], None, thinks, prompt=True) == self.attempt([ASK], prompt=True)

    def set_default(self, thinks: bool) -> None:
        """Changes the tokenizer's template, so that a program that sets no switch gets this one."""
        if not self.switch or self.is_default(thinks):
            return
        name = self.switch.name
        value = self.switch.on if thinks else self.switch.off
        literal = repr(value) if isinstance(value, str) else str(value).lower()
        setter = f"{{% if {name} is not defined %}}{{% set {name} = {literal} %}}{{% endif %}}"

        def changed(source: str) -> str:
            return "{# Thinking as in training #}" + setter + _OWN_DEFAULT.sub("", source)

        sources = self._tokenizer.chat_template
        self._tokenizer.chat_template = (
            {use: changed(source) for use, source in sources.items()}
            if isinstance(sources, dict)
            else changed(sources)
        )

    def _run(
        self, messages: list[Message], tools: Tools, prompt: bool, variables: dict[str, bool | str]
    ) -> str:
        if self._wants_parts:
            messages = list(map(_in_parts, messages))
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRow(f"The model's chat template fails: {error!s:.200}", Fault.TEMPLATE) from None

    def _obeys(self, switch: Switch) -> bool:
        try:
            on, off = (self._run([ASK], None, True, {switch.name: value}) for value in switch[1:])
        except BadRow:
            return False
        # A scale of efforts is no switch: it has a default between the two, or no place for "none".
        spelt = not isinstance(switch.off, str) or switch.off in off
        return on != off and spelt and self.attempt([ASK], prompt=True) in (on, off)


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return (
        {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
    )

"""Conversations to text through the model's chat template, with the answers marked by position.

An answer is whatever the template adds to the prompt that chat would send for it. That holds for any
template, with no list of model families. What a template can express is found by trying it.
"""

import json
import os
import re
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from studio.data.examples import Message, Tools, is_answer
from studio.data.rows import MAX_ROW_CHARS, BadRow, Fault
from studio.errors import StudioError

_MARK = "Zq7probe"
_ASK: Message = {"role": "user", "content": "Hello"}
_REPLY: Message = {"role": "assistant", "content": _MARK}


class Span(NamedTuple):
    text: str
    trained: bool


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.added = any_of([token for token in tokenizer.get_added_vocab() if token.strip()])
        try:
            finished = self._render([_ASK, _REPLY])
        except BadRow as error:
            raise StudioError(error.reason, "Use another model or tokenizer.", field="model") from None
        ending = finished.rpartition(_MARK)[2] if _MARK in finished else ""
        following = self._try([_ASK, _REPLY, _ASK]).rpartition(_MARK)[2]
        if closers := list(self.added.finditer(ending)):
            # A second token belongs to the turn if every turn has it, and not only the last of a chat.
            closer = closers[-1 if following.startswith(ending) else 0]
            self.end_of_turn = closer[0]
            self._missing = ""
            self._trailer = ending[closer.end() :]
        else:  # The turn is ended by the next speaker's token, as in GLM, or by nothing.
            opener = self.added.match(following.removeprefix(ending))
            self.end_of_turn = opener[0] if opener else tokenizer.eos_token
            self._missing = self.end_of_turn
            self._trailer = ""
        self.has_system = _MARK in self._try([{"role": "system", "content": _MARK}, _ASK], prompt=True)
        self.has_tools, self.end_of_call = self._try_tools()

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """The text that asks the model for the next answer."""
        return self._render(*self._adapt(messages, tools), prompt=True)

    def sequences(self, messages: list[Message], tools: Tools = None) -> list[list[Span]]:
        """The texts to train on, each ending with an answer.

        Usually there is one. A template that rewrites earlier turns, as Qwen3's does, gives one for each
        rewrite, so that every answer is learned after exactly the text that precedes it in a chat.
        """
        messages, tools = self._adapt(messages, tools)
        sequences: list[list[Span]] = []
        so_far = ""
        earlier = 0
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            prompt = self._render(messages[:index], tools, prompt=True)
            answer = self._answer(prompt, messages[:index], message, tools)
            if not (sequences and prompt.startswith(so_far)):
                sequences.append([])
                so_far, earlier = "", earlier + len(so_far)
                if earlier > MAX_ROW_CHARS:
                    raise BadRow(
                        "The template repeats the history for each answer, past the limit on a row's size.",
                        Fault.TEMPLATE,
                    )
            sequences[-1] += [Span(prompt[len(so_far) :], False), Span(answer, True)]
            so_far = prompt + answer
        return sequences

    def _answer(self, prompt: str, before: list[Message], message: Message, tools: Tools) -> str:
        finished = self._render([*before, message], tools)
        if finished.startswith(prompt):
            answer = finished[len(prompt) :]
        else:  # The prompt holds something that the finished turn lacks: find where a known answer starts.
            head = self._render([*before, _REPLY], tools).rpartition(_MARK)[0]
            answer = finished[len(os.path.commonprefix([head, finished])) :]  # noqa: RUF071
        if prompt.rstrip().endswith("<think>") and "</think>" not in answer:
            # The prompt opens a thought, and the template drops it from finished turns.
            thought, closed, _ = message["content"].rpartition("</think>")
            thought = thought.removeprefix("<think>") if closed else message.get("reasoning_content", "")
            answer = f"{thought.strip()}\n</think>{answer}"
        answer = answer.removesuffix(self._trailer)
        return answer if message.get("tool_calls") and self.end_of_call else answer + self._missing

    def _render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRow(f"The model's chat template fails: {error!s:.200}", Fault.TEMPLATE) from None

    def _try(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        try:
            return self._render(messages, tools, prompt)
        except BadRow:
            return ""

    def _try_tools(self) -> tuple[bool, str]:
        """Whether tools, calls and results all reach the text, and the token after a call, if it has its own."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
        function = {"name": "find", "description": f"{_MARK}1", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "find", "arguments": {"x": f"{_MARK}2"}},
        }
        chat = [_ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]
        result = {"role": "tool", "tool_call_id": call["id"], "name": "find", "content": f"{_MARK}3"}
        text = self._try([*chat, result], tools, prompt=True)
        if not all(f"{_MARK}{number}" in text for number in (1, 2, 3)):
            return False, ""
        if self._missing:
            return True, ""
        ending = self._try(chat, tools).removesuffix(self._trailer).rpartition(f"{_MARK}2")[2]
        last = self.added.findall(ending)[-1:]
        return True, last[0] if last and ending.endswith(last[0]) else ""

    def _adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Rewrites what the template would refuse, or drop in silence, as text that it keeps."""
        if not self.has_tools and uses_tools(messages, tools):
            messages = _tools_as_text(messages, tools)
            tools = None
        if not self.has_system and any(message["role"] == "system" for message in messages):
            messages = _joined([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])
        return messages, tools


def any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def uses_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def _tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    def tagged(tag: str, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"<{tag}>\n{text}\n</{tag}>"

    plain = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": tagged("tool_response", message["content"])}
        elif "tool_calls" in message:
            calls = [tagged("tool_call", call["function"]) for call in message["tool_calls"]]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = "\n".join(filter(None, [message.get("content"), *calls]))
        plain.append(message)
    if tools:
        listed = tagged("tools", [tool.get("function", tool) for tool in tools])
        offer = {"role": "system", "content": f"You can call these tools:\n{listed}"}
        plain.insert(int(plain[0]["role"] == "system"), offer)
    return _joined(plain)


def _joined(messages: list[Message]) -> list[Message]:
    """Makes one turn of neighbouring system or user turns, since many templates insist on alternation."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] != "assistant":
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined

"""Tools, calls and results in a conversation, put so that any template keeps them."""

import json
from typing import Any

from studio.data.examples import Message, Tools
from studio.engine.text.jinja import MARK


def call_to(name: str, arguments: dict[str, Any], number: int = 1) -> dict[str, Any]:
    # Mistral's templates insist on an id of nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "X"}},
    "required": ["x"],
}
PROBE_TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "find", "description": f"{MARK}1", "parameters": _PARAMETERS}}
]
PROBE_CALL = calling(call_to("find", {"x": f"{MARK}2"}))
PROBE_RESULT: Message = {"role": "tool", "tool_call_id": "call00001", "name": "find", "content": f"{MARK}3"}


def uses_tools(messages: list[Message], tools: Tools) -> bool:
    return bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)


def linked(messages: list[Message]) -> list[Message]:
    """Gives each call an id, and each result its call's id and name: templates find one by the other."""
    result = []
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [{"id": f"call{count + n:05}", **call} for n, call in enumerate(calls, 1)]
            count += len(calls)
            message = {**message, "tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            same_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            same_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (same_id or same_name or waiting)[0]
            waiting.remove(call)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        result.append(message)
    return result


def as_text(messages: list[Message], tools: Tools) -> list[Message]:
    """For a template that has no place for tools."""

    def tagged(tag: str, value: object) -> str:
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
    return joined(plain)


def joined(messages: list[Message]) -> list[Message]:
    """Makes one turn of neighbouring system or user turns, since many templates insist on alternation."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"] and message["role"] in ("system", "user"):
            turns[-1] = {**turns[-1], "content": f"{turns[-1]['content']}\n\n{message['content']}"}
        else:
            turns.append(message)
    return turns

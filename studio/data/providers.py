"""Anthropic's and OpenRouter's spellings of thoughts, calls, results and tools, turned into OpenAI's."""

from typing import Any

from studio.data.examples import Tools

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LIFTED = ("thinking", "redacted_thinking", "tool_use", "tool_result")


def openai_turns(turns: Any) -> Any:
    """What is malformed is passed on, for `read_messages` to say why."""
    if not isinstance(turns, list):
        return turns
    return [one for turn in turns for one in (_turns(turn) if isinstance(turn, dict) else [turn])]


def openai_tools(tools: Tools) -> Tools:
    def renamed(function: Any) -> Any:
        if not isinstance(function, dict) or "parameters" in function:
            return function
        return {"parameters" if key == "input_schema" else key: value for key, value in function.items()}

    return tools and [{**tool, "function": renamed(tool["function"])} for tool in tools]


def _turns(turn: dict[str, Any]) -> list[dict[str, Any]]:
    details = turn.get("reasoning_details")
    if details and not any(map(turn.get, _THOUGHT_FIELDS)):
        texts = _parts(details, "reasoning.text") or _parts(details, "reasoning.summary")
        turn = _with_thought(turn, [part.get("text") or part.get("summary") for part in texts])
    content = turn.get("content")
    if not isinstance(content, list) or not _parts(content, *_LIFTED):
        return [turn]
    rest = [part for part in content if not _parts([part], *_LIFTED)]
    turn = _with_thought(turn, [part.get("thinking") for part in _parts(content, "thinking")])
    turn = {**turn, "content": rest}
    if uses := _parts(content, "tool_use"):
        turn["tool_calls"] = [{**use, "arguments": use.get("input")} for use in uses]
    results = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content")}
        for part in _parts(content, "tool_result")
    ]
    return results if results and not rest else [*results, turn]


def _parts(parts: Any, *types: str) -> list[dict[str, Any]]:
    if not isinstance(parts, list):
        return []
    return [part for part in parts if isinstance(part, dict) and part.get("type") in types]


def _with_thought(turn: dict[str, Any], thoughts: list[Any]) -> dict[str, Any]:
    # Mistral's thought is itself a list of parts.
    texts = [
        thought
        if isinstance(thought, str)
        else "".join(str(p.get("text", "")) for p in _parts(thought, "text"))
        for thought in thoughts
    ]
    return {**turn, "reasoning_content": "\n\n".join(filter(None, texts))} if any(texts) else turn

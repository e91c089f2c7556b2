"""The body of a request for a chat completion. What would change the answer is either here or refused."""

import difflib
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from studio.data.examples import Message
from studio.serving.errors import ApiError

MAX_BODY_BYTES = 4 * 2**20  # about a million tokens: more than a local model holds
MAX_SCHEMA_CHARACTERS = 2**18
MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_CHOICES = 128
MAX_STOPS = 16
MAX_BIASES = 1024

# These change what OpenAI bills or keeps, or how soon it answers, and not what it answers.
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_SUCCESSORS = {"functions": "tools", "function_call": "tool_choice"}


def _items(most: int, least: int = 0) -> Any:
    return Field(min_length=least, max_length=most, fail_fast=True)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """A null asks for the default."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class _Echo(_Object):
    """Part of an earlier answer. Clients send it back with fields of their own."""

    model_config = ConfigDict(extra="ignore")


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError('only text is supported, in parts such as {"type": "text", "text": "Hello"}')
        texts.append(part[kind])
    return "\n".join(texts)


def _parsed_arguments(arguments: Any) -> Any:
    return (
        from_json(arguments.strip() or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments
    )


def _bounded(schema: Any) -> Any:
    if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
    return schema


class CalledFunction(_Echo):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed_arguments)] = {}


class ToolCall(_Echo):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Turn(_Echo):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined_parts)] = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[ToolCall], _items(MAX_TOOLS)] = []
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _all_understood(cls, values: Any) -> Any:
        for key in ("audio", "function_call", "prefix", "partial"):
            if isinstance(values, dict) and values.get(key):
                raise ValueError(f"`{key}` is not supported")
        return values

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no `content`")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only the assistant makes `tool_calls`")
        return self

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        given = {key for key in ("name", "reasoning_content", "tool_call_id") if getattr(self, key)}
        message = {"role": role, "content": self.content or self.refusal} | self.model_dump(include=given)
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        return message


class Function(_Object):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class ToolChoice(_Object):
    """Any of the API's spellings. Without `names`, every tool is allowed."""

    mode: Literal["none", "auto", "required", "named"]
    names: list[str] | None = None

    @property
    def requires_call(self) -> bool:
        return self.mode in ("required", "named")

    @classmethod
    def read(cls, given: Any) -> "ToolChoice":
        match given:
            case "none" | "auto" | "required":
                return cls(mode=given)
            case {"type": "function", "function": {"name": str(name)}}:
                return cls(mode="named", names=[name])
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools},
            }:
                return cls(mode=mode, names=[name for tool in tools for name in cls.read(tool).names or ()])
        raise ValueError('use "none", "auto", "required" or {"type": "function", "function": {"name": …}}')


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    schema_: Annotated[dict[str, Any], BeforeValidator(_bounded)] = Field(alias="schema")
    strict: bool = False  # It is always held to.


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type `json_schema` and the field `json_schema` go together")
        return self


class StreamOptions(_Echo):
    include_usage: bool = False


class TemplateSettings(_Object):
    enable_thinking: bool | None = None


class ChatRequest(_Object):
    model: str | None = None
    messages: Annotated[list[Turn], _items(MAX_MESSAGES, 1)]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], _items(MAX_STOPS)] = []
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Annotated[list[Tool], _items(MAX_TOOLS), BeforeValidator(_bounded)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(ToolChoice.read)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Literal["none", "high"] | None = None  # Thinking is a switch, and has no scale.
    modalities: Annotated[list[Literal["text"]], _items(1)] = []
    verbosity: Literal["medium"] = "medium"
    # Not OpenAI's, but as other local servers have them.
    top_k: int = Field(0, ge=-1, le=10**6)
    repetition_penalty: float = Field(1, ge=1, le=3)
    chat_template_kwargs: TemplateSettings = TemplateSettings()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few(cls, bias: Any) -> Any:
        if isinstance(bias, dict) and len(bias) > MAX_BIASES:
            raise ValueError(f"it is over the limit of {MAX_BIASES:,} tokens")
        return bias

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            # Unlike the standard library's parser, this one bounds the nesting and refuses what is not Unicode.
            values = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
        if not isinstance(values, dict):
            raise ApiError("The body must be a JSON object.")
        values = {key: value for key, value in values.items() if key not in _IGNORED and value is not None}
        for key in values:
            if key not in cls.model_fields:
                raise _unsupported(key[:100])
        try:
            request = cls.model_validate(values)
        except ValidationError as error:
            raise _invalid(error) from None
        request.check_settings()
        request.check_tools()
        return request

    @property
    def thinks(self) -> bool | None:
        if self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.chat_template_kwargs.enable_thinking

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.response_format.json_schema:
            return self.response_format.json_schema.schema_
        return {"type": "object"} if self.response_format.type == "json_object" else None

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """As the model is shown them, which is without `strict`."""
        if self.tool_choice.mode == "none":
            return []
        return [tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in self.tools]

    @property
    def allowed_functions(self) -> list[Function]:
        names = self.tool_choice.names
        functions = [tool.function for tool in self.tools if self.tool_choice.mode != "none"]
        return [function for function in functions if names is None or function.name in names]

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and self.tool_choice.mode != "named"

    def conversation(self) -> list[Message]:
        """Instructions at the start become one system message, since few templates take more."""
        messages = [turn.message() for turn in self.messages]
        count = next((at for at, one in enumerate(messages) if one["role"] != "system"), len(messages))
        if count < 2:
            return messages
        instructions = "\n\n".join(filter(None, (message["content"] for message in messages[:count])))
        return [{"role": "system", "content": instructions}, *messages[count:]]

    def check_settings(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("`max_tokens` and `max_completion_tokens` differ. Give one.", "max_tokens")
        if self.chat_template_kwargs.enable_thinking not in (None, self.thinks):
            raise ApiError("`reasoning_effort` and `enable_thinking` disagree. Give one.", "reasoning_effort")

    def check_tools(self) -> None:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ApiError("Two tools have the same name.", "tools")
        for name in self.tool_choice.names or ():
            if name not in names:
                raise ApiError(
                    f"`tool_choice` names `{name:.128}`, which is not among `tools`.", "tool_choice"
                )
        if self.tool_choice.requires_call and not self.allowed_functions:
            raise ApiError("`tool_choice` requires a call, and there are no `tools`.", "tool_choice")
        called: set[str] = set()
        for number, turn in enumerate(self.messages):
            called.update(call.id for call in turn.tool_calls)
            if turn.role == "tool" and turn.tool_call_id not in called:
                message = "A tool's result must have the `tool_call_id` of a call in an earlier message."
                raise ApiError(message, f"messages[{number}].tool_call_id")


def _unsupported(name: str) -> ApiError:
    meant = _SUCCESSORS.get(name) or next(
        iter(difflib.get_close_matches(name, ChatRequest.model_fields, 1, 0.8)), ""
    )
    advice = f"Use `{meant}`." if meant else "Leave it out."
    return ApiError(f"The parameter `{name}` is not supported. {advice}", name, code="unsupported_parameter")


def _invalid(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.100}" for step in first["loc"])
    param = "".join(steps).removeprefix(".")
    if first["type"] == "missing":
        return ApiError(f"The parameter `{param}` is missing.", param, code="missing_required_parameter")
    if first["type"] == "extra_forbidden":
        return ApiError(f"The parameter `{param}` is not supported.", param, code="unsupported_parameter")
    reason = "it should be an object" if first["type"] == "model_type" else first["msg"]
    reason = reason.removeprefix("Value error, ").replace(" after validation", "")
    reason = re.sub(r"^\w+ should", "it should", reason)
    return ApiError(f"`{param}` is not valid: {reason}.", param, code="invalid_value")

"""A chat template as a Go template.

Conversations with marks for their words are rendered, and cut after each message's last mark. That gives a table of
what a message adds to the prompt in each case, and `go.choice` writes the table as conditions.
"""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from studio.data.examples import Message
from studio.data.rows import BadRow
from studio.engine.export.ollama import go, tools
from studio.engine.export.ollama.go import Action, Case, Piece
from studio.engine.text.call_form import NAME, CallForm
from studio.engine.text.template import Template, any_of
from studio.engine.text.tools import calling

_SYSTEM = "Zq7system"
_TEXT = "Zq7text"
_REMARK = "Zq7remark"  # the text before a call
_THOUGHT = "Zq7thought"
_RESULT = 'Zq7"result'  # The quote shows whether it is written as JSON.
_CONTENT = "{{ .Content }}"
# Ollama's general parser leaves the newline before the closing tag in a thought, and clients send it back.
_WITHOUT_NEWLINE = r"""{{- define "thought" }}{{ $text := . }}
{{- range $at := len . }}{{ if eq (slice $ $at) "\n" }}{{ $text = slice $ 0 $at }}{{ end }}{{ end }}{{ $text }}
{{- end }}"""

# A letter for each message: a question, an answer, a call, and its result.
_CHATS = ("qaqaq",)
_CHATS_WITH_CALLS = ("qcrcraqcr", "qaqcraq")
_ROLES = {"q": "user", "a": "assistant", "c": "assistant", "r": "tool"}
# What the Go template knows of a message, and of the request.
_CONDITIONS = (
    'eq $last ""',
    'eq .Role "tool"',
    'eq .Role "assistant"',
    ".ToolCalls",
    'eq $last "user"',
    'eq $last "call"',
    'eq $last "tool"',
    "ge $at $question",
    ".Thinking",
    ".Content",
    "$.Tools",
    "$system",
    "$.Think",
)
_TEMPLATE = """%(declarations)s
{{- $system := or .System %(system)s }}{{ $last := "" }}{{ $called := "" }}{{ $question := 0 }}
{{- range $at, $_ := .Messages }}{{ if eq .Role "user" }}{{ $question = $at }}{{ end }}{{ end }}
{{- range $at, $_ := .Messages }}{{ if ne .Role "system" }}%(message)s
  {{- $last = .Role }}%(note_call)s
{{- end }}{{ end }}
{{- if not (eq $last "assistant" "call") }}%(ask)s{{ end }}"""


class _Request(NamedTuple):
    has_tools: bool
    has_system: bool
    thinks: bool


class GoPrompt:
    """`faithful` says whether every conversation that was tried gets the exact prompt.

    `bos` is left out, since Ollama adds it. Without `form` there are no tools, and without `can_think` no thoughts.
    """

    def __init__(self, template: Template, form: CallForm | None, *, can_think: bool, bos: str) -> None:
        self._template = template
        self._can_think = can_think
        self._bos = bos
        listing = tools.listing(template) if form else None
        self._form = form if listing else None
        ends = {_TEXT: _CONTENT, _RESULT: _CONTENT, json.dumps(_RESULT): go.SPACED.action("json .Content")}
        others = {_SYSTEM: "{{ $system }}", _REMARK: _CONTENT, _THOUGHT: '{{ template "thought" .Thinking }}'}
        if form and listing:
            call = tools.calls(template, form)
            ends[call.text] = call.action
            others |= {listing.text: listing.action, NAME: "{{ or .ToolName $called }}"}
        self._ends = ends.keys()
        self._actions = ends | others
        self._units = re.compile(f"({any_of(list(self._actions)).pattern}|{template.added.pattern}|\n)")
        self._messages: dict[Case, Piece] = {}
        self._asks: dict[Case, Piece] = {}
        self.faithful = True
        for request in product({False, self.has_tools}, (False, True), {False, can_think}):
            self._try_chats(_Request(*request))

    @property
    def has_tools(self) -> bool:
        return self._form is not None

    def source(self, system: str = "") -> str:
        """`system` is used when a chat brings none."""
        message = go.choice(self._messages, _CONDITIONS, "  ") if self._messages else _CONTENT
        ask = go.choice(self._asks, _CONDITIONS) if self._asks else ""
        used = [style.definition for style in go.JSON_STYLES if f'template "{style.name}"' in message + ask]
        if self._can_think:
            used.append(_WITHOUT_NEWLINE)
        return _TEMPLATE % {
            "declarations": "\n".join([*self._tags(), *used]),
            "system": go.quoted(system),
            "message": message,
            "note_call": '{{ if .ToolCalls }}{{ $last = "call" }}{{ end }}' if self.has_tools else "",
            "ask": ask,
        }

    def _tags(self) -> Iterator[str]:
        """Ollama learns the tags to look for in an answer from the text around these fields. Nothing runs them."""
        thoughts = self._template.thoughts
        fields = []
        if self._can_think:
            fields.append(
                f"{{{{ if true }}}}{_tag(thoughts.opening)}{{{{ .Thinking }}}}{_tag(thoughts.closing)}{{{{ end }}}}"
            )
        if self._form:
            fields.append(f"{{{{ if .ToolCalls }}}}{_tag(self._form.opening) or '{ '}{{{{ end }}}}")
        for field in fields:
            yield f"{{{{- if false }}}}{{{{ range .Messages }}}}{field}{{{{ end }}}}{{{{ end }}}}"

    def _try_chats(self, request: _Request) -> None:
        has_calls = self._form is not None
        chats = [*_CHATS, *(_CHATS_WITH_CALLS if has_calls else ())]
        if self._form and self._form.between:
            chats.append("qcrraqcrr")
        starts = dict.fromkeys(chat[:end] for chat in chats for end in range(1, len(chat) + 1))
        variants = list(product({False, self._can_think}, {False, has_calls}))
        for kinds, (thought, remark) in product(starts, variants):
            if kinds[-1] in "qr":
                self.faithful &= self._try(kinds, request, thought, remark)
        # These fill in what is rare: an answer to go on from, and results that are missing or were not asked for.
        rare = ["qa", *(["qcra", "qcq", "qcrq", "qar"] if has_calls else [])]
        for kinds, (thought, remark) in product(rare, variants):
            self._try(kinds, request, thought, remark)

    def _try(self, kinds: str, request: _Request, thought: bool, remark: bool) -> bool:
        """Adds the cases of one conversation to the tables. Returns whether it agrees with them."""
        messages = [_message(kind, thought, remark) for kind in kinds]
        try:
            *pieces, ask = self._cut(self._rendered(messages, request))
        except BadRow:  # Then no chat has it.
            return True
        if len(pieces) != len(messages):
            return False
        agrees = True
        last = ""
        for at, (message, piece) in enumerate(zip(messages, pieces, strict=True)):
            case = _case(message, last, at >= kinds.rindex("q"), request)
            agrees &= self._messages.setdefault(case, piece) == piece
            last = "call" if "tool_calls" in message else message["role"]
        if last != "assistant":
            agrees &= self._asks.setdefault(_case({}, last, True, request), ask) == ask
        return agrees

    def _rendered(self, messages: list[Message], request: _Request) -> str:
        template = self._template
        offered = tools.TOOLS if request.has_tools else None
        messages = [{"role": "system", "content": _SYSTEM}] * request.has_system + messages
        if messages[-1]["role"] == "assistant":
            text = "".join(span.text for span in template.sequences(messages, offered, request.thinks)[-1])
        else:
            text = template.prompt(messages, offered, request.thinks)
            if self._can_think and not request.thinks:
                text = template.hushed(text)
        return text.removeprefix(self._bos)

    def _cut(self, text: str) -> list[Piece]:
        """A piece for each message, and what follows the last."""
        pieces: list[list[str | Action]] = [[]]
        for unit in filter(None, self._units.split(text)):
            pieces[-1].append(Action(self._actions[unit]) if unit in self._actions else unit)
            if unit in self._ends:
                pieces.append([])
        return list(map(tuple, pieces))


def _message(kind: str, thought: bool, remark: bool) -> Message:
    message: Message = {"role": _ROLES[kind], "content": _TEXT}
    if kind == "r":
        return message | {"content": _RESULT, "name": NAME, "tool_call_id": tools.call()["id"]}
    if kind == "c":
        message = calling(tools.call()) | {"content": _REMARK if remark else ""}
    return message | {"reasoning_content": _THOUGHT} if thought and kind != "q" else message


def _case(message: Message, last: str, is_recent: bool, request: _Request) -> Case:
    """In the order of `_CONDITIONS`."""
    role = message.get("role")
    return (
        last == "",
        role == "tool",
        role == "assistant",
        "tool_calls" in message,
        last == "user",
        last == "call",
        last == "tool",
        is_recent,
        "reasoning_content" in message,
        bool(message.get("content")),
        *request,
    )


def _tag(text: str) -> str:
    """As much of it as can stand in a template unquoted."""
    return re.split(r'[{"]', text)[0].strip()

"""Tool definitions and calls in Go: for each, the text that a probe becomes and the action that writes any."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from studio.engine.export.ollama.go import JSON_STYLES, SPACED, literal, quoted
from studio.engine.text.call_form import NAME, CallForm
from studio.engine.text.jinja import ASK
from studio.engine.text.template import Template
from studio.engine.text.tools import PROBE_TOOLS, call_to, calling

_KEY = "Zq7key"
_NUMBER = 70707
TOOLS = [
    {"type": "function", "function": PROBE_TOOLS[0]["function"] | {"name": name}} for name in ("find", "seek")
]

# In the order of OpenAI's examples, which data follows. Go's own order has `required` first.
_FUNCTION = (
    'printf `{"name":%s,"description":%s,"parameters":{"type":%s,"properties":%s%s}}` (json .Name) (json .Description) '
    "(json .Parameters.Type) .Parameters.Properties.String "
    '(or (and .Parameters.Required (print `,"required":` (json .Parameters.Required))) "")'
)
_TOOL = f'printf `{{"type":"function","function":%s}}` ({_FUNCTION})'
_TYPESCRIPT = r"""{{ printf "// %s\ntype %s = (" .Description .Name }}{{ $required := .Parameters.Required }}
{{- with .Parameters.Properties }}{{ "_: {\n" }}
  {{- range $key, $value := . }}{{ with .Description }}{{ printf "// %s\n" . }}{{ end }}
    {{- $optional := "?" }}{{ range $required }}{{ if eq . $key }}{{ $optional = "" }}{{ end }}{{ end }}
    {{- print $key $optional ": " }}
    {{- range $n, $one := .Enum }}{{ if $n }}{{ " | " }}{{ end }}{{ json $one }}{{ else }}{{ toTypeScriptType $value }}{{ end }}
    {{- ",\n" }}
  {{- end }}{{ "}" }}
{{- end }}{{ ") => any;" }}"""


class Slot(NamedTuple):
    text: str
    action: str


def listing(template: Template) -> Slot | None:
    """Where the prompt lists `TOOLS`, if it does so in a way that is known here."""
    prompt = template.prompt([ASK], TOOLS)
    for (first, action), (second, _) in zip(*map(_spellings, TOOLS), strict=True):
        gap, found, _ = prompt.partition(first)[2].partition(second)
        if found:
            each = f"{{{{ if $n }}}}{literal(gap)}{{{{ end }}}}{{{{ with .Function }}}}{action}{{{{ end }}}}"
            return Slot(first + gap + second, f"{{{{ range $n, $_ := $.Tools }}}}{each}{{{{ end }}}}")
    return None


def _spellings(tool: dict[str, Any]) -> Iterator[Slot]:
    function = tool["function"]
    for value, expression in ((tool, _TOOL), (function, _FUNCTION)):
        for style in JSON_STYLES:
            yield Slot(style.dumps(value), style.action(expression))
    declared = (
        f"// {function['description']}\ntype {function['name']} = (_: {{\n// X\nx: string,\n}}) => any;"
    )
    yield Slot(declared, _TYPESCRIPT)


def call(number: int = 1) -> dict[str, Any]:
    return call_to(NAME, {_KEY: _NUMBER}, number)


def calls(template: Template, form: CallForm) -> Slot:
    """From the name of `call()` to the end of its arguments."""
    syntax = form.number
    empty = template.written(calling(call_to(NAME, {})), PROBE_TOOLS).partition(NAME)[2]
    ending = os.path.commonprefix([empty[::-1], syntax.last[::-1]])[::-1]  # noqa: RUF071
    last = syntax.last.removesuffix(ending)
    between = (form.between or "").removeprefix(form.quote).removeprefix(last)
    value = SPACED.action("json $value")
    if form.quote != '"':  # Text is not written as JSON.
        raw = literal(form.quote) + "{{ $value }}" + literal(form.quote)
        value = f'{{{{ if eq (printf "%T" $value) "string" }}}}{raw}{{{{ else }}}}{value}{{{{ end }}}}'
    action = (
        f"{{{{ range $n, $_ := .ToolCalls }}}}{{{{ if $n }}}}{literal(between)}{{{{ end }}}}"
        f"{{{{ $called = .Function.Name }}}}{{{{ $called }}}}{{{{ $gap := {quoted(syntax.first)} }}}}"
        "{{ range $key, $value := .Function.Arguments }}{{ $gap }}{{ $key }}"
        f"{literal(syntax.equals)}{value}{{{{ $gap = {quoted(syntax.comma)} }}}}{{{{ end }}}}"
        f"{{{{ if .Function.Arguments }}}}{literal(last)}{{{{ else }}}}{literal(empty.removesuffix(ending))}{{{{ end }}}}"
        "{{ end }}"
    )
    return Slot(f"{NAME}{syntax.first}{_KEY}{syntax.equals}{_NUMBER}{last}", action)

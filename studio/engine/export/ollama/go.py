"""Writes Go templates: literals, JSON as Python spaces it, and a table of cases as nested conditions."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import NamedTuple


class Action(NamedTuple):
    source: str


Piece = tuple[str | Action, ...]
Case = tuple[bool, ...]  # whether each condition holds

# Go's JSON has no spaces, and escapes <, > and &. A template has no arithmetic, so this eats its text from the front.
_RESPACE = r"""{{- define "%(name)s" }}{{ $rest := . }}{{ $inside := false }}{{ $margin := "" }}
{{- range len . }}{{ if $rest }}{{ $char := slice $rest 0 1 }}{{ $size := 1 }}
  {{- if eq $char "\\" }}{{ $code := printf "%%.6s" $rest }}{{ $size = 6 }}
    {{- if eq $code "\\u003c" }}<{{ else if eq $code "\\u003e" }}>{{ else if eq $code "\\u0026" }}&
    {{- else }}{{ $size = 2 }}{{ slice $rest 0 2 }}{{ end }}
  {{- else if eq $char "\x22" }}{{ $inside = not $inside }}{{ $char }}
  {{- else if $inside }}{{ $char }}
  {{- else if eq $char ":" }}{{ %(colon)s }}
  {{- else if eq $char "," }}{{ %(comma)s }}{{ $margin }}
  {{- else if eq (printf "%%.2s" $rest) "{}" "[]" }}{{ $size = 2 }}{{ slice $rest 0 2 }}
  {{- else if eq $char "{" "[" }}{{ $margin = print $margin %(indent)s }}{{ print $char %(newline)s $margin }}
  {{- else if eq $char "}" "]" }}{{ $margin = slice $margin (len %(indent)s) }}{{ print %(newline)s $margin $char }}
  {{- else }}{{ $char }}{{ end }}
  {{- $rest = slice $rest $size }}
{{- end }}{{ end }}{{ end }}"""


class JsonStyle(NamedTuple):
    name: str
    separators: tuple[str, str]
    indent: int | None = None

    def dumps(self, value: object) -> str:
        return json.dumps(value, separators=self.separators, indent=self.indent)

    def action(self, compact: str) -> str:
        """Writes the JSON that the expression `compact` gives."""
        return f'{{{{ template "{self.name}" ({compact}) }}}}'

    @property
    def definition(self) -> str:
        newline = "\n" if self.indent else ""
        comma, colon = self.separators
        texts = {
            "comma": comma + newline,
            "colon": colon,
            "newline": newline,
            "indent": " " * (self.indent or 0),
        }
        return _RESPACE % {"name": self.name, **{key: quoted(text) for key, text in texts.items()}}


SPACED = JsonStyle("spaced", (", ", ": "))
JSON_STYLES = (
    SPACED,
    JsonStyle("compact", (",", ":")),
    JsonStyle("indented", (",", ": "), 2),
    JsonStyle("wide", (",", ": "), 4),
)


def quoted(text: str) -> str:
    """A Go string: nothing in it can end the Modelfile's quotes or start an action."""
    short = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (short.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return f'"{"".join(escaped)}"'


def literal(text: str) -> str:
    return f"{{{{ {quoted(text)} }}}}" if text else ""


def written(piece: Piece) -> str:
    source = ""
    for is_text, parts in groupby(piece, lambda part: isinstance(part, str)):
        joined = "".join(part if isinstance(part, str) else part.source for part in parts)
        source += literal(joined) if is_text else joined
    return source


def choice(table: Mapping[Case, Piece], conditions: Sequence[str], margin: str = "") -> str:
    """Writes each case's piece. What all share stands outside, and only conditions that matter are asked."""
    pieces = list(table.values())
    if len(set(pieces)) == 1:
        return written(pieces[0])
    head = _shared(pieces)
    tail = _shared([piece[len(head) :][::-1] for piece in pieces])[::-1]
    middles = {case: piece[len(head) : len(piece) - len(tail)] for case, piece in table.items()}
    asked = _deciding(middles, len(conditions))[0]
    yes, no = (
        choice(
            {case: piece for case, piece in middles.items() if case[asked] is holds},
            conditions,
            margin + "  ",
        )
        for holds in (True, False)
    )
    otherwise = f"\n{margin}{{{{- else }}}}{no}" if no else ""
    branches = f"\n{margin}{{{{- if {conditions[asked]} }}}}{yes}{otherwise}\n{margin}{{{{- end }}}}"
    return written(head) + branches + written(tail)


def _shared(pieces: list[Piece]) -> Piece:
    columns = zip(*pieces, strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _deciding(table: Mapping[Case, Piece], count: int) -> list[int]:
    """Conditions that together tell the pieces apart. Of two that would do, the earlier is kept."""
    kept = list(range(count))
    for dropped in reversed(range(count)):
        others = [index for index in kept if index != dropped]
        seen: dict[Case, Piece] = {}
        if all(
            seen.setdefault(tuple(case[i] for i in others), piece) == piece for case, piece in table.items()
        ):
            kept = others
    return kept

"""An Ollama Modelfile. Ollama cannot run Jinja, so the chat template is tried out and restated in Go's."""

import re
from collections.abc import Sequence

from studio.engine.text.encoder import Encoder

_MARK = "Zq7mark"
_TEMPLATE = """{{- $last := "" }}
{{- range .Messages }}
{{- if and (eq $last "") (eq .Role "system") }}%(before_system)s
{{- else if eq $last "" }}%(before_user)s
{{- else if eq $last "system" }}%(after_system)s
{{- else if eq $last "assistant" }}%(after_answer)s
{{- else if eq .Role "assistant" }}%(before_answer)s
{{- else }}{{ "\\n\\n" }}
{{- end }}{{ .Content }}{{ $last = .Role }}
{{- end }}
{{- if ne $last "assistant" }}%(ask)s{{ end }}"""


def _quoted(text: str) -> str:
    """A Go string: nothing in it can end the Modelfile's quotes or start an action."""
    short = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (short.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return f'"{"".join(escaped)}"'


class Modelfile:
    """`system` is used when a chat brings none. `faithful` says whether long chats get the exact prompt."""

    def __init__(self, encoder: Encoder, *, adds_bos: bool, system: str | None = None) -> None:
        tokenizer = encoder.tokenizer
        self._stops = tokenizer.convert_ids_to_tokens(encoder.stop_ids)

        def between(roles: Sequence[str]) -> list[str]:
            """The text around each turn."""
            prompt = encoder.template.prompt([{"role": role, "content": _MARK} for role in roles])
            pieces = prompt.removeprefix(tokenizer.bos_token if adds_bos else "").split(_MARK)
            return pieces + [""] * (len(roles) + 1 - len(pieces))

        start, ask = between(["user"])[:2]
        before_system, after_system = between(["system", "user"])[:2]
        turn = between(["user", "assistant", "user"])[1:3]
        long_chat = between(["system", *["user", "assistant"] * 2, "user"])
        self.faithful = long_chat == [before_system, after_system, *turn * 2, ask]
        self._pieces = {
            "before_system": before_system,
            "before_user": start if system is None else before_system + system + after_system,
            "after_system": after_system,
            "before_answer": turn[0],
            "after_answer": turn[1],
            "ask": ask,
        }

    def text(self, gguf_name: str) -> str:
        template = _TEMPLATE % {name: f"{{{{ {_quoted(piece)} }}}}" for name, piece in self._pieces.items()}
        # A Modelfile cannot spell every token; those it cannot still stop through the file's own list.
        stops = [f'PARAMETER stop "{stop}"' for stop in self._stops if re.fullmatch(r'[^"\s]+', stop)]
        return "\n".join([f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""', *stops, ""])

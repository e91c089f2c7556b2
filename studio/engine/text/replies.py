"""Takes what a model wrote apart into its thought, its text and its calls: the inverse of the template."""

import re
from typing import NamedTuple

from studio.data.examples import Tools
from studio.engine.text.call_form import CallForm, find_call_form
from studio.engine.text.jinja import MARK, REPLY
from studio.engine.text.template import Template, any_of
from studio.results.evaluation import Call


class Reply(NamedTuple):
    thought: str
    text: str
    calls: tuple[Call, ...] = ()


class ReplyReader:
    def __init__(self, template: Template, markup: list[str]) -> None:
        """`markup` is the tokens that are never shown."""
        self._thoughts = template.thoughts
        self._markup = any_of(markup)
        self.calls = find_call_form(template)
        # What comes before the text in a format with channels, such as <|channel|>final<|message|>.
        self._heading = "" if template.always_thinks else template.written(REPLY).partition(MARK)[0].strip()
        tokens = [re.escape(token) for token in template.added.findall(self._heading)]
        self._headings = re.compile("(?!)")
        if len(tokens) > 1:  # Text may come on another channel too, which then ends as a thought does.
            closing = re.escape(self._thoughts.closing.strip())
            self._headings = re.compile(rf"{tokens[0]}.*?(?:{tokens[-1]}|\Z)|{closing}")

    def read(
        self, prompt_end: str, written: str, tools: Tools = None, *, finished: bool = True, calls: bool = True
    ) -> Reply:
        """`written` has all its special tokens. Until it is `finished`, what may turn out to be markup is held back."""
        opening = self._thoughts.opening.strip()
        closing = self._thoughts.closing.strip()
        thought = ""
        if self._thoughts.is_open(prompt_end) or written.lstrip().startswith(opening):
            thought, closed, written = written.lstrip().removeprefix(opening).partition(closing)
            if not closed and not finished:
                thought = without_start_of(closing, thought)
            written = written.lstrip()
        elif prompt_end.rstrip().endswith(closing):  # The space after a thought may be written once more.
            written = written.lstrip("\n")
        elif not finished and opening.startswith(written.lstrip()):
            written = ""
        if not finished and self._heading.startswith(written.lstrip()):
            written = ""
        text, made = self._split_calls(written, self.calls if calls else None, tools, finished)
        return Reply(self._markup.sub("", thought).strip(), self._markup.sub("", text), made)

    def _split_calls(
        self, written: str, form: CallForm | None, tools: Tools, finished: bool
    ) -> tuple[str, tuple[Call, ...]]:
        if self._heading and written.lstrip().startswith(self._heading):
            written = written.lstrip().removeprefix(self._heading)
        # Where a call is bare JSON, it can be told from an answer only when tools were offered.
        if not form or not (tools or re.search(r"<|\[[A-Z]", form.opening)):
            return self._headings.sub("", written), ()
        start = form.start(written)
        if not finished:
            text = _without_loose_start_of(form.opening, written) if start is None else written[:start]
            return self._headings.sub("", text), ()
        calls = form.read(written[start:], tools) if start is not None else []
        if not calls:  # A call that cannot be read stays in view, as text.
            return self._headings.sub("", written), ()
        return self._headings.sub("", written[:start]).rstrip(), tuple(calls)


def _without_loose_start_of(marker: str, text: str) -> str:
    """With any spacing, as a call's opening is read."""
    packed = "".join(marker.split())
    for at in range(max(0, len(text) - 2 * len(marker)), len(text)):
        if text[at] == packed[0] and packed.startswith("".join(text[at:].split())):
            return text[:at]
    return text


def without_start_of(marker: str, text: str) -> str:
    sizes = (size for size in range(len(marker), 0, -1) if text.endswith(marker[:size]))
    return text[: len(text) - next(sizes, 0)]

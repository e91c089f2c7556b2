"""Prints answers and verdicts for a person to read."""

import re
import shutil
import textwrap
from collections.abc import Sequence

from studio.results.evaluation import Verdict

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_CHARACTERS = 400
_SAMPLES = 3


def printable(text: str) -> str:
    """A model's words must not be able to move the cursor or retitle the terminal."""
    return _CONTROLS.sub("", text)


def _paragraph(text: str, label: str = "") -> None:
    width = max(40, min(100, shutil.get_terminal_size().columns))
    print(
        textwrap.fill(printable(text), width, initial_indent=label, subsequent_indent=" " * len(label))
        or label
    )


def print_answers(prompt: str, answers: Sequence[tuple[str, str | None]]) -> None:
    print()
    for label, text in [("Prompt", prompt), *answers]:
        if text is not None:
            text = " ".join(text.split())
            _paragraph(
                text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]} …", f"{label:<10}"
            )


def print_verdict(verdict: Verdict) -> None:
    if verdict.base:
        _paragraph(" ".join([f"{verdict.headline}.", *verdict.sentences]))
        print(f"\n{'':<22}{'Base':>10}{'Tuned':>10}")
    for figure in verdict.figures():
        print(f"{figure.label:<22}{f'{figure.base:>10}' if verdict.base else ''}{figure.value:>10}")
    print(verdict.basis)
    for sample in verdict.samples[:_SAMPLES]:
        name = "Tuned" if verdict.base else "Answer"
        print_answers(
            sample.prompt,
            [("Base", sample.base_answer), (name, sample.answer), ("Expected", sample.expected)],
        )

"""Multiple choice."""

import re

from studio.data import columns
from studio.data.mapping import vocabulary
from studio.data.mapping.formats import choice_number, labelled
from studio.data.mapping.known.entry import (
    Columns,
    Known,
    column_for,
    is_answered,
    joined,
    passage_of,
    series,
)
from studio.data.mapping.sample import Sample
from studio.data.messages import as_text
from studio.data.rows import quoted
from studio.results.data import Finding, Remedy

_CHOICES = "choices options endings answerchoices answeroptions alternatives candidates 选项"
_KEYS = "answerkey correctanswer correctoption correct correctanswernum answeridx answerindex label gold cop"
_SHORT_KEY = re.compile(r"\W*+(?:[A-J\d]\W*+)++|\W*+(?:[a-j]\b\W*+)++")  # 2, (b), AC
_OPTION_STEMS = (
    "",
    "option",
    "choice",
    "mcanswer",
    "ans",
    "opt",
    "op",
    "sol",
    "ending",
    "opción",
    "choix",
    "选项",
    "選択肢",
)


def options_in(sample: Sample) -> list[str]:
    """The columns, or the one list, that hold the choices."""
    for stem, members in series(sample).items():
        if stem in _OPTION_STEMS or stem in vocabulary.names("response").split():
            return list(members.values())
    listed = sample.named(_CHOICES)
    question = sample.named("question")
    if not listed and question and isinstance(sample.first(question), dict):
        listed = f"{question}.choices"
    first = sample.first(listed) if listed else None
    return [listed] if listed and (isinstance(first, str) or len(labelled(first)) > 1) else []


def multiple_choice(sample: Sample, parts: Columns) -> Known | None:
    if parts.keys() & {"messages", "chosen"} or not (options := options_in(sample)):
        return None
    found = {part: choice for part, choice in parts.items() if part != "text" and choice not in options}
    prompt = column_for(sample, found, "prompt") or sample.named(
        "questionstem stem ctx startphrase goal sentence text premise"
    )
    cells = [list(sample.cells(sample.path(option))) for option in options]
    choices = [labelled(list(row) if len(row) > 1 else row[0]) for row in zip(*cells, strict=True)]
    key = column_for(sample, found, "response", tuple(options)) or sample.named(_KEYS)
    key = key or _names_a_choice(sample, choices, options)
    if not prompt or not key:
        return None
    found |= {"prompt": f"{prompt}.stem" if sample.values(f"{prompt}.stem") else prompt, "response": key}
    if passage := column_for(sample, found, "input") or passage_of(sample, found):
        found["input"] = passage
    asked = as_text(next(sample.cells(sample.path(prompt))))
    if "\n" not in asked or not choices[0] or not all(text in asked for _, text in choices[0]):
        found = joined(found, f"{{{','.join(map(columns.typeable, options))}|lettered}}")
    keys = map(as_text, sample.cells(sample.path(key)))
    answered = [(key, row) for key, row in zip(keys, choices, strict=True) if key.strip()]
    is_given = is_answered(parts) and not set(parts.values()) & set(options)
    rows = zip(map(as_text, sample.cells(sample.path(key))), choices, map(as_text, cells[0]), strict=True)
    picks = [_picks(answer, row, written) for answer, row, written in rows if answer and written.strip("[] ")]
    if is_given and 2 * sum(picks) < len(picks):
        return _unpicked(parts, found, options)
    numbers = [choice_number(key) for key, _ in answered]
    text = "Multiple choice: each prompt lists its choices."
    # Choices that are written as one text get no letters, so their number stays.
    if None in numbers or not any(choices) or all(key in dict(row) for key, row in answered):
        return Known(found, Finding("multiple_choice", "info", text))
    if all(key in dict(row).values() for key, row in answered):
        if not all(number in range(len(row)) for number, (_, row) in zip(numbers, answered, strict=True)):
            return Known(found, Finding("multiple_choice", "info", text))
        text += " The answers are trained as they are, but they may be positions, counted from 0."
        remedies = (
            Remedy("They are the choices themselves", {"columns": found}),
            Remedy("They are positions", {"columns": found | {"response": f"{{{key}|letter}}"}}),
        )
        return Known(found, Finding("multiple_choice", "warning", text, remedies=remedies))
    reaches_end = any(number == len(row) for number, (_, row) in zip(numbers, answered, strict=True))
    from_one = 0 not in numbers and (reaches_end or options[0].endswith("1"))
    return _numbered(found, int(from_one), is_sure=0 in numbers or from_one)


def _picks(answer: str, choices: list[tuple[str, str]], written: str) -> bool:
    """Whether the answer is a key, or mentions a choice by its label or its text."""
    if _SHORT_KEY.fullmatch(answer) or choice_number(answer) is not None:
        return True
    labels = set(re.findall(r"\w+", answer, re.ASCII))
    folded = answer.strip().casefold()
    if not choices:  # They are `written` as one text.
        return folded in written.casefold() or not labels.isdisjoint(re.findall(r"\b([A-J])[.):]", written))
    return any(label in labels or text.strip().casefold() in folded for label, text in choices)


def _unpicked(parts: Columns, with_choices: Columns, options: list[str]) -> Known:
    text = f"The answers do not seem to pick from {', '.join(map(quoted, options))}, so the prompts list no choices."
    remedies = (
        Remedy("They are choices", {"columns": with_choices}),
        Remedy("That is right", {"columns": parts}),
    )
    return Known(parts, Finding("multiple_choice", "warning", text, remedies=remedies))


def _names_a_choice(sample: Sample, choices: list[list[tuple[str, str]]], options: list[str]) -> str | None:
    """A column, under any name, that holds the letter or the text of one of its row's choices."""
    accepted = [{word.strip().casefold() for choice in row for word in choice} for row in choices]
    for name in sample.columns:
        keys = (as_text(cell).strip().casefold() for cell in sample.cells(sample.path(name)))
        fitting = sum(key in row for key, row in zip(keys, accepted, strict=True))
        if name not in options and fitting >= 0.9 * len(choices):
            return name
    return None


def _numbered(parts: Columns, first: int, is_sure: bool) -> Known:
    ways = [parts | {"response": f"{{{parts['response']}|{format}}}"} for format in ("letter", "letter1")]
    text = f"Multiple choice: each prompt lists its choices, and the answer {first} is trained as A."
    if is_sure:
        return Known(ways[first], Finding("multiple_choice", "info", text))
    text += " The first rows don't show whether the answers count from 0 or from 1."
    remedies = tuple(Remedy(f"They count from {n}", {"columns": way}) for n, way in enumerate(ways))
    return Known(ways[first], Finding("multiple_choice", "warning", text, remedies=remedies))

"""The refusal of rows whose meaning only the user can tell, with flags that were tried on them."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from studio.config import DataConfig
from studio.data import columns
from studio.data.flags import as_flags
from studio.data.mapping import vocabulary
from studio.data.mapping.guess import guess
from studio.data.mapping.known.choices import options_in
from studio.data.mapping.known.entry import series
from studio.data.mapping.known.ranked import rival_answers
from studio.data.mapping.layouts import Layout
from studio.data.mapping.mapper import Mapper
from studio.data.mapping.sample import Sample
from studio.data.mapping.unfold import unfolded
from studio.data.messages import as_text
from studio.data.rows import BadRow, Row, listed, quoted
from studio.errors import StudioError

_LISTED_NAMES = 30
_SHOWN_CHARS = 200
_TRIED_LISTS = 4


class ColumnsNeeded(StudioError):
    """`about` is as `Interpreter.about`, with any `hint` of changes to try. `rows` has the cells under `names`."""

    def __init__(
        self,
        reason: str,
        sample: Sample,
        about: dict[str, Any],
        config: DataConfig,
        changes: dict[str, Any] | None = None,
    ) -> None:
        """Without `changes` that would mend it, other columns are looked for."""
        self.reason = reason
        self.about = about
        self.names = [_typable(name) for name in sample.shown]
        self.rows = [[as_text(row.get(name))[:_SHOWN_CHARS] for name in sample.shown] for row in sample.rows]
        cause = f"{reason} The columns are {_listed(self.names)}."
        if sample.paths:
            cause += f" Inside them are {_listed(about['paths'])}."
        if changes:
            remedy = f"Correct it, or go on with: {as_flags(changes, config)}"
        elif (hint := next(_hints(sample, config), None)) and (rivals := _rivals(sample, hint, config)):
            remedy = (
                f"{_listed(rivals[:-1])} and {quoted(rivals[-1])} seem to be rival answers, and nothing says which is best. "
                "Choose the one to train as the response, or two as chosen and rejected. If a column names the "
                f"winner, chosen can be {{{','.join(rivals[:2])}|best by COLUMN = ONE, COLUMN = OTHER}}, "
                "and rejected the same with worst."
            )
        elif hint:
            self.about = about | {"hint": hint}
            remedy = f"Choose them with `columns` in the run file, or as in: {as_flags(hint, config)}"
        else:
            remedy = "None of them holds an example in the first rows."
        field = f"data.{next(iter(changes or ['columns']))}"
        super().__init__(cause, _typable(remedy), field=field)


def _typable(text: str) -> str:
    """Without the bytes that the file's encoding could not decode."""
    return text.encode(errors="replace").decode()


def _listed(names: list[str]) -> str:
    return listed(map(quoted, names), _LISTED_NAMES)


def _hints(sample: Sample, config: DataConfig) -> Iterator[dict[str, Any]]:
    """Changes under which some of the first rows make an example, likeliest first."""
    chosen = {part: choice for part, choice in config.columns.items() if choice}
    respelt = {part: _respelt(choice, sample) for part, choice in chosen.items()}
    kept = {part: choice for part, choice in chosen.items() if sample.has(choice)}
    if chosen and _works(sample, config, respelt):
        yield {"columns": respelt}
    for unfold in [] if sample.unfold else sample.lists_of_objects[:_TRIED_LISTS]:
        rows = islice(unfolded((("", Row(0, row)) for row in sample.rows), unfold, required=False), 200)
        inner = Sample([row.value for _, row in rows if isinstance(row.value, dict)], unfold)
        guessed = guess(inner, {}).columns
        is_inside = not set(guessed.values()) <= set(sample.names)
        if is_inside and "text" not in guessed and not kept and _works(inner, config, guessed):
            yield {"unfold": unfold, "columns": guessed}
    unfolding = {"unfold": sample.unfold} if sample.unfold else {}
    guessed = guess(sample, {}).columns
    likeliest = kept | guess(sample, kept).columns
    # Naming both sides turns detection off, so the hint has the choices, passages and reasoning too.
    completed = Mapper(config.model_copy(update={"columns": {}}), sample, likeliest).whole()
    fuller = completed.choices if isinstance(completed, Layout) else likeliest
    for parts in (fuller, likeliest, guessed, {"text": next(iter(guessed.values()))}):
        if _works(sample, config, parts):
            yield {**unfolding, "columns": parts}


def _rivals(sample: Sample, hint: dict[str, Any], config: DataConfig) -> list[str]:
    """Answers side by side, if the hint would train one of them on the strength of its coming first."""
    numbered = (one for stem, one in series(sample).items() if vocabulary.suggests(stem, "response"))
    groups = [list(one.values()) for one in (rival_answers(sample), *numbered)] + [options_in(sample)]
    picked = {hint["columns"].get(part) for part in ("response", "messages") if part not in config.columns}
    asked = hint["columns"].get("prompt")
    return next((one for one in groups if len(one) > 1 and picked & set(one) and asked not in one), [])


def _respelt(choice: str, sample: Sample) -> str:
    """With the nearest name in place of each that is not there."""
    names = {name.casefold(): name for name in [*sample.shown, *map(str, sample.paths)]}
    pieces = columns.pieces(choice, sample.names)
    for name in pieces[1::2]:
        nearest = [] if sample.has(name) else difflib.get_close_matches(name.casefold(), names, 1, 0.75)
        if nearest:
            choice = (
                names[nearest[0]]
                if name == choice
                else choice.replace(f"{{{name}}}", f"{{{names[nearest[0]]}}}")
            )
    return choice


def _works(sample: Sample, config: DataConfig, parts: dict[str, str]) -> bool:
    if any(choice != _typable(choice) for choice in parts.values()):
        return False
    mapper = Mapper(config.model_copy(update={"columns": parts}), sample)
    if isinstance(mapper.whole(), str):
        return False
    for row in sample.rows:
        if isinstance(layout := mapper.layout(row), Layout):
            with suppress(BadRow):
                mapper.example(row, layout)
                return True
    return False

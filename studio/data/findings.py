"""What a user should know about the data before training, each with the settings that would mend it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from studio.config import DataConfig
from studio.data import columns
from studio.data.rows import Fault, counted, quoted
from studio.data.selection import Selection
from studio.data.tokenized import EMPTY_THOUGHT, TAGGED_CALLS, THOUGHT, TOOLS_AS_TEXT
from studio.results.data import Finding, Lengths, Remedy

FEW_EXAMPLES = 50
_BINS = 40
_FAULTS = {
    Fault.UNREADABLE: "unreadable",
    Fault.ENCODING: "bytes that are not text in the file's encoding",
    Fault.MALFORMED: "a part is missing or malformed",
    Fault.EMPTY_ANSWER: "the answer is empty",
    Fault.IDENTICAL_PAIR: "the chosen and the rejected answer are identical",
    Fault.UNKNOWN_ROLE: "a speaker's role is unknown",
    Fault.UNFINISHED_THOUGHT: "a thought is cut off, or no answer follows it",
}


def goal_mismatch(kind: str, pairs: bool) -> tuple[str, str] | None:
    if pairs and kind != "pairs":
        return (
            f"Learning preferences needs a chosen and a rejected answer in each row, and this data holds {kind}.",
            "Choose the chosen and rejected columns, or teach by example (sft).",
        )
    return None


def find(
    selection: Selection, config: DataConfig, objective: str | None, context: int | None = None
) -> list[Finding]:
    """The findings, gravest first. `context` is the most tokens that the model can take."""
    found = [
        *_suitability(selection, objective),
        *_bad_rows(selection, config),
        *_doubtful_rows(selection, config, context),
        *_thoughts(selection),
        *_assumptions(selection, config),
    ]
    return sorted(found, key=lambda finding: ("error", "warning", "info").index(finding.level))


def measure(selection: Selection, context: int | None) -> Lengths | None:
    lengths = selection.lengths[selection.lengths > 0] if selection.lengths is not None else np.empty(0)
    if not len(lengths):
        return None
    longest = int(lengths.max())
    most = float(np.percentile(lengths, 99, method="higher"))
    # Nothing is padded, so a high limit costs only what the long examples use. A rare giant is not worth it.
    suggested = _round_up(longest if longest <= 2 * most else most, context)
    width = -(-longest // _BINS)
    counts = np.bincount((lengths - 1) // width)
    return Lengths(
        total=int(lengths.sum()),
        median=int(np.median(lengths)),
        longest=longest,
        limit=selection.limit,
        suggested_limit=selection.limit if selection.dataset.kind == "text" else suggested,
        edges=tuple(range(0, (len(counts) + 1) * width, width)),
        counts=tuple(counts.tolist()),
    )


def _round_up(length: float, context: int | None) -> int:
    rounded = int(-(-length // 64) * 64)
    return min(rounded, context or rounded)


def _suitability(selection: Selection, objective: str | None) -> Iterator[Finding]:
    dataset = selection.dataset
    kept = int(selection.kept.sum())
    if not kept:
        yield Finding("no_examples", "error", "No row can be trained on.")
    elif mismatch := goal_mismatch(dataset.kind, objective in ("dpo", "orpo")):
        yield Finding("wrong_goal", "error", " ".join(mismatch))
    elif dataset.kind == "pairs" and objective in ("sft", "distill"):
        text = "These are preference pairs. With this goal only the chosen answers are learned; DPO or ORPO uses both."
        yield Finding("wrong_goal", "warning", text)
    elif dataset.kind == "text":
        yield Finding(
            "plain_text",
            "info",
            "This is plain text: the model learns to go on writing it, not to answer questions.",
        )
    if selection.validation is not None and (bad := int((~selection.validation.usable).sum())):
        first = int(selection.validation.usable.argmin())
        file, line = selection.validation.place(first)
        text = f"{counted(bad, 'row')} of the validation file left out. Line {line} of {file}: "
        level: Literal["warning", "error"] = "warning" if selection.validation.usable.any() else "error"
        yield Finding("validation_rows", level, text + selection.validation.record(first)["reason"], bad)
    if 0 < kept < FEW_EXAMPLES and dataset.kind != "text" and dataset.about["complete"]:
        text = f"Only {counted(kept, 'example')}. A style usually takes {FEW_EXAMPLES} or more, and a task hundreds."
        yield Finding("few_examples", "warning", text)


def _first_lines(selection: Selection, mask: np.ndarray) -> str:
    rows = np.flatnonzero(mask)
    places = [selection.dataset.place(row) for row in rows[:3]]
    several = len(selection.dataset.about["files"]) > 1
    listed = ", ".join(f"{line} of {file}" if several else str(line) for file, line in places)
    return f"line{'s' if len(rows) > 1 else ''} {listed}{', …' if len(rows) > 3 else ''}"


def _bad_rows(selection: Selection, config: DataConfig) -> Iterator[Finding]:
    dataset = selection.dataset
    for fault, why in _FAULTS.items():
        mask = dataset.index["fault"] == fault
        if not (count := int(mask.sum())):
            continue
        remedies: tuple[Remedy, ...] = ()
        if fault == Fault.UNKNOWN_ROLE:
            names = dataset.about["unknown_roles"]
            why += f": {', '.join(map(quoted, names[:5]))}"
            remedies = tuple(
                Remedy(f"{quoted(names[0], 14)} is the {role}", {"roles": {**config.roles, names[0]: role}})
                for role in ("user", "assistant")
            )
        elif fault == Fault.ENCODING and "cp1252" not in dataset.about["encodings"]:
            remedies = (Remedy("Read as Windows-1252", {"encoding": "cp1252"}),)
        text = f"{counted(count, 'row')} left out: {why} ({_first_lines(selection, mask)})."
        yield Finding(fault.name.lower(), "warning", text, count, remedies)


def _doubtful_rows(selection: Selection, config: DataConfig, context: int | None) -> Iterator[Finding]:
    tokens = selection.tokens
    limit = f"{selection.limit:,}"
    special = ", ".join(tokens.about["special"][:3]) if tokens else ""
    # What is the matter, and what follows if the rows stay.
    wording = {
        "refused": ("refused by the model's chat template", ""),
        "answerless": (f"with the whole answer past the limit of {limit} tokens", ""),
        "truncated": (
            f"longer than the limit of {limit} tokens",
            "A cut answer doesn't teach the model to stop.",
        ),
        "duplicates": ("repeating an earlier one", "Repeats count more than once in training."),
        "overlap": (
            "with a prompt that is also in the validation file",
            "Validation will look better than it is.",
        ),
        "special_tokens": (
            f"with a special token in the text, such as {special}",
            "The model reads it as that token, not as letters.",
        ),
        "dropped_text": (
            "with a message whose text the model's chat template drops",
            "The model never sees that text. Some templates drop a later system message, or words beside a call.",
        ),
        "unoffered_calls": (
            "with a call to a tool that the row does not offer",
            "The model learns to make tools up.",
        ),
    }
    for name, (what, consequence) in wording.items():
        mask = selection.marks.get(name)
        if mask is None or not (count := int(mask.sum())):
            continue
        remedies = []
        if name in ("answerless", "truncated") and selection.lengths is not None:
            needed = _round_up(selection.lengths.max(), context)
            if needed > selection.limit:
                remedies.append(Remedy(f"Raise the limit to {needed:,}", {"max_length": needed}))
        where = _first_lines(selection, mask)
        if name in config.leave_out:
            undo = Remedy("Keep them", {"leave_out": [other for other in config.leave_out if other != name]})
            yield Finding(
                name, "info", f"Left out: {counted(count, 'row')} {what} ({where}).", count, (undo,)
            )
        elif not consequence:
            yield Finding(
                name,
                "warning",
                f"Left out: {counted(count, 'row')} {what} ({where}).",
                count,
                tuple(remedies),
            )
        else:
            remedies.append(Remedy("Leave them out", {"leave_out": [*config.leave_out, name]}))
            text = f"{counted(count, 'row')} {what} ({where}). {consequence}"
            yield Finding(name, "warning", text, count, tuple(remedies))


def _thoughts(selection: Selection) -> Iterator[Finding]:
    tokens = selection.tokens
    if not tokens or not tokens.about["thinking"] or selection.dataset.kind == "text":
        return
    setting = tokens.about["thinking"]
    has_switch = tokens.about["has_switch"]
    to_auto = (Remedy("Set thinking to auto", {"thinking": "auto"}),)
    thinking = int((tokens.flagged(THOUGHT) & selection.kept).sum())
    rows = counted(thinking, "row")
    if thinking and setting == "off":
        text = f"Thinking is off, so the reasoning in {rows} is left out."
        yield Finding("thoughts_left_out", "info", text, thinking, to_auto)
    elif thinking and not tokens.about["has_own_thoughts"]:
        text = (
            f"This model's template has no place for reasoning, so in {rows} it is trained as text: "
            "in the tags that it has, or else in <think> tags."
        )
        remedy = Remedy("Leave the reasoning out", {"thinking": "off"})
        yield Finding("thoughts_as_text", "info", text, thinking, (remedy,))
    empty = tokens.flagged(EMPTY_THOUGHT) & selection.kept
    if count := int(empty.sum()):
        text = (
            f"{counted(count, 'row')} with an answer that has no reasoning ({_first_lines(selection, empty)}). "
            "The model is asked to think there, so it learns to leave its thoughts empty."
        )
        yield Finding(
            "empty_thoughts", "warning", text, count, to_auto if has_switch and setting == "on" else ()
        )
    plain = int(selection.kept.sum()) - thinking
    if plain and has_switch and setting == "auto":
        text = (
            f"Training has thinking on for the {rows} with reasoning, and off for the {plain:,} without. "
            "Chat and exports will have it on."
            if thinking
            else "No row has reasoning, so training has thinking off. Chat and exports will have it off too."
        )
        yield Finding("thinking_off", "info", text, plain)
    elif plain and not has_switch and not count and tokens.about["has_own_thoughts"]:
        text = f"This model's template has a place for reasoning. {counted(plain, 'row')} without any will teach it to answer at once."
        yield Finding("no_thoughts", "info", text, plain)


def _assumptions(selection: Selection, config: DataConfig) -> Iterator[Finding]:
    dataset = selection.dataset
    tokens = selection.tokens
    if tokens and (count := int(tokens.flagged(TOOLS_AS_TEXT).sum())):
        text = f"This model's template has no place for tools, so in {counted(count, 'row')} they are written as tagged text."
        yield Finding("tools_as_text", "info", text, count)
    if tokens and (count := int(tokens.flagged(TAGGED_CALLS).sum())):
        text = (
            f"In {counted(count, 'row')}, calls or results in <tool_call> and <tool_response> tags are trained in "
            "this model's own form. A system prompt that describes those tags stays as it is."
        )
        yield Finding("tagged_calls", "info", text, count)
    if not config.encoding and (
        guessed := [e for e in dataset.about["encodings"] if not e.startswith("utf")]
    ):
        text = (
            f"The text is not Unicode, and was read as {guessed[0]}. If letters look wrong, set the encoding."
        )
        yield Finding(
            "guessed_encoding", "warning", text, remedies=(Remedy("Read as UTF-8", {"encoding": "utf-8"}),)
        )
    if unused := dataset.about["unused"]:
        more = ", …" if len(unused) > 8 else ""
        text = f"Columns not used: {', '.join(map(quoted, unused[:8]))}{more}."
        remedies = tuple(
            Remedy(
                f"Train on {quoted(name)} as reasoning",
                {"columns": dataset.about["mapping"] | {"reasoning": name}},
            )
            for name in unused
            if columns.plain(name) in columns.REASONING and dataset.kind == "conversations"
        )
        yield Finding("unused_columns", "info", text, remedies=remedies)
    for note in dataset.notes:
        yield Finding("note", "info", note)

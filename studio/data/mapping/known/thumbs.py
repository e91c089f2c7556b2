"""Answers with a thumb up or down."""

from studio.data import columns
from studio.data.mapping.conditions import verdict
from studio.data.mapping.formats import whole_number
from studio.data.mapping.known.entry import Columns, all_named, used
from studio.data.mapping.sample import Sample
from studio.data.messages import as_text
from studio.results.data import Finding, Remedy

_THUMBS = "thumbs thumbsup thumb feedback userfeedback liked isgood good desirable ktotag ktolabel vote label rating"


def thumbs_column(sample: Sample, parts: Columns) -> str | None:
    """A left-over column that gives each answer a thumb up or down."""
    taken = used(sample, parts)
    if "label" in columns.plain(parts.get("response", "")):  # `label` is then the number of that answer.
        taken.add(sample.named("label") or "")
    return next((name for name in all_named(sample, _THUMBS, taken) if _has_thumbs(sample, name)), None)


def _has_thumbs(sample: Sample, name: str) -> bool:
    values = sample.values(name)
    if not values or not all(map(verdict, values)) or set(name) & set("=!<>"):
        return False
    words = {as_text(value).casefold() for value in values}
    is_sentiment = columns.plain(name) == "label" and words & {"positive", "negative"}
    is_scale = columns.plain(name) == "rating" and words & {"0", "1", "0.0", "1.0"} and "-1" not in words
    return not (is_sentiment or is_scale)


def about_thumbs(sample: Sample, name: str) -> tuple[str, Finding]:
    """The condition that good answers meet. Where only the bad ones are marked, a blank is good."""
    marks = sample.values(name)
    marks_only_bad = len(marks) < len(sample.rows) and "true" not in map(verdict, marks)
    condition = f"{name} != false" if marks_only_bad else f"{name} = true"
    text = f"The answers have thumbs up and down, so only rows where {condition} are trained."
    keep_all = Remedy("Keep them all", {"where": []})
    is_numbered = columns.plain(name) == "label" and whole_number(sample.first(name)) is not None
    has_unmarked = any(name in row and not as_text(row[name]).strip() for row in sample.rows)
    if has_unmarked and not (marks_only_bad or is_numbered):
        text += " Rows without a thumb are left out too."
        remedies: tuple[Remedy, ...] = (
            Remedy("Keep the unmarked rows", {"where": [f"{name} != false"]}),
            Remedy("That is right", {"where": [condition]}),
        )
        return condition, Finding("thumbs", "warning", text, remedies=remedies)
    if not is_numbered or marks_only_bad:
        return condition, Finding("thumbs", "info", text, remedies=(keep_all,))
    text = f"Only rows where {name} is 1 are trained, as if 1 marked the good answers."
    remedies = (
        Remedy("That is right", {"where": [condition]}),
        Remedy("1 marks the bad ones", {"where": [f"{name} = false"]}),
        keep_all,
    )
    return condition, Finding("thumbs", "warning", text, remedies=remedies)

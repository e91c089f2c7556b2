"""Rows that make no example."""

from collections.abc import Iterator

from studio.config import DataConfig
from studio.data.findings.wording import first_lines
from studio.data.rows import Fault, counted, quoted
from studio.data.selection import Selection
from studio.results.data import Finding, Remedy

_FAULTS = {
    Fault.UNREADABLE: "unreadable",
    Fault.ENCODING: "bytes that are not text in the file's encoding",
    Fault.MALFORMED: "a part is missing or malformed",
    Fault.EMPTY_ANSWER: "the answer is empty",
    Fault.IDENTICAL_PAIR: "the chosen and the rejected answer are identical",
    Fault.NO_WINNER: "no answer is marked as better than another",
    Fault.UNKNOWN_ROLE: "a speaker's role is unknown",
    Fault.UNFINISHED_THOUGHT: "a thought is cut off, or no answer follows it",
    Fault.MEDIA: "a message holds a picture, a sound or a file, and only text can be trained on",
}


def faults(selection: Selection, config: DataConfig) -> Iterator[Finding]:
    dataset = selection.dataset
    for fault, why in _FAULTS.items():
        mask = dataset.faults == fault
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
        elif fault == Fault.ENCODING and config.encoding:
            remedies = (Remedy("Detect the encoding", {"encoding": None}),)
        text = f"{counted(count, 'row')} left out: {why} ({first_lines(selection, mask)})."
        yield Finding(fault.name.lower(), "warning", text, count, remedies)
    filtered = dataset.faults == Fault.FILTERED
    if config.where and (count := int(filtered.sum())):  # A detected condition brings its own finding.
        text = f"Left out: {counted(count, 'row')} not meeting {' and '.join(config.where)} ({first_lines(selection, filtered)})."
        yield Finding("filtered", "info", text, count, (Remedy("Keep them", {"where": []}),))

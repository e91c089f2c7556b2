"""Phrases that findings share."""

import numpy as np

from studio.config import DataConfig
from studio.data.rows import counted, shown
from studio.data.selection import Selection
from studio.results.data import Finding, Remedy

_ALIKE = 100  # rows in which to look for three different lines


def first_lines(selection: Selection, mask: np.ndarray) -> str:
    rows = np.flatnonzero(mask)
    first = rows[:_ALIKE].tolist()
    places = list(dict.fromkeys(map(selection.dataset.place, first)))  # Unfolded rows share their line.
    several = len(selection.dataset.about["files"]) > 1
    named = shown(len(places), 3)
    lines = ", ".join(f"{line} of {file}" if several else str(line) for file, line in places[:named])
    has_more = len(places) > named or len(rows) > _ALIKE
    return f"line{'s' if len(places) > 1 else ''} {lines}{', …' if has_more else ''}"


def marked(
    selection: Selection, config: DataConfig, name: str, what: str, consequence: str, *remedies: Remedy
) -> Finding:
    """About the rows with a mark that `leave_out` can name. `consequence` is what follows if they stay."""
    mask = selection.marks[name]
    count = int(mask.sum())
    rows = f"{counted(count, 'row')} {what} ({first_lines(selection, mask)})."
    if name in config.leave_out:
        undo = Remedy("Keep them", {"leave_out": [other for other in config.leave_out if other != name]})
        return Finding(name, "info", f"Left out: {rows}", count, (undo,))
    if not consequence:
        return Finding(name, "warning", f"Left out: {rows}", count, remedies)
    if (selection.kept & ~mask).any():
        remedies += (Remedy("Leave them out", {"leave_out": [*config.leave_out, name]}),)
    return Finding(name, "warning", f"{rows} {consequence}", count, remedies)

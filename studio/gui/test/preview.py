"""A file's first rows, as a test would read them."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from studio.config import DataConfig
from studio.data.dataset import Dataset
from studio.data.examples import Document, Example, conversations
from studio.data.mapping.interpreter import ColumnsNeeded
from studio.errors import StudioError
from studio.events import Monitor
from studio.gui.widgets import one_line
from studio.jobs import drafts
from studio.runs.folder import RunFolder
from studio.scoring.reading import read_as_run

ROWS = 50
_NO_ANSWERS = "Read as plain text, these rows have no answers to mark, so only their loss is measured."
_NO_ANSWERS_REMEDY = (
    "Choose the answer's column above or, to have the model fill it in, use Predict under Tools."
)


@dataclass(frozen=True)
class Preview:
    about: dict[str, Any]  # the columns, and how they are read
    headings: list[str]
    rows: list[list[str]]
    problem: str = ""


def preview(data: DataConfig, source: str, monitor: Monitor) -> Preview:
    doubt = ""
    try:
        data = read_as_run(data, RunFolder.holding(source) if source else None, monitor, ROWS, source=source)
    except StudioError as error:  # The columns must be offered all the same.
        doubt = f"{error.cause} {_NO_ANSWERS_REMEDY}"
    try:
        dataset = Dataset.open(drafts.corrected(data), monitor, limit=ROWS)
    except ColumnsNeeded as needed:
        return Preview(needed.about, needed.names, needed.rows, f"{needed.reason} Choose the columns above.")
    rows = [_sides(example) for example in islice(dataset.examples(), ROWS)]
    problem = doubt if rows else f"None of the first rows can be used. {dataset.record(0)['reason']}"
    if rows and dataset.kind == "text":
        problem = f"{_NO_ANSWERS} {_NO_ANSWERS_REMEDY}"
    return Preview(dataset.about, ["Prompt", "Expected answer"], rows, problem)


def _sides(example: Example) -> list[str]:
    if isinstance(example, Document):
        return [one_line(example.text), ""]
    *prompt, answer = conversations(example)[0]
    calls = ", ".join(call["function"]["name"] for call in answer.get("tool_calls") or ())
    sides = prompt[-1]["content"] if prompt else "", answer["content"] or calls
    return list(map(one_line, sides))

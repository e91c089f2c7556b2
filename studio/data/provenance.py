"""The columns that say where a written row is from. They are about the row, and no part of its example."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from studio.results.documents import Passage, TeacherRecord
from studio.runs.folder import RunFolder


@dataclass(frozen=True)
class Provenance:
    """Each field is a column, and empty where a row lacks it."""

    source: str = ""  # the file, the page and the headings
    source_text: str = ""  # the passage
    written_by_model: str = ""  # the model that wrote the answer
    fact: str = ""  # the words that any right answer has
    teacher_model_answer: str = ""  # what the teacher said, where the answer is the user's own

    @staticmethod
    def of(cells: Mapping[str, Any]) -> "Provenance":
        names = (field.name for field in fields(Provenance))
        return Provenance(**{name: str(cells[name]) for name in names if cells.get(name) is not None})


def provenance_columns(names: Collection[str]) -> list[str]:
    """Alone, `source` and `source_text` are a translation's as often."""
    if "written_by_model" not in names and "teacher_model_answer" not in names:
        return []
    return [field.name for field in fields(Provenance) if field.name in names]


def written_row(
    question: str, answer: str, passage: Passage, written_by_model: str, fact: str = ""
) -> dict[str, str]:
    row = {"question": question, "answer": answer, "source": passage.source, "source_text": passage.text}
    return row | {"written_by_model": written_by_model} | ({"fact": fact} if fact else {})


def teacher_of(run: RunFolder) -> TeacherRecord | None:
    """The model that wrote the run's data, if one did."""
    return TeacherRecord.load(run.sources)

"""A run's exam is its validation file. Unlike the training data it is changed in place, a line at a time."""

import json
from dataclasses import dataclass
from pathlib import Path

from studio import files, paths
from studio.config import DataConfig
from studio.data.answers import folded
from studio.data.dataset import Dataset
from studio.data.examples import Conversation
from studio.data.provenance import Provenance
from studio.data.rows import quoted
from studio.errors import StudioError
from studio.events import Monitor

MAX_CHARS = 10_000  # of a question, and of its answer


@dataclass(frozen=True)
class ExamRow:
    line: int
    question: str
    answer: str
    provenance: Provenance


def exam_rows(data: DataConfig, monitor: Monitor) -> list[ExamRow]:
    return _rows(Dataset.open(data, monitor, validation=True))


def add_question(data: DataConfig, question: str, answer: str, monitor: Monitor) -> Path:
    """Returns the exam's file."""
    question = question.strip()
    answer = answer.strip()
    if not (question and answer) or max(len(question), len(answer)) > MAX_CHARS:
        raise StudioError(f"A question and its answer each need from 1 to {MAX_CHARS:,} characters.")
    path, exam = _opened(data, monitor)
    mapping = exam.about["mapping"]
    names = [mapping.get("prompt"), mapping.get("response")]
    if len(mapping) > 2 or not set(names) <= set(exam.about["columns"]):
        raise StudioError(f"{path.name} has more than a question and an answer.", "Add a row to it by hand.")
    for dataset, fault in ((exam, "is in the exam already"), (Dataset.open(data, monitor), "is trained on")):
        if any(folded(row.question) == folded(question) for row in _rows(dataset)):
            raise StudioError(f"{quoted(question)} {fault}.", "Ask it in other words.")
    row = json.dumps(dict(zip(names, (question, answer), strict=True)), ensure_ascii=False)
    _write(path, [path.read_bytes().rstrip(), b"\n", row.encode(errors="replace"), b"\n"])
    return path


def remove_question(data: DataConfig, row: ExamRow, monitor: Monitor) -> None:
    path, exam = _opened(data, monitor)
    rows = _rows(exam)
    if row not in rows:
        raise StudioError(f"{path.name} has changed meanwhile.", "Open the exam again.")
    if len(rows) == 1:
        raise StudioError("An exam needs at least one question.", "Add another first.")
    lines = path.read_bytes().splitlines(keepends=True)
    _write(path, lines[: row.line - 1] + lines[row.line :])


def _opened(data: DataConfig, monitor: Monitor) -> tuple[Path, Dataset]:
    if not data.validation_path:
        raise StudioError("This run has no exam.", "Name its file in data.validation_path.")
    path = paths.expand(data.validation_path)
    exam = Dataset.open(data, monitor, validation=True)
    if not (path.is_file() and exam.about["encodings"] == ["utf-8"] and _has_row_a_line(path)):
        raise StudioError(
            f"{path.name} is not JSON Lines in UTF-8.", "Change it in the program that made it."
        )
    return path, exam


def _has_row_a_line(path: Path) -> bool:
    lines = filter(None, map(bytes.strip, path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()))
    return all(line.startswith(b"{") and line.endswith(b"}") for line in lines)


def _rows(dataset: Dataset) -> list[ExamRow]:
    numbers = dataset.usable.nonzero()[0].tolist()
    return [
        ExamRow(
            dataset.place(number)[1],
            example.messages[-2]["content"],
            example.messages[-1]["content"],
            Provenance.of(dataset.cells(number)),
        )
        for number, example in zip(numbers, dataset.examples(), strict=True)
        if isinstance(example, Conversation) and len(example.messages) > 1
    ]


def _write(path: Path, pieces: list[bytes]) -> None:
    with files.new_file(path.resolve()) as staged:
        staged.write_bytes(b"".join(pieces))

"""Looking through a dataset: its report, a line about each row, search, and saving it in one plain shape."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from studio import files, paths
from studio.config import DataConfig
from studio.data.dataset import Dataset
from studio.data.edits import Edit
from studio.data.examples import Conversation, Document, Example, Message, from_record, to_record
from studio.data.findings import find, measure
from studio.data.messages import as_text
from studio.data.provenance import Provenance, provenance_columns
from studio.data.selection import Selection
from studio.data.sources.locate import LARGE_DOWNLOAD
from studio.data.sources.remote import RemoteFile
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.data import DataReport, Problem

_SUMMARY_CHARS = 200


class Inspection:
    def __init__(
        self, config: DataConfig, selection: Selection, objective: str | None, context: int | None
    ) -> None:
        self.config = config
        self.selection = selection
        self.objective = objective
        self.dataset = dataset = selection.dataset
        self.doubtful = selection.doubtful()
        # Without its problems, which can be millions.
        self.report = DataReport(
            shape=dataset.shape,
            kind=dataset.kind,
            rows=len(dataset),
            usable=int(selection.kept.sum()),
            complete=dataset.about["complete"],
            columns=tuple(dataset.about["columns"]),
            mapping=dataset.about["mapping"],
            findings=tuple(find(selection, config, objective, context)),
            lengths=measure(selection, context),
            task=selection.answers.task,
            labels=selection.label_counts(),
        )

    def problems(self) -> Iterator[Problem]:
        for row in np.flatnonzero(~self.selection.kept).tolist():
            yield Problem(*self.dataset.place(row), self.selection.remark(row))

    def row_at(self, line: int) -> int:
        """The first row that starts on this line, or else the one that runs through it."""
        lines = self.dataset.index["line"].astype(np.int64)
        return int(np.where(lines <= line, lines, -1).argmax())

    def title(self, row: int) -> str:
        return self.dataset.title(row)

    def state(self, row: int) -> str:
        """What the user has done to the row, if anything."""
        return self.dataset.applied[row].state if row in self.dataset.applied else ""

    @property
    def has_exam(self) -> bool:
        """Whether a model wrote the rows, and some are set apart in a validation file."""
        is_written = any(provenance_columns(one.about["columns"]) for one in self._datasets())
        return is_written and self.selection.validation is not None

    def provenance(self, row: int) -> Provenance:
        is_written = provenance_columns(self.dataset.about["columns"])
        return Provenance.of(self.dataset.cells(row)) if is_written else Provenance()

    def edits(self) -> list[tuple[Edit, int | None]]:
        """Every edit, oldest first, with the row that it is applied to."""
        rows = {edit.target: row for row, edit in self.dataset.applied.items()}
        return [(edit, rows.get(target)) for target, edit in self.dataset.edits.items()]

    def place_of_edit(self, row: int | None) -> str:
        if row is None:
            return "Not applied" if self.dataset.about["complete"] else "Not read yet"
        return self.title(row)

    def _datasets(self) -> list[Dataset]:
        held = self.selection.validation
        return [self.dataset] if held is None else [self.dataset, held]

    def local_files(self) -> list[Path]:
        return [path for one in self._datasets() for path in one.paths if not isinstance(path, RemoteFile)]

    def large_download(self) -> int:
        """The bytes that all of the data would still take to fetch, if the user should be asked first."""
        size = sum(one.download_bytes for one in self._datasets())
        return size if size > LARGE_DOWNLOAD and not self.report.complete else 0

    def _example(self, row: int) -> Example | None:
        """Also of a row that the user has left out."""
        record = self.dataset.record(row)
        stored = record if self.dataset.usable[row] else record.get("example")
        return from_record(stored) if stored else None

    def plain_columns(self) -> tuple[str | None, str | None]:
        """The columns that are the prompt and the answer as they stand, where there are such."""
        mapping = self.report.mapping
        chosen = (
            mapping.get("prompt") or mapping.get("text"),
            mapping.get("response") or mapping.get("chosen"),
        )
        asked, answered = (name if name in self.report.columns else None for name in chosen)
        return asked, answered

    def summary(self, row: int) -> tuple[str, str]:
        """The start of the row's prompt and of its answer, each on one line."""
        example = self._example(row)
        if example is None:
            cells = self.dataset.cells(row)
            asked, answered = (cells.get(name or "") for name in self.plain_columns())
            if isinstance(asked, str):
                return _brief(asked), _brief(as_text(answered))
            return _brief(self.dataset.record(row)["row"]), ""
        if isinstance(example, Document):
            return _brief(example.text), ""
        messages = example.messages if isinstance(example, Conversation) else example.prompt + example.chosen
        asked, answered = (
            next((_said(message) for message in messages if message["role"] == role), "")
            for role in ("user", "assistant")
        )
        return _brief(asked), _brief(answered)

    def turns(self, row: int) -> dict[str, list[tuple[str, str]]]:
        """Who says what in the row, under a title for each side. This needs no model."""
        example = self._example(row)
        if example is None:
            return {"As read": [("", self.dataset.record(row)["row"])]}
        if isinstance(example, Document):
            return {"Text": [("", example.text)]}
        sides = (
            {"Conversation": example.messages}
            if isinstance(example, Conversation)
            else {"Chosen": example.prompt + example.chosen, "Rejected": example.prompt + example.rejected}
        )
        return {
            title: [(m["role"], _thought(m) + _said(m)) for m in messages]
            for title, messages in sides.items()
        }

    def search(self, text: str, monitor: Monitor) -> np.ndarray:
        """Marks the rows that hold `text`, in any letter case."""
        text = text.casefold()
        stored = json.dumps(text, ensure_ascii=False)[1:-1]
        found = np.zeros(len(self.dataset), bool)
        for row, line in enumerate(self.dataset.lines()):
            if row % 1000 == 0:
                monitor.check()
            if stored in line.decode().casefold():  # Quick, but it also finds the keys of the record.
                found[row] = any(text in value.casefold() for value in _strings(json.loads(line)))
        return found

    def save(self, path: Path, monitor: Monitor) -> None:
        """Writes the examples that training would use, in order, as JSON Lines."""
        sources = self.local_files()
        sources += [paths.expand(self.config.edits)] if self.config.edits else []
        if path.is_dir() or (path.exists() and any(one.exists() and path.samefile(one) for one in sources)):
            raise StudioError(f"{path} is a folder, or the data itself.", "Save under another name.")
        with files.new_file(path) as staged, staged.open("w", encoding="utf-8", newline="\n") as file:
            for done, example in enumerate(self.dataset.examples(self.selection.kept)):
                if done % 1000 == 0:
                    monitor.progress("Saving", done, self.report.usable, "rows")
                record = {"text": example.text} if isinstance(example, Document) else to_record(example)
                # Other tools split lines at these characters too.
                file.write(json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n")


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _thought(message: Message) -> str:
    thought = message.get("reasoning_content")
    return f"<think>\n{thought}\n</think>\n" if thought else ""


def _said(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    written = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
    return "\n".join(filter(None, [message["content"], *written]))


def _brief(text: str) -> str:
    return " ".join(text[: 4 * _SUMMARY_CHARS].split())[:_SUMMARY_CHARS]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        children = value if isinstance(value, list) else [v for key, v in value.items() if key != "role"]
        for child in children:
            yield from _strings(child)

"""The answers that the user picked or corrected in chat, kept as data to train on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from studio import files, paths
from studio.config import RunConfig
from studio.data.examples import Message, Tools
from studio.errors import StudioError

Messages = Sequence[Mapping[str, Any]]
FeedbackRow = dict[str, Any]


@dataclass(frozen=True)
class Collection:
    """A JSONL file in the user's data folder, and the objective that learns from it."""

    noun: str
    objective: str

    @property
    def path(self) -> Path:
        return paths.data_dir() / "chat" / f"{self.noun}s.jsonl"

    def count(self) -> int:
        return len(self._lines())

    def add(self, row: FeedbackRow, replacing: FeedbackRow | None = None) -> None:
        """`replacing` is a row added earlier, about which the user has changed their mind."""
        with FileLock(self.path.with_suffix(".lock")), files.new_file(self.path) as staged:
            lines = self._lines()
            if replacing and _line(replacing) in lines:
                lines.remove(_line(replacing))
            staged.write_bytes(b"".join(line + b"\n" for line in [*lines, _line(row)]))

    def run_config(self, model: str) -> RunConfig:
        return RunConfig.parse(
            {"model": model, "data": {"path": str(self.path)}, "objective": {"kind": self.objective}}
        )

    def _lines(self) -> list[bytes]:
        return (
            [line for line in self.path.read_bytes().splitlines() if line.strip()]
            if self.path.exists()
            else []
        )


PREFERENCES = Collection("preference", "dpo")
CORRECTIONS = Collection("correction", "sft")


def preference(prompt: Messages, chosen: Message, rejected: Message, tools: Tools = None) -> FeedbackRow:
    if not has_said(chosen) or not has_said(rejected) or chosen == rejected:
        raise StudioError("A preference needs two different answers.", "Ask again, or correct one instead.")
    return _offering(tools, {"prompt": list(prompt), "chosen": [chosen], "rejected": [rejected]})


def correction(prompt: Messages, answer: str, tools: Tools = None) -> FeedbackRow:
    """The text replaces all of the answer: a thought that led to another one would teach the wrong thing."""
    if not answer.strip():
        raise StudioError("The corrected answer is empty.", "Write the answer that you wanted.")
    # The model's earlier answers are only context: the user did not vouch for them.
    context = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return _offering(tools, {"messages": [*context, {"role": "assistant", "content": answer.strip()}]})


def has_said(answer: Message) -> bool:
    """A thought alone is no answer."""
    return bool(answer["content"] or answer.get("tool_calls"))


def _offering(tools: Tools, row: FeedbackRow) -> FeedbackRow:
    return row | {"tools": tools} if tools else row


def _line(row: FeedbackRow) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode()

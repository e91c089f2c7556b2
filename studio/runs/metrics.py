"""A run's history on disk: numbers in metrics.jsonl, and the other events in events.jsonl."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from studio import files
from studio.events import CheckpointSaved, Evaluation, Event, Log, Samples, Step

METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
_STEP_FIELDS = [field.name for field in fields(Step) if field.name != "extra"]


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines: a kill or a full disk may have cut the last one short."""
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row


def _line(row: dict[str, Any]) -> str:
    # JSON has no NaN, so a skipped step's loss is null.
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite) + "\n"


class Recorder:
    """Appends a run's events, after dropping those past `step`, which a resumed run will redo."""

    def __init__(self, folder: Path, step: int, *, tensorboard: bool = False) -> None:
        self._folder = folder
        self._step = step
        for name in (METRICS, EVENTS):
            kept = [row for row in _rows(folder / name) if step and row["step"] <= step]
            files.write_text(folder / name, "".join(map(_line, kept)))
        self._board: Any = None
        if tensorboard:
            from tensorboardX import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def record(self, event: Event) -> None:
        row: dict[str, Any]
        match event:
            case Step():
                self._step = event.step
                name = METRICS
                row = {**{key: getattr(event, key) for key in _STEP_FIELDS}, **event.extra}
            case Evaluation():
                extra = {f"eval_{key}": value for key, value in event.extra.items()}
                name = METRICS
                row = {"step": event.step, "eval_loss": event.eval_loss, **extra}
            case CheckpointSaved():
                name = EVENTS
                row = {"kind": "checkpoint", "step": event.step}
            case Samples():
                name = EVENTS
                row = {"kind": "samples", **asdict(event)}
            case Log():
                name = EVENTS
                row = {"kind": "log", "step": self._step, **asdict(event)}
            case _:
                return
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.write(_line(row))
        if self._board and name == METRICS:
            for key in row.keys() - {"step"}:
                self._board.add_scalar(key, row[key], row["step"])


def replay(folder: Path) -> list[Event]:
    """The recorded events, in the order of their steps."""
    events: list[tuple[int, Event]] = []
    for row in _rows(folder / METRICS):
        row = {key: math.nan if value is None else value for key, value in row.items()}
        step = row["step"]
        if "eval_loss" in row:
            extra = {key.removeprefix("eval_"): value for key, value in row.items() if key != "step"}
            events.append((step, Evaluation(step, extra.pop("loss"), extra)))
        elif all(key in row for key in _STEP_FIELDS):
            events.append((step, Step(**{key: row.pop(key) for key in _STEP_FIELDS}, extra=row)))
    for row in _rows(folder / EVENTS):
        match row:
            case {"kind": "checkpoint", "step": step}:
                events.append((step, CheckpointSaved(step, folder / "checkpoints" / f"step-{step}")))
            case {"kind": "samples", "step": step, "prompts": prompts, "answers": answers}:
                events.append((step, Samples(step, tuple(prompts), tuple(answers))))
            case {"kind": "log", "step": step, "text": text, "level": level}:
                events.append((step, Log(text, level)))
    return [event for _, event in sorted(events, key=lambda pair: pair[0])]

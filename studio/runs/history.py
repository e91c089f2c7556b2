"""A run's events, gathered into curves. A live run and a finished one take the same path."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Self

from studio.config import RunConfig
from studio.events import CheckpointSaved, Evaluation, Event, Log, RunStarted, Samples, Step
from studio.runs.checkpoint import checkpoint_step
from studio.runs.folder import RunFolder
from studio.runs.known import notice

RECENT_STEPS = 50


class RunHistory:
    def __init__(self, config: RunConfig | None = None, path: Path | None = None) -> None:
        self.config = config
        self.path = path
        self.name = self.error = ""
        self.state = "running"
        self.total_steps = 0
        self._detour = -1  # the last step after which there was other work
        self.curves: dict[str, tuple[array[float], array[float]]] = {}
        self.checkpoints: list[int] = []
        self.samples: list[Samples] = []
        self.log: list[Log] = []

    @classmethod
    def load(cls, path: Path) -> Self:
        folder = RunFolder(path)
        record = cls(folder.config(), folder.path)
        status = folder.status()
        notice(folder)
        record.name = status.name
        record.state = status.state
        record.error = status.error
        record.total_steps = status.total_steps
        for event in folder.history():
            record.add(event)
        return record

    def add(self, event: Event) -> None:
        match event:
            case Step():
                values = {**vars(event), **event.extra}
                del values["step"], values["extra"]
                seconds = event.elapsed_s - (self.latest("elapsed_s") or 0)
                # The time of a validation or a checkpoint is not the speed of the step after it.
                timed = self.curves["tokens_per_s"][0][-1] if "tokens_per_s" in self.curves else 0
                if seconds > 0 and (self._detour != event.step - 1 or timed < event.step - 1):
                    values["tokens_per_s"] = (event.tokens - (self.latest("tokens") or 0)) / seconds
                self._append(event.step, values)
            case Evaluation():
                extra = {f"eval_{key}": value for key, value in event.extra.items()}
                self._append(event.step, {"eval_loss": event.eval_loss, **extra})
                self._note(event.step, f"validation loss {event.eval_loss:.4f}")
            case RunStarted():
                self.path = event.run_dir
                self.total_steps = event.total_steps
                self._rewind(event.step or -1)
            case CheckpointSaved():
                self.checkpoints.append(event.step)
                self._note(event.step, "saved a checkpoint")
            case Samples():
                self.samples.append(event)
            case Log():
                self.log.append(event)

    def curve(self, key: str) -> tuple[Sequence[float], Sequence[float]]:
        """Copies of the steps and the values: the arrays cannot grow while numpy looks at them."""
        steps, values = self.curves.get(key, ((), ()))
        return steps[:], values[:]

    def kept_checkpoints(self) -> list[int]:
        """The steps whose checkpoints have not been rotated away."""
        return [checkpoint_step(path) for path in RunFolder(self.path).checkpoints()] if self.path else []

    def latest(self, key: str) -> float | None:
        return self.curves[key][1][-1] if key in self.curves else None

    def validation_loss(self, step: int | None) -> float | None:
        """At `step` or, if it has none, the latest."""
        steps, losses = self.curves.get("eval_loss", ((), ()))
        return losses[steps.index(step)] if step is not None and step in steps else self.latest("eval_loss")

    @property
    def step(self) -> int:
        return int(self.curves["loss"][0][-1]) if "loss" in self.curves else 0

    def speed(self) -> float | None:
        """Tokens a second, of late."""
        return (
            median(self.curves["tokens_per_s"][1][-RECENT_STEPS:]) if "tokens_per_s" in self.curves else None
        )

    def seconds_left(self) -> float | None:
        steps, times = (part[-RECENT_STEPS:] for part in self.curves.get("elapsed_s", ((), ())))
        if len(set(steps)) < 2:
            return None
        return (self.total_steps - self.step) * (times[-1] - times[0]) / (steps[-1] - steps[0])

    def _note(self, step: int, text: str) -> None:
        self._detour = step
        self.log.append(Log(f"Step {step:,}: {text}"))

    def _append(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if isinstance(value, (int, float)):
                steps, numbers = self.curves.get(key) or self.curves.setdefault(key, (array("d"), array("d")))
                steps.append(step)
                numbers.append(value)

    def _rewind(self, step: int) -> None:
        """A resumed run takes the steps after its checkpoint again."""
        kept = {key: bisect_right(steps, step) for key, (steps, _) in self.curves.items()}
        self.curves = {k: (x[: kept[k]], y[: kept[k]]) for k, (x, y) in self.curves.items() if kept[k]}
        self.checkpoints = [saved for saved in self.checkpoints if saved <= step]
        self.samples = [samples for samples in self.samples if samples.step <= step]


def format_duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    hours = seconds / 3600
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if minutes < 60:
        return f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60:02} min" if hours < 48 else f"{hours / 24:.1f} days"

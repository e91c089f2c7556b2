"""Shows a job's events in a terminal: answers on standard output, all else on standard error."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any, Self, TextIO, cast

from tqdm import tqdm

from studio.cli import INTERRUPTED
from studio.cli.verdict import print_verdict
from studio.errors import Damaged
from studio.events import (
    CheckpointSaved,
    Evaluation,
    Event,
    HandedOver,
    Log,
    Progress,
    RunStarted,
    Step,
    Text,
)
from studio.results.evaluation import Verdict
from studio.results.training import RunResult
from studio.runs.folder import RunFolder

_TRAINING = "Training"


class _Preceded:
    """Calls `first` before each write. In a terminal, a result would otherwise begin on the bar's line."""

    def __init__(self, stream: TextIO, first: Callable[[], None]) -> None:
        self._stream = stream
        self._first = first

    def write(self, text: str) -> int:
        self._first()
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Console:
    def __init__(self) -> None:
        self._bar: Any = None
        self._label = ""
        self._total_steps = 0
        self._results = redirect_stdout(cast(TextIO, _Preceded(sys.stdout, self._close)))

    def __enter__(self) -> Self:
        self._results.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._results.__exit__(None, None, None)
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._label = ""

    def _progress(self, event: Progress, note: str = "") -> None:
        if event.label != self._label:
            self._close()
            self._label = event.label
            self._bar = tqdm(
                desc=event.label,
                initial=event.done,
                unit="B" if event.unit == "bytes" else f" {event.unit}",
                unit_scale=event.unit == "bytes",
                bar_format=None if event.total or event.unit else "{desc}...",
                leave=False,
                disable=None,  # no bars in a log file
                file=sys.stderr,
            )
        self._bar.total = event.total or None
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(event.done - self._bar.n)
        if event.total and event.done >= event.total:
            self._close()

    def _say(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)

    def show(self, event: Event) -> None:
        match event:
            case Progress():
                self._progress(event)
            case Log():
                self._say(f"Warning: {event.text}" if event.level == "warning" else event.text)
            case Text():
                print(event.text, end="", flush=True)
            case HandedOver():
                self._say(f"Following the run on {event.machine}. Closing this terminal does not stop it.")
            case RunStarted():
                self._total_steps = event.total_steps
                self._say(f"Training in {event.run_dir}")
            case Step():
                note = f"loss {event.loss:.4f}"
                self._progress(Progress(_TRAINING, event.step, self._total_steps, "steps"), note)
                if not sys.stderr.isatty() and event.step % max(1, self._total_steps // 100) == 0:
                    self._say(f"Step {event.step}/{self._total_steps}: {note}")
            case Evaluation():
                self._say(f"Step {event.step}: validation loss {event.eval_loss:.4f}")
            case CheckpointSaved():
                self._say(f"Saved {event.path}")


def report_run(result: RunResult) -> int:
    """Prints how the run ended, and returns the exit code for that."""
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, the leader speaks for all.
        _print_run(result)
    return 0 if result.state == "finished" else INTERRUPTED


def _print_run(result: RunResult) -> None:
    with suppress(Damaged):  # `whetstone eval` writes it afresh.
        verdict = Verdict.load(result.run_dir)
        if verdict:
            print_verdict(verdict)
    figures = {"loss": result.metrics.get("loss"), "validation loss": result.metrics.get("eval_loss")}
    if result.state != "finished":  # The latest validation was of an earlier step, and was shown then.
        del figures["validation loss"]
    summary = "".join(f", {label} {value:.4f}" for label, value in figures.items() if value is not None)
    kept = RunFolder(result.run_dir).result_step() if result.state == "finished" else None
    if kept not in (None, result.step):
        summary = f". The result is that of step {kept}{summary}"
    print(f"{result.state.capitalize()} at step {result.step}{summary}.")
    print(f"Run folder: {result.run_dir}")
    if result.state == "stopped":
        print("Continue it with `whetstone resume` and that folder.")

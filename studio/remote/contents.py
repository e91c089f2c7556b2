"""Which of a run's files travel, in either direction."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from studio import disk
from studio.errors import StudioError
from studio.results.evaluation import Verdict
from studio.runs import ownership
from studio.runs.checkpoint import TrainerState, checkpoint_step
from studio.runs.folder import MIRRORED, RunFolder
from studio.runs.metrics import METRICS


def needed_checkpoints(run: RunFolder) -> list[Path]:
    """The newest, those that the run may yet end with or has ended with, and any that its verdict recommends."""
    checkpoints = run.checkpoints()
    steps: set[int | None] = set()
    for newest in checkpoints[-1:]:
        with suppress(StudioError):
            state = TrainerState.read(newest)
            steps = {state.best_step, *state.earlier_results}
    with suppress(StudioError):
        verdict = Verdict.load(run.path)
        steps.add(verdict.use_step if verdict else None)
    named = {run.checkpoint(step) for step in steps if step}
    return [path for path in checkpoints if path in named or path == checkpoints[-1]]


def newest_step(run: RunFolder) -> int:
    """Of its checkpoints, or 0."""
    return max(map(checkpoint_step, run.checkpoints()), default=0)


def history(run: RunFolder) -> bytes:
    """With its times, so two copies of a run share only what was trained once and then copied."""
    path = run.path / METRICS
    return disk.read(path) if path.exists() else b""


def of_run(run: RunFolder, checkpoints: Collection[Path]) -> list[str]:
    """The run's own files, with those of `checkpoints` first: its history is then no older than they are."""
    entries = [*checkpoints, *(run.path / name for name in MIRRORED if name != "checkpoints")]
    own = [path for entry in entries if entry.exists() for path in ownership.divide(entry)[0]]
    return names_under(run.path, own)


def names_under(folder: Path, entries: Iterable[Path]) -> list[str]:
    """The files at or under `entries`, by their names from `folder`."""
    found = (path for entry in entries for path in (entry, *sorted(entry.rglob("*"))))
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]

"""Runs that wait their turn. The queue is one file, shared by the window and the command line."""

import difflib
import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from studio import disk, files, paths
from studio.config import RunConfig
from studio.config.base import setting_names
from studio.config.run import EDITS_SUFFIX
from studio.errors import Cancelled, StudioError, explain
from studio.events import Event, HandedOver, Monitor, RunStarted
from studio.models.lineage import fixed_tuning, with_inherited_split
from studio.remote import machines
from studio.remote.link import has_work, runs_on
from studio.remote.machines import Machine
from studio.remote.ssh import Unavailable
from studio.results.scores import TaskScore
from studio.results.training import RunResult
from studio.runs.catalog import summarize
from studio.runs.compare import on_different_rows
from studio.runs.folder import RunFolder, default_name

FORMAT_VERSION = 1
MAX_SWEEP = 100
UNRANKED = (
    "A sweep is not ranked when its runs' validation losses measure different things: the runs differ in "
    "their held-out examples, or in a setting that defines the loss, such as DPO's beta. Judge them by their answers."
)
UNLIKE_SCORES = "A sweep's scores were measured on different rows, so they do not decide its places."


@dataclass(frozen=True)
class QueuedRun:
    """It waits until it has a `run_dir` or an `error`, so a kill before training begins loses nothing."""

    id: str
    name: str
    settings: dict[str, Any]
    sweep: str = ""  # shared by the runs of one sweep
    run_dir: str = ""
    error: str = ""

    @property
    def waiting(self) -> bool:
        return not (self.run_dir or self.error)

    @property
    def machine(self) -> str | None:
        return self.settings.get("machine")


@dataclass(frozen=True)
class Standing:
    item: QueuedRun
    state: str
    eval_loss: float | None = None
    rank: int | None = None  # among the finished runs of its sweep, from 1, if they can be compared
    error: str = ""
    eval_fingerprint: str = ""
    score: TaskScore | None = None

    @property
    def is_contender(self) -> bool:
        """Whether it is a finished run of a sweep, with something to rank it by."""
        has_result = self.eval_loss is not None or self.score is not None
        return bool(self.item.sweep) and self.state == "finished" and has_result


@dataclass(frozen=True)
class Taken(Event):
    """The first event of a run from the queue."""

    item: QueuedRun


def split(text: str) -> list[Any]:
    """The values in "8, 16". The settings parse numbers themselves, except where they are a fixed choice."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    return [int(word) if word.isdecimal() and len(word) < 20 else word for word in words]


def expand(config: RunConfig, sweep: Mapping[str, Sequence[Any]]) -> list[tuple[str, RunConfig]]:
    """A label and settings for each combination of the values."""
    if (count := math.prod(map(len, sweep.values()))) > MAX_SWEEP:
        raise StudioError(
            f"That sweep has {count:,} runs, and the limit is {MAX_SWEEP}.", "Give fewer values."
        )
    if not count:
        raise StudioError(
            "A setting of the sweep has no values.", "Give them with commas between, as in 8, 16."
        )
    if unknown := [key for key in sweep if key not in setting_names(RunConfig)]:
        nearest = difflib.get_close_matches(unknown[0], setting_names(RunConfig), 1, cutoff=0)[0]
        raise StudioError(f"There is no setting named {unknown[0]}.", f"Did you mean {nearest}?")
    _refuse_idle_settings(config, sweep)
    if "training.seed" in sweep:  # Losses on different rows could not be ranked.
        config = config.changed({"data.split_seed": with_inherited_split(config).split_seed})
    variants: list[tuple[str, RunConfig]] = []
    for values in itertools.product(*sweep.values()):
        changes = dict(zip(sweep, values, strict=True))
        variant = config.changed(changes)
        if all(variant.as_given() != other.as_given() for _, other in variants):
            variants.append((", ".join(f"{k.rpartition('.')[2]} {v}" for k, v in changes.items()), variant))
    if not (sweep and config.output_dir):
        return variants
    root = Path(config.output_dir)
    return [
        (label, v.changed({"output_dir": str(root / str(n))})) for n, (label, v) in enumerate(variants, 1)
    ]


def _refuse_idle_settings(config: RunConfig, sweep: Mapping[str, Sequence[Any]]) -> None:
    """They would train the same run several times, and rank the copies."""
    if "training.epochs" in sweep and config.training.max_steps:
        raise StudioError(
            "The epochs have no effect while the steps are set.",
            "Clear training.max_steps, or vary it instead.",
        )
    fixed = fixed_tuning(config.model) if config.tuning.kind != "full" else {}
    if idle := [key for key in sweep if key in fixed and key != "tuning.kind"]:
        raise StudioError(
            f"{idle[0]} has no effect, since the model's adapter is trained further as it is.",
            "Export it as a merged model, and start from that.",
        )


def items() -> list[QueuedRun]:
    path = _file()
    if not path.exists():
        return []
    try:
        stored = files.read_json(path, FORMAT_VERSION)["items"]
        # Settings that name no defaults were queued when the fixed ones were all there was.
        return [QueuedRun(**item | {"settings": {"defaults": "fixed"} | item["settings"]}) for item in stored]
    except (KeyError, TypeError):
        raise StudioError(f"{path} is damaged.", "Restore it from a copy, or delete it.") from None


def add(config: RunConfig, sweep: Mapping[str, Sequence[Any]] | None = None) -> list[QueuedRun]:
    name = default_name(config)
    copy = paths.edits_dir() / f"queued-{uuid.uuid4().hex[:8]}{EDITS_SUFFIX}"
    queued = config.changed({"data.edits": str(copy)}) if config.data.edits else config
    group = uuid.uuid4().hex[:8] if sweep else ""
    added = [
        QueuedRun(uuid.uuid4().hex[:8], f"{name}: {label}" if label else name, variant.as_given(), group)
        for label, variant in expand(queued, sweep or {})
    ]
    for machine in filter(None, (item.machine for item in added)):
        machines.named(machine)
    with _editing() as queue:
        promised = {item.settings.get("output_dir") for item in queue if item.waiting}
        for folder in filter(None, (item.settings["output_dir"] for item in added)):
            if folder in promised or RunFolder(folder).exists():  # Said now, not hours later at its turn.
                raise StudioError(
                    f"Another run is saved in {folder}, or is waiting to be.",
                    "Choose another output_dir, or leave it empty.",
                    field="output_dir",
                )
        config.with_edits_at(copy)  # Last, so that a refusal leaves no copy behind.
        queue += added
    return added


def remove(*ids: str) -> None:
    """Takes items off the queue. Their run folders stay, and have their own copy of any edits.

    An item without a folder may be open in the wizard, or have the only copy, so its edits are kept.
    """
    with _editing() as queue:
        needed = [
            item for item in queue if item.id not in ids or not (item.run_dir and Path(item.run_dir).exists())
        ]
        unused = _copies_of_edits(queue) - _copies_of_edits(needed)  # The runs of a sweep share one.
        queue[:] = [item for item in queue if item.id not in ids]
    for copy in unused:
        with disk.if_possible():
            disk.delete(copy)


def _copies_of_edits(queue: list[QueuedRun]) -> set[Path]:
    """Only those that `add` wrote: a sweep may name the user's own files."""
    named = (Path(item.settings.get("data", {}).get("edits") or "") for item in queue)
    return {
        path for path in named if path.parent == paths.edits_dir() and path.match(f"queued-*{EDITS_SUFFIX}")
    }


def move(item_id: str, places: int) -> None:
    """Moves a waiting item later among those waiting, or sooner if `places` is negative."""
    with _editing() as queue:
        waiting = [item for item in queue if item.waiting]
        for index, item in enumerate(waiting):
            if item.id == item_id:
                waiting.insert(max(0, index + places), waiting.pop(index))
                break
        queue[:] = [item for item in queue if not item.waiting] + waiting


def standings() -> list[Standing]:
    """How each item stands, in the queue's order, but with a sweep's finished runs best first."""
    found = [_standing(item) for item in items()]
    for group in {standing.item.sweep for standing in found} - {""}:
        places = [place for place, s in enumerate(found) if s.item.sweep == group and s.is_contender]
        ranked = _best_first([found[place] for place in places])
        for rank, (place, standing) in enumerate(zip(places, ranked, strict=False), 1):
            found[place] = replace(standing, rank=rank)
    return found


def _best_first(sweep: list[Standing]) -> list[Standing]:
    """By accuracy and then by loss, as far as each was measured alike. Empty if neither was."""
    has_losses = len({standing.eval_fingerprint for standing in sweep}) == 1
    by_loss = sorted(sweep, key=lambda standing: standing.eval_loss or 0) if has_losses else []
    scores = [standing.score for standing in sweep]
    # The overlap of a few answers says less than the loss does.
    if not all(score and score.metric == "accuracy" for score in scores) or on_different_rows(scores):
        return by_loss
    return sorted(by_loss or sweep, key=lambda standing: -standing.score.value if standing.score else 0)


def caveats(found: Sequence[Standing]) -> list[str]:
    """What to know before reading the sweeps' places and scores."""
    contenders = [standing for standing in found if standing.is_contender]
    sweeps = [[s for s in contenders if s.item.sweep == name] for name in {s.item.sweep for s in contenders}]
    applies = {
        UNRANKED: any(not standing.rank for standing in contenders),
        UNLIKE_SCORES: any(on_different_rows(standing.score for standing in sweep) for sweep in sweeps),
    }
    return [text for text, is_so in applies.items() if is_so]


def needs(machine: Machine) -> bool:
    """Whether a run or other work is still on that machine, or is waiting for it, under any of its names."""
    alike = [one for one in machines.listed() if one.address == machine.address]
    awaited = {item.machine for item in items() if item.waiting}
    return any(one.name in awaited or runs_on(one.name) or has_work(one) for one in alike)


def next_item() -> QueuedRun | None:
    return next((item for item in items() if item.waiting), None)


def run_next(
    train: Callable[[RunConfig, Monitor], RunResult], monitor: Monitor, expected: QueuedRun | None = None
) -> RunResult | None:
    """Trains the first waiting item, unless it is not the `expected` one. A failure is kept with it, and raised.

    A machine that is out of reach, or needs setting up, is no fault of the item, which goes on waiting.
    """
    with _only_runner():
        item = next_item()
        if item is None or expected not in (None, item):
            return None
        _require_turn(item)

        def watch(event: Event) -> None:
            if isinstance(event, (HandedOver, RunStarted)):
                _update(item.id, run_dir=str(event.run_dir))
                if item.sweep:
                    RunFolder(event.run_dir).rename(item.name)
            monitor.emit(event)

        monitor.emit(Taken(item))
        try:
            return train(RunConfig.parse(item.settings), monitor.relay(watch))
        except (Cancelled, Unavailable):
            _forget_discarded(item.id)
            raise
        except Exception as error:
            _forget_discarded(item.id)
            known = explain(error)
            _update(item.id, error=str(known or repr(error)))
            if known and known is not error:  # So that the command goes on past it, as past any failure.
                raise known from error
            raise


def _require_turn(item: QueuedRun) -> None:
    """A run that was left training on the same machine still has its GPU."""
    for path in runs_on(item.machine) if item.machine else ():
        remedy = "Catch up with it first: press Reconnect, or use `whetstone resume`."
        raise StudioError(
            f"The run in {path} is still on {item.machine}.",
            "Wait for it to end." if RunFolder(path).in_use() else remedy,
        )


def _forget_discarded(item_id: str) -> None:
    """A run that another machine was given, and that never began to train, leaves no folder."""
    for item in items():
        if item.id == item_id and item.run_dir and not RunFolder(item.run_dir).exists():
            _update(item_id, run_dir="")


def _standing(item: QueuedRun) -> Standing:
    if not item.run_dir:
        return Standing(item, "failed" if item.error else "waiting", error=item.error)
    if not Path(item.run_dir).exists():
        return Standing(item, "removed")
    entry = summarize(Path(item.run_dir))
    # Version 1 has no fingerprint, and split by the run's seed.
    settings = (
        item.settings.get("data"),
        item.settings.get("objective"),
        item.settings.get("training", {}).get("seed"),
    )
    fingerprint = entry.eval_fingerprint or repr(settings)
    return Standing(item, entry.state, entry.eval_loss, None, entry.error, fingerprint, entry.score)


def _file() -> Path:
    return paths.data_dir() / "queue.json"


def _update(item_id: str, **changes: Any) -> None:
    with _editing() as queue:
        queue[:] = [replace(item, **changes) if item.id == item_id else item for item in queue]


@contextmanager
def _editing() -> Iterator[list[QueuedRun]]:
    with FileLock(_file().with_suffix(".lock")):
        queue = items()
        yield queue
        files.write_json(
            _file(), {"format_version": FORMAT_VERSION, "items": [asdict(item) for item in queue]}
        )


@contextmanager
def _only_runner() -> Iterator[None]:
    try:
        lock = FileLock(_file().with_suffix(".running"), timeout=0).acquire()
    except Timeout:
        raise StudioError(
            "Another Whetstone is working through the queue.", "It will train what you add."
        ) from None
    with lock:
        yield

"""Which checkpoint a run goes on from, and what must not have changed since it was saved."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from studio import files
from studio.config import RunConfig
from studio.engine.model.sidecars import DISTILLATION
from studio.errors import Damaged, StudioError
from studio.events import Monitor
from studio.models.lookup import provenance_of
from studio.models.source import Adapter
from studio.models.trained import Constraints, Provenance
from studio.runs import checkpoint as stored
from studio.runs.checkpoint import TrainerState
from studio.runs.folder import RunFolder

_LENGTH = ("training.epochs", "training.max_steps")  # These may change, if the run gets longer.
_OR_START_ANOTHER = "or start a new run with this one as its model."


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainerState
    provenance: Provenance
    adapter: Adapter | None


def newest_intact(folder: RunFolder, monitor: Monitor) -> Checkpoint | None:
    """Sets damaged ones aside. One that cannot be read just now is not damaged: its error is raised."""
    for path in reversed(folder.checkpoints()):
        try:
            stored.verify(path, to_resume=True)
            return Checkpoint(path, TrainerState.read(path), provenance_of(path), Adapter.at(path))
        except Damaged as error:
            aside = stored.set_aside(path, "damaged")
            monitor.warn(f"{error.cause} The checkpoint is set aside as {aside.name}.")
    return None


def shared_settings(config: RunConfig) -> dict[str, Any]:
    """What a resumed run compares with its own settings."""
    binding = {key: value for key, value, _ in config.with_hint("binds")}
    return binding | dict(zip(_LENGTH, (config.training.epochs, config.training.max_steps), strict=True))


def as_begun(config: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    """Version 1 trained routers without their balancing loss, and its runs go on so."""
    key = "training.router_balance"
    was_off = checkpoint.state.settings.get(key, 0) == 0
    return config.changed({key: 0}) if was_off and config.training.router_balance == "auto" else config


def has_new_length(state: TrainerState, config: RunConfig) -> bool:
    now = shared_settings(config)
    return any(state.settings.get(key, now[key]) != now[key] for key in _LENGTH)


def continued(
    checkpoint: Checkpoint, fresh: TrainerState, config: RunConfig, monitor: Monitor
) -> TrainerState:
    """The state to go on with. `fresh` is what the same settings would start a new run with.

    A run that went on with other data, tokens or settings would be neither the old run nor a new one.
    """
    saved = checkpoint.state
    for key, value in (_unstored_settings(checkpoint.path) | saved.settings).items():
        if key not in _LENGTH and fresh.settings.get(key, value) != value:
            raise changed(key, value)
    _require_same_teacher(checkpoint, config)
    if saved.data_fingerprint != fresh.data_fingerprint:
        names = [*config.data.paths, *filter(None, [config.data.validation_path])]
        cause = f"The data has changed since this run was saved: {' or '.join(names)}, or its settings."
        raise StudioError(cause, f"Restore it, {_OR_START_ANOTHER}", field="data.path")
    if saved.tokenizer_fingerprint not in (None, fresh.tokenizer_fingerprint):
        cause = "The tokenizer or its chat template has changed since this run was saved."
        raise StudioError(cause, f"Restore it, {_OR_START_ANOTHER}", field="tokenizer")
    state = replace(
        saved,
        settings=fresh.settings,
        tokenizer_fingerprint=fresh.tokenizer_fingerprint,
        teacher_fingerprint=fresh.teacher_fingerprint,
    )
    return _lengthened(state, fresh.total_steps, config, monitor) if has_new_length(saved, config) else state


def _lengthened(state: TrainerState, total_steps: int, config: RunConfig, monitor: Monitor) -> TrainerState:
    if total_steps <= state.total_steps:
        raise StudioError(
            f"These settings make {total_steps:,} steps in all, and the run was set to {state.total_steps:,}.",
            "A run can only be made longer: give more epochs, or more steps if max_steps is set.",
            field="training.max_steps" if config.training.max_steps else "training.epochs",
        )
    monitor.log(
        f"The run now has {total_steps:,} steps instead of {state.total_steps:,}. From step {state.step + 1:,}, "
        "the learning rate is that of the longer schedule."
    )
    results = state.earlier_results
    if state.has_ended(config.training.early_stopping):
        results = [*results, state.result_step(config.training.ends_with_best)]
        monitor.log(f"The earlier result stays, as the checkpoint of step {results[-1]:,}.")
    return replace(state, total_steps=total_steps, evaluations_since_best=0, earlier_results=results)


def _unstored_settings(checkpoint: Path) -> dict[str, Any]:
    """Version 1 had no thinking, optimizer or replay setting. Its [quantization] is in a sidecar, not in the state."""
    quantization = Constraints.read(checkpoint).quantization
    values = dict(quantization) if quantization.kind == "custom" else {"kind": quantization.kind}
    implied = {"data.thinking": "auto", "training.optimizer": "adamw", "training.replay": 0}
    return implied | {f"quantization.{key}": value for key, value in values.items()}


def _require_same_teacher(checkpoint: Checkpoint, config: RunConfig) -> None:
    """Version 1 has no fingerprint of the teacher, but has its name. A folder may have moved since."""
    sidecar = checkpoint.path / DISTILLATION
    if not config.teacher or checkpoint.state.teacher_fingerprint or not sidecar.is_file():
        return
    before = str(files.read_json(sidecar).get("teacher_model"))
    if Path(before).name != Path(config.teacher).name:
        raise changed("objective.teacher", before)


def changed(key: str, before: object) -> StudioError:
    return StudioError(
        f"{key} was {before} when this run was saved.", f"Put it back, {_OR_START_ANOTHER}", field=key
    )

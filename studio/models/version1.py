"""The provenance of weights that a version 1 run wrote, from what else that run stored."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from studio.config.run import NEW_MODEL
from studio.errors import StudioError
from studio.models.fingerprint import SAMPLED
from studio.models.source import ADAPTER_CONFIG, Adapter
from studio.models.trained import Pin, Provenance
from studio.runs.checkpoint import TrainerState, checkpoint_step
from studio.runs.folder import RunFolder


def provenance(run: RunFolder, folder: Path) -> Provenance:
    """`folder` is the run's result or one of its checkpoints."""
    config = run.config()
    state = _any_state(run)
    name = str(run.initial) if config.model.startswith(NEW_MODEL) else config.model
    digest = SAMPLED + state.model_fingerprint if state and state.model_fingerprint else None
    parent = Pin(name, None, digest)
    adapter = Adapter.at(folder)
    precision = config.training.precision
    return Provenance(
        base=_base(adapter, parent) if adapter else None,
        parent=parent,
        bits=config.tuning.base_bits,
        whole_experts=config.tuning.base_bits < 16,
        precision=None if precision == "auto" or precision == "fp8" else precision,
        step=run.result_step() if folder == run.final else checkpoint_step(folder),
        data_fingerprint=state.data_fingerprint if state else _artifact_data(run),
    )


def _any_state(run: RunFolder) -> TrainerState | None:
    for checkpoint in run.checkpoints():
        with suppress(StudioError):
            return TrainerState.read(checkpoint)
    return None


def _artifact_data(run: RunFolder) -> str | None:
    with suppress(StudioError, FileNotFoundError):
        return run.artifact().get("data_fingerprint")
    return None


def _base(adapter: Adapter, parent: Pin) -> Pin:
    """The parent's fingerprint is the base's too, unless the parent was an adapter: then that one's run has it."""
    start = Path(parent.name)
    if (start / ADAPTER_CONFIG).is_file():
        earlier = RunFolder.around(start)
        known = Provenance.read(start)
        if earlier and not known and start not in (earlier.path, adapter.folder):
            known = provenance(earlier, start)
        return replace(known.base, name=adapter.base_name) if known and known.base else Pin(adapter.base_name)
    ends = (PureWindowsPath(name).parts[-2:] for name in (parent.name, adapter.base_name))
    if start.is_dir() or next(ends) == next(ends):
        return replace(parent, name=adapter.base_name)
    return Pin(adapter.base_name)

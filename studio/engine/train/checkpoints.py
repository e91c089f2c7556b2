"""Checkpoints and the final model. Each appears whole, and older ones go only afterwards."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from studio import files
from studio.config import RunConfig
from studio.engine.train import weights
from studio.engine.train.optimizer import Optimizer
from studio.engine.train.session import Hook, Session
from studio.errors import StudioError
from studio.events import CheckpointSaved, Monitor
from studio.models import Source
from studio.runs import metrics
from studio.runs.folder import RunFolder, checkpoint_step

FORMAT_VERSION = 1
_STATE, _OPTIMIZER = "state.json", "optimizer.safetensors"
_BINDING = {
    "data": "max_length train_on",
    "objective": "kind beta label_smoothing weight temperature alpha",
    "tuning": "kind rank alpha dropout base_bits",
    "training": "epochs max_steps batch_size learning_rate schedule cycles warmup weight_decay max_grad_norm seed",
}


@dataclass
class TrainerState:
    """Where a run is. The rate, the examples and the random numbers of a step follow from its number."""

    data_fingerprint: str
    model_fingerprint: str
    settings: dict[str, Any]  # those that a resumed run must share
    total_steps: int
    micro_batch_tokens: int
    gradient_checkpointing: bool
    loss_scale: float = 1.0
    step: int = 0
    epoch: float = 0.0
    tokens: int = 0
    elapsed_s: float = 0.0
    loss: float | None = None
    evaluated_step: int = -1
    eval_loss: float | None = None
    best_step: int | None = None
    best_eval_loss: float | None = None
    evaluations_since_best: int = 0
    skipped_in_a_row: int = 0


def binding_settings(config: RunConfig) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    return {
        f"{section}.{key}": values[section][key] for section, keys in _BINDING.items() for key in keys.split()
    }


def require_unchanged(saved: TrainerState, config: RunConfig, data_fingerprint: str, source: Source) -> None:
    """A run that went on with other data, weights or settings would be neither the old run nor a new one."""
    remedy = "or start a new run with this one as its model."
    now = binding_settings(config)
    for key, value in saved.settings.items():
        if now[key] != value:
            raise StudioError(
                f"{key} was {value} when this run was saved.", f"Put it back, {remedy}", field=key
            )
    if saved.data_fingerprint != data_fingerprint:
        raise StudioError(
            "The data has changed since this run was saved.", f"Restore it, {remedy}", field="data.path"
        )
    if saved.model_fingerprint != source.fingerprint():
        raise StudioError(
            f"The weights of {source.name} have changed since this run was saved.",
            "Restore them.",
            field="model",
        )


def read_state(checkpoint: Path) -> TrainerState:
    values = files.read_json(checkpoint / _STATE, FORMAT_VERSION)
    return TrainerState(**{field.name: values[field.name] for field in fields(TrainerState)})


def newest_intact(folder: RunFolder, monitor: Monitor) -> Path | None:
    """Whetstone never leaves half a checkpoint, but a copy that was cut short can."""
    for checkpoint in reversed(folder.checkpoints()):
        try:
            files.read_json(checkpoint / _STATE)
            for path in [checkpoint / _OPTIMIZER, *(weights.files_in(checkpoint) or [checkpoint / "model"])]:
                with safe_open(path, "pt"):
                    pass
        except (StudioError, OSError, SafetensorError):
            aside = checkpoint.with_name(f"damaged-{checkpoint.name}")
            if aside.exists():
                files.remove_folder(aside)
            checkpoint.rename(aside)
            monitor.warn(f"The checkpoint {checkpoint.name} is damaged, so it is set aside as {aside.name}.")
        else:
            return checkpoint
    return None


class Checkpoints:
    def __init__(self, session: Session, optimizer: Optimizer, hooks: Sequence[Hook]) -> None:
        self._session, self._optimizer, self._hooks = session, optimizer, hooks
        self._model, self._folder = session.network.model, session.folder
        self._weight_bytes = sum(p.numel() * p.element_size() for p in optimizer.parameters.values())

    def require_space(self) -> None:
        if self._session.processes.is_leader:
            files.require_space(self._folder.path, 3 * self._weight_bytes, "A checkpoint")

    def save(self, state: TrainerState) -> None:
        tensors = weights.gather(weights.stored_tensors(self._model))
        moments = weights.gather(self._optimizer.state())
        if not self._session.processes.is_leader:
            return
        self.require_space()
        files.sync(self._folder.path / metrics.METRICS)  # A resumed run counts on finding every step so far.
        path = self._folder.checkpoint(state.step)
        with files.new_folder(path) as staged:
            self._write_model(tensors, staged, state, final=False)
            save_file(moments, staged / _OPTIMIZER)
            files.write_json(staged / _STATE, {"format_version": FORMAT_VERSION, **asdict(state)})
        self._session.monitor.emit(CheckpointSaved(state.step, path))
        for old in self._folder.checkpoints()[: -self._session.config.training.keep_checkpoints]:
            if checkpoint_step(old) != state.best_step:
                files.remove_folder(old)

    def save_final(self, state: TrainerState) -> None:
        for hook in self._hooks:
            hook.finish()
        tensors = weights.gather(weights.stored_tensors(self._model))
        if self._session.processes.is_leader:
            files.require_space(self._folder.path, self._weight_bytes, "The trained model")
            with files.new_folder(self._folder.final) as staged:
                self._write_model(tensors, staged, state, final=True)

    def _write_model(self, tensors: dict, folder: Path, state: TrainerState, *, final: bool) -> None:
        moment = state.step, state.epoch, state.loss
        header = {key: value for hook in self._hooks for key, value in hook.header(*moment).items()}
        weights.write(self._model, tensors, folder, header, final=final)
        self._session.encoder.tokenizer.save_pretrained(folder)
        for hook in self._hooks:
            hook.save(folder, *moment)

    def load(self, checkpoint: Path) -> TrainerState:
        weights.read(weights.stored_tensors(self._model), weights.files_in(checkpoint))
        weights.read(self._optimizer.state(), [checkpoint / _OPTIMIZER])
        for hook in self._hooks:
            hook.load(checkpoint)
        return read_state(checkpoint)

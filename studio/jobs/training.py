"""Starts and resumes runs."""

import math
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from studio.config import RunConfig
from studio.data.rows import counted
from studio.engine import hardware
from studio.engine.distributed import ProcessGroup, is_distributed, process_group
from studio.engine.train import checkpoints, setup
from studio.engine.train import compression as compression
from studio.engine.train.checkpoints import TrainerState
from studio.engine.train.loop import Loop
from studio.engine.train.samples import SampleHook
from studio.engine.train.session import Session
from studio.errors import Cancelled, StudioError, explain
from studio.events import Evaluation, Event, Monitor, RunStarted, Step
from studio.jobs import launch
from studio.results.training import RunResult
from studio.runs.folder import RunFolder, checkpoint_step, remember
from studio.runs.metrics import Recorder

_STATUS_SECONDS = 2


def train(config: RunConfig, monitor: Monitor | None = None) -> RunResult:
    """Trains in a new run folder. Cancelling saves a checkpoint and returns a stopped run."""
    monitor, config = monitor or Monitor(), config.anchored(Path.cwd())
    if config.output_dir == config.model:
        raise StudioError(
            "The run cannot be saved in its model's folder.", "Choose another output_dir.", field="output_dir"
        )
    if "," in config.device and not is_distributed():
        return launch.run_team(config.device.split(","), config, monitor)
    with process_group() as processes, ExitStack() as held:
        folder = processes.broadcast(RunFolder.for_config(config) if processes.is_leader else None)
        assert folder
        if processes.is_leader:
            held.enter_context(_new_run(folder, config))
        return _run(config.changed({"output_dir": str(folder.path)}), folder, processes, monitor)


def resume(run_dir: str | os.PathLike[str], monitor: Monitor | None = None) -> RunResult:
    """Continues a run from its newest checkpoint, exactly as if it had not been stopped."""
    monitor, folder = monitor or Monitor(), RunFolder.around(run_dir)
    if not folder:
        raise StudioError(f"{run_dir} is not a run folder.", "Give the folder that holds the run's run.toml.")
    folder.mend_status()
    config, status = folder.config(), folder.status()
    if status.state == "finished":
        monitor.log("This run has already finished.")
        return RunResult(folder.path, "finished", status.step, status.metrics)
    if not is_distributed() and not all(map(hardware.has_device, config.device.split(","))):
        monitor.warn(
            f"The run began on {config.device}, which is not here, so it continues on another device."
        )
        config = config.changed({"device": "auto", "training.precision": "auto"})
    if "," in config.device and not is_distributed():
        return launch.run_team(config.device.split(","), folder.path, monitor)
    with process_group() as processes, ExitStack() as held:
        if processes.is_leader:
            held.enter_context(folder.locked())
        return _run(config, folder, processes, monitor)


@contextmanager
def _new_run(folder: RunFolder, config: RunConfig) -> Iterator[None]:
    try:
        with folder.locked():
            folder.create(config)
            try:
                yield
            except BaseException:
                if not folder.status().total_steps:  # It never began.
                    folder.discard()
                raise
    except BaseException:
        if folder.path.is_dir() and not folder.in_use():
            folder.remove_if_empty()
        raise


def _run(config: RunConfig, folder: RunFolder, processes: ProcessGroup, control: Monitor) -> RunResult:
    checkpoint = processes.broadcast(
        checkpoints.newest_intact(folder, control) if processes.is_leader else None
    )
    try:
        with ExitStack() as held:
            listener = (
                held.enter_context(_bookkeeping(config, folder, checkpoint, control))
                if processes.is_leader
                else None
            )
            # In a team, one process alone must not raise `Cancelled`: the loop stops them together.
            monitor = control.relay(listener) if listener and processes.size == 1 else Monitor(listener)
            result = _train(config, folder, checkpoint, processes, monitor, control)
    except BaseException as error:
        _let_go(error)
        raise
    finally:
        hardware.release_memory()
    if processes.is_leader and result.state == "finished" and config.evaluation.verdict:
        from studio.jobs.evaluation import judge

        try:
            judge(folder.path, control)
        except Cancelled:
            control.log("The verdict was skipped.")
        except (StudioError, OSError) as error:
            control.warn(f"The model is saved, but there is no verdict: {explain(error) or error}")
    return result


def _let_go(error: BaseException | None) -> None:
    """An exception's frames would keep the model in memory for as long as the caller keeps it."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@contextmanager
def _bookkeeping(
    config: RunConfig, folder: RunFolder, checkpoint: Path | None, control: Monitor
) -> Iterator[Callable[[Event], None]]:
    """Yields a listener that records events in the run folder and passes them on."""
    start = checkpoint_step(checkpoint) if checkpoint else 0
    remember(folder.path)
    folder.update(state="running", error="")
    recorder = Recorder(folder.path, start, tensorboard=config.training.tensorboard)
    latest, written = dict(folder.status().metrics), 0.0

    def listen(event: Event) -> None:
        nonlocal written
        recorder.record(event)
        if isinstance(event, RunStarted):
            folder.update(step=event.step, total_steps=event.total_steps)
        elif isinstance(event, Evaluation) and math.isfinite(event.eval_loss):
            latest["eval_loss"] = event.eval_loss
        elif (
            isinstance(event, Step)
            and math.isfinite(event.loss)
            and time.monotonic() > written + _STATUS_SECONDS
        ):
            latest["loss"], written = event.loss, time.monotonic()
            folder.update(step=event.step, metrics=latest)
        control.emit(event)

    try:
        yield listen
    except BaseException as error:
        stopped = isinstance(error, (Cancelled, KeyboardInterrupt))
        with suppress(OSError, StudioError):  # The disk may be what failed.
            folder.update(
                state="stopped" if stopped else "failed",
                error="" if stopped else str(explain(error) or error),
            )
        raise
    finally:
        recorder.close()


def _train(
    config: RunConfig,
    folder: RunFolder,
    checkpoint: Path | None,
    processes: ProcessGroup,
    monitor: Monitor,
    control: Monitor,
) -> RunResult:
    saved = checkpoints.read_state(checkpoint) if checkpoint else None
    session = setup.open_session(config, folder, processes, monitor, saved)
    hooks = compression.hooks(session)
    if processes.is_leader and not session.sharded:
        hooks.append(SampleHook(session))
    if processes.is_leader and not checkpoint:
        folder.save_config(session.config)
    loop = Loop(session, hooks, control)
    monitor.log(_summary(session))
    loop.prepare(checkpoint)
    finished, state = loop.run(), loop.state
    figures = {"loss": state.loss, "eval_loss": state.eval_loss, "best_eval_loss": state.best_eval_loss}
    figures |= {
        "steps": state.step,
        "epochs": state.epoch,
        "tokens": state.tokens,
        "elapsed_s": state.elapsed_s,
    }
    metrics = {name: value for name, value in figures.items() if value is not None}
    result = RunResult(folder.path, "finished" if finished else "stopped", state.step, metrics)
    if processes.is_leader:
        if finished:
            _save_artifact(session, state, metrics)
        folder.update(state=result.state, step=state.step, metrics=metrics)
    return result


def _summary(session: Session) -> str:
    settings, network = session.config.training, session.network
    trained = sum(parameter.numel() for parameter in network.model.parameters() if parameter.requires_grad)
    processes = (
        f" and {session.processes.size - 1} more ({'FSDP' if session.sharded else 'DDP'})"
        if session.processes.size > 1
        else ""
    )
    return (
        f"Training {trained:,} parameters on {counted(len(session.data.train), 'example')} for {counted(session.total_steps, 'step')}, "
        f"on {network.device}{processes} in {settings.precision}: {network.describe()}, pieces of up to "
        f"{settings.micro_batch_tokens:,} tokens, gradient checkpointing {'on' if settings.gradient_checkpointing else 'off'}."
    )


def _save_artifact(session: Session, state: TrainerState, metrics: dict[str, float]) -> None:
    tuning = session.config.tuning
    adapter = tuning.kind != "full"
    session.folder.save_artifact(
        {
            "model_path": session.folder.final.name,  # relative, so that the folder can be moved
            "format": "adapter" if adapter else "safetensors",
            "base_model": session.source.base,
            "metrics": metrics,
            "lora_config": tuning.model_dump() if adapter else None,
            "step": state.best_step
            if session.config.training.early_stopping and state.best_step
            else state.step,
            "data_fingerprint": state.data_fingerprint,
        }
    )

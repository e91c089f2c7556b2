"""The one training loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from studio.engine import hardware
from studio.engine.train import objectives
from studio.engine.train.checkpoints import Checkpoints, TrainerState, binding_settings
from studio.engine.train.micro_batches import GradientAccumulator
from studio.engine.train.optimizer import Optimizer
from studio.engine.train.session import Hook, Session
from studio.errors import Cancelled, StudioError
from studio.events import Evaluation, Monitor, Paused, RunStarted, Step
from studio.planning.schedule import Order, micro_batch_sizes, rate_factor

CHECKPOINT_SECONDS = 300
MAX_SKIPPED_STEPS = 5
_FIRST_LOSS_SCALE, _LOSS_SCALE_GROWS_EVERY = 2.0**14, 1000


class Loop:
    def __init__(self, session: Session, hooks: Sequence[Hook], control: Monitor) -> None:
        """`control` is where the user pauses and stops. A team acts on it only between steps, all together."""
        self._session, self._hooks, self._control = session, hooks, control
        self._settings, self._monitor, self._processes = (
            session.config.training,
            session.monitor,
            session.processes,
        )
        self._network = session.network
        self._order = Order(len(session.data.train), self._settings)
        self._objective = objectives.create(session)
        self._optimizer = Optimizer(self._network.model, self._settings, self._processes)
        self._checkpoints = Checkpoints(session, self._optimizer, hooks)
        state = TrainerState(
            session.data.fingerprint,
            session.source.fingerprint(),
            binding_settings(session.config),
            session.total_steps,
            int(self._settings.micro_batch_tokens),
            self._settings.gradient_checkpointing is True,
            _FIRST_LOSS_SCALE if self._network.dtype == torch.float16 else 1.0,
        )
        self._passes = GradientAccumulator(session, self._objective, self._optimizer, state)
        self._saved_step, self._saved_at, self._clock = 0, time.monotonic(), time.monotonic()

    @property
    def state(self) -> TrainerState:
        return self._passes.state

    def prepare(self, checkpoint: Path | None) -> None:
        self._checkpoints.require_space()
        self._network.model.eval()
        self._objective.prepare(
            lambda fn, label: self._passes.precompute(self._order.first_epoch(), fn, label)
        )
        if checkpoint:
            self._passes.state = self._checkpoints.load(checkpoint)
            self._saved_step = self.state.step
        self._network.set_checkpointing(self.state.gradient_checkpointing)
        self._network.model.train()
        # A CPU swaps rather than fails, so there the trial would only cost time.
        if self._network.device.type != "cpu":
            self._monitor.progress("Trying the largest batch")
            sizes = micro_batch_sizes(
                self._order.step_tokens(self._passes.lengths), self.state.micro_batch_tokens
            )
            self._passes.try_largest(self._order.keys(1 + int(sizes.argmax())))

    def run(self) -> bool:
        """Trains to the end and saves the final model, or is stopped, saves a checkpoint and returns False."""
        state, patience = self.state, self._settings.early_stopping
        self._monitor.emit(RunStarted(self._session.folder.path, state.step, state.total_steps))
        self._clock = time.monotonic()
        try:
            while True:
                last = state.step >= state.total_steps
                if state.evaluated_step < state.step and (
                    last or state.step % int(self._settings.eval_every) == 0
                ):
                    self._evaluate()
                exhausted = 0 < patience <= state.evaluations_since_best
                if last or exhausted or state.best_step == state.step or self._checkpoint_is_due():
                    self._save()
                if last or exhausted:
                    break
                self._obey()
                self._step()
        except Cancelled:
            self._save()
            return False
        final = state
        if patience and state.best_step and state.best_step != state.step:
            reason = "Validation stopped improving" if exhausted else "The last step was not the best"
            self._monitor.log(f"{reason}, so the result is the model of step {state.best_step}.")
            final = self._checkpoints.load(
                self._session.folder.checkpoint(self._processes.broadcast(state.best_step))
            )
            self._passes.state = replace(state, loss=final.loss, eval_loss=final.eval_loss)
        self._checkpoints.save_final(final)
        return True

    def _step(self) -> None:
        state, step = self.state, self.state.step + 1
        keys = self._order.keys(step)
        rate = self._session.config.learning_rate * rate_factor(self._settings, step, state.total_steps)
        seed = int(np.random.SeedSequence([self._settings.seed, step]).generate_state(1)[0])
        for hook in self._hooks:
            hook.before_step(step)
        while True:
            means = self._passes.gradients(keys, seed)
            norm = self._optimizer.step(rate, means[0], state.loss_scale)
            grad_norm, loss, *extra = torch.cat(
                [norm[None], means]
            ).tolist()  # the step's one wait for the GPU
            if math.isfinite(grad_norm) or not math.isfinite(loss) or state.loss_scale <= 1:
                break
            state.loss_scale /= 2  # fp16 overflowed. Nothing was applied, so the step is redone.
        if self._network.dtype == torch.float16 and step % _LOSS_SCALE_GROWS_EVERY == 0:
            state.loss_scale *= 2
        for hook in self._hooks:
            hook.after_step(step)

        now = time.monotonic()
        state.step, state.epoch = step, step / self._order.steps_per_epoch
        state.tokens += int(self._passes.lengths[keys].sum())
        state.elapsed_s, self._clock = state.elapsed_s + now - self._clock, now
        memory = hardware.memory_in_use(self._network.device)
        metrics = dict(zip(self._objective.metrics, extra, strict=True))
        self._monitor.emit(
            Step(step, state.epoch, loss, rate, grad_norm, state.tokens, state.elapsed_s, memory, metrics)
        )
        if math.isfinite(loss + grad_norm):
            state.loss, state.skipped_in_a_row = loss, 0
            return
        state.skipped_in_a_row += 1
        self._monitor.warn(f"Step {step} was skipped: its loss or gradient is not a finite number.")
        if state.skipped_in_a_row >= min(MAX_SKIPPED_STEPS, state.total_steps):
            raise StudioError(
                f"{state.skipped_in_a_row} steps in a row had no finite loss or gradient, so the run has stopped.",
                "Any checkpoint from before that is kept. Lower the learning rate, or use bf16 or fp32.",
                field="training.learning_rate",
            )

    def _evaluate(self) -> None:
        state = self.state
        self._network.model.eval()
        if self._passes.validation_keys:
            loss, *extra = self._passes.validate()
            state.eval_loss = loss if math.isfinite(loss) else None
            if state.step and loss < (math.inf if state.best_eval_loss is None else state.best_eval_loss):
                state.best_step, state.best_eval_loss, state.evaluations_since_best = state.step, loss, 0
            elif state.step:
                state.evaluations_since_best += 1
            self._monitor.emit(
                Evaluation(state.step, loss, dict(zip(self._objective.metrics, extra, strict=True)))
            )
        state.evaluated_step = state.step
        for hook in self._hooks:
            hook.after_evaluation(state.step)
        self._network.model.train()

    def _checkpoint_is_due(self) -> bool:
        every = self._settings.checkpoint_every
        if self.state.skipped_in_a_row:  # It might push out the last good one.
            return False
        if every == "auto":
            return self._processes.any(time.monotonic() - self._saved_at > CHECKPOINT_SECONDS)[0]
        return self.state.step % every == 0

    def _save(self) -> None:
        if self.state.step > self._saved_step:
            self._checkpoints.save(self.state)
            self._saved_step, self._saved_at = self.state.step, time.monotonic()

    def _obey(self) -> None:
        control = self._control
        stop, pause = self._processes.any(control.cancelled, control.paused)
        if pause and not stop:
            self._save()  # A paused computer is often a sleeping one next.
            self._monitor.emit(Paused(True))
            began = time.monotonic()
            while pause and not stop:
                time.sleep(0.05)
                stop, pause = self._processes.any(control.cancelled, control.paused)
            self._clock += time.monotonic() - began
            self._monitor.emit(Paused(False))
        if stop:
            raise Cancelled

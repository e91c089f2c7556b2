"""Loads and measures one model at a time, so that comparing two takes no more memory than using one."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from studio.engine import hardware
from studio.engine.evaluate import measure
from studio.engine.evaluate.measure import EvalSet, Measurements
from studio.engine.forward.network import Network
from studio.engine.model import embeddings, loader
from studio.events import Monitor
from studio.models.trained import TrainedModel
from studio.results.evaluation import Verdict


@dataclass(frozen=True)
class Evaluator:
    """`loss_s` and `answers_s` are the seconds that each model may spend on losses and on answers."""

    device: torch.device
    loss_s: float
    answers_s: float
    monitor: Monitor

    def alone(self, eval_set: EvalSet, model: TrainedModel) -> Verdict:
        found = self._measure(eval_set, model, "the model")
        samples = measure.comparisons(eval_set, found, None)
        return Verdict(
            measure.scores(eval_set, found),
            samples,
            out_of_time=not eval_set.finished(found),
            all_examples=len(found.logprobs) == len(eval_set.order),
        )

    def compare(
        self, eval_set: EvalSet, base: TrainedModel, tuned: TrainedModel
    ) -> tuple[Verdict, np.ndarray]:
        """Both models' scores on the examples that both got through, and the gain on each."""
        if not base.precision:  # Otherwise a difference in rounding would count as an effect of training.
            base = replace(base, precision=tuned.precision)
        before = self._measure(eval_set, base, "the base model")
        after = self._measure(eval_set.as_far_as(before), tuned, "the tuned model")
        verdict = Verdict(
            scores=measure.scores(eval_set, after, before),
            samples=measure.comparisons(eval_set, after, before),
            base=measure.scores(eval_set, before, after),
            out_of_time=not (eval_set.finished(before) and eval_set.finished(after)),
            all_examples=len(after.logprobs) == len(eval_set.order),
        )
        return verdict, measure.gains(before, after)

    def _measure(self, eval_set: EvalSet, model: TrainedModel, name: str) -> Measurements:
        dtype = loader.compute_dtype(model, self.device, self.monitor)
        loaded = loader.load(model, self.device, dtype, self.monitor)
        embeddings.make_room(loaded, eval_set.highest_token())
        try:
            with hardware.needing_memory(f"measure {model.name}", "Use a lower length limit, or 4 bits."):
                return measure.measure(
                    eval_set, Network(loaded, dtype), self.monitor, name, self.loss_s, self.answers_s
                )
        finally:
            del loaded
            hardware.release_memory()

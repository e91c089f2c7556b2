"""Measures any source on any data, and gives the verdict on a run."""

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from studio.config import RunConfig
from studio.config.evaluation import EvaluateConfig
from studio.data.dataset import Dataset
from studio.engine import hardware
from studio.engine.evaluate import measure as exams
from studio.engine.evaluate.verdict import conclude
from studio.engine.forward.network import Network
from studio.engine.generate.answers import context_length
from studio.engine.model import loader
from studio.engine.model.pool import needing_memory, trained_bits
from studio.engine.text.corpus import prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import load_tokenizer
from studio.engine.train.checkpoints import read_state
from studio.errors import StudioError
from studio.events import Evaluation, Log, Monitor, Step
from studio.jobs.lineage import start_of
from studio.models import Source, resolve
from studio.results.evaluation import Verdict
from studio.runs.folder import RunFolder, checkpoint_step

if TYPE_CHECKING:
    import torch

ANSWER_SECONDS = 30.0
VERDICT_SHARE, VERDICT_SECONDS = 0.2, (20.0, 300.0)
VERDICT_EXAMPLES = 2000
GLIMPSES, GLIMPSE_SECONDS = 4, 8.0  # With nothing held out, a few answers are all there is to show.
LOSS_SHARE = 0.4  # of each model's time; the rest is for answers


@dataclass(frozen=True)
class _Examiner:
    """Holds one model at a time, so that comparing two takes no more memory than using one."""

    device: "torch.device"
    dtype: "torch.dtype"
    bits: int
    trust: bool
    loss_s: float
    answers_s: float
    monitor: Monitor

    def marks(self, exam: exams.EvalSet, source: Source, name: str) -> exams.Measurements:
        options: dict[str, Any] = {"bits": self.bits, "trust_remote_code": self.trust}
        model = loader.load_model(source, self.device, self.dtype, self.monitor, **options)
        tokenizer = exam.corpus.encoder.tokenizer
        if len(tokenizer) > len(model.get_input_embeddings().weight) and not source.adapter_dir:
            model.resize_token_embeddings(len(tokenizer))  # as a run with a tokenizer of its own begins
        try:
            with needing_memory(f"measure {source.name}", "Use a lower length limit, or 4 bits."):
                return exams.measure(
                    exam, Network(model, self.dtype), self.monitor, name, self.loss_s, self.answers_s
                )
        finally:
            del model
            hardware.release_memory()

    def compare(self, exam: exams.EvalSet, base: Source, tuned: Source) -> tuple[Verdict, np.ndarray]:
        """Both models' scores on the examples that both got through, and the gain on each."""
        before = self.marks(exam, base, "the base model")
        after = self.marks(exam.as_far_as(before), tuned, "the tuned model")
        samples = exams.comparisons(exam, after, before)
        measured = Verdict(exams.scores(exam, after, before), samples, exams.scores(exam, before, after))
        late = not (exam.finished(before) and exam.finished(after))
        return replace(measured, out_of_time=late), exams.gains(before, after)


def _encoder(source: Source, max_length: int, train_on: str, trust: bool) -> Encoder:
    context = context_length(loader.load_config(source, trust_remote_code=trust))
    return Encoder(load_tokenizer(source, trust_remote_code=trust), min(max_length, context), train_on)


def evaluate(config: EvaluateConfig, monitor: Monitor | None = None) -> Verdict:
    """The source's scores on the data; with `against`, also the other model's, and what they mean."""
    monitor = monitor or Monitor()
    data = config.data.changed({"validation_split": 0, "validation_path": None})
    dataset = Dataset.open(data, monitor)  # first, so that bad data is refused before any download
    dataset.require_examples("data.path")
    device, trust = hardware.pick_device(config.device), config.trust_remote_code
    source = resolve(config.source, monitor)
    base = resolve(config.against, monitor) if config.against else None
    encoder = _encoder(source, data.max_length, data.train_on, trust)
    if base and load_tokenizer(base, trust_remote_code=trust).get_vocab() != encoder.tokenizer.get_vocab():
        raise StudioError(
            f"{source.name} and {base.name} have different tokens, so their losses cannot be compared.",
            "Measure each alone, and compare their answers.",
            field="against",
        )
    corpus = prepare(data, encoder, monitor, pairs=dataset.kind == "pairs", seed=0).train
    answers = None if config.answers == "auto" else config.answers
    exam = exams.eval_set(corpus, limit=config.limit, answers=answers)
    bits = trained_bits(source) if config.base_bits == "auto" else config.base_bits
    answers_s = ANSWER_SECONDS if answers is None else math.inf
    examiner = _Examiner(
        device, hardware.pick_dtype("auto", device), bits, trust, math.inf, answers_s, monitor
    )
    if base:
        return conclude(*examiner.compare(exam, base, source), pairs=dataset.kind == "pairs")
    marks = examiner.marks(exam, source, "the model")
    return Verdict(
        exams.scores(exam, marks), exams.comparisons(exam, marks, None), out_of_time=not exam.finished(marks)
    )


def judge(
    run_dir: str | os.PathLike[str], monitor: Monitor | None = None, *, thorough: bool = False
) -> Verdict:
    """Compares a run's weights with the model it started from, and keeps the verdict in its folder.

    `thorough` is for a user who has asked for it, and will wait longer than for one that comes unasked.
    """
    monitor = monitor or Monitor()
    folder = RunFolder(run_dir)
    if not folder.exists():
        raise StudioError(f"{run_dir} is not a run folder.", "Give the data to measure it on, with --data.")
    config, weights, history = folder.config(), folder.weights(), folder.history()
    tuned, base = resolve(str(weights), monitor), resolve(start_of(folder), monitor)
    facts = folder.artifact() if weights == folder.final else vars(read_state(weights))
    step, exam = facts["step"], _held_out_exam(config, tuned, facts["data_fingerprint"], monitor)

    curve = [event for event in history if isinstance(event, Evaluation) and math.isfinite(event.eval_loss)]
    steps = [event for event in history if isinstance(event, Step)]

    seconds = config.evaluation.verdict_seconds
    if seconds == "auto":
        least, most = VERDICT_SECONDS
        seconds = min(most, max(least, VERDICT_SHARE * steps[-1].elapsed_s if steps else 0))
        seconds = seconds if exam.order else GLIMPSE_SECONDS
    if thorough:
        seconds = max(seconds, VERDICT_SECONDS[1])
    device = hardware.pick_device(config.device)
    examiner = _Examiner(
        device,
        hardware.pick_dtype(config.training.precision, device),
        config.tuning.base_bits,
        config.trust_remote_code,
        seconds / 2 * LOSS_SHARE,
        seconds / 2 * (1 - LOSS_SHARE),
        monitor,
    )
    measured, gains = examiner.compare(exam, base, tuned)
    verdict = conclude(
        replace(measured, step=step),
        gains,
        pairs=config.objective.uses_pairs,
        curve=[point for point in curve if point.step <= step],
        kept_steps=[checkpoint_step(path) for path in folder.checkpoints()],
    )
    verdict.save(folder.path)
    return verdict


def _held_out_exam(config: RunConfig, tuned: Source, fingerprint: str, monitor: Monitor) -> exams.EvalSet:
    encoder = _encoder(tuned, config.data.max_length, config.data.train_on, config.trust_remote_code)
    # The run's log already says what was left out of the data.
    quiet = monitor.relay(lambda event: None if isinstance(event, Log) else monitor.emit(event))
    data = prepare(config.data, encoder, quiet, pairs=config.objective.uses_pairs, seed=config.training.seed)
    if data.fingerprint != fingerprint:
        raise StudioError(
            "The data has changed since the run, so it is no longer known which examples were held out.",
            "Put the file back as it was, or give new examples to `whetstone eval` with --data.",
            field="data.path",
        )
    held = data.validation
    if (
        held and config.data.validation_path
    ):  # Unlike a split, a file may repeat examples that were trained on.
        digests = [corpus.dataset.index["digest"][corpus.rows] for corpus in (held, data.train)]
        held = held.subset(~np.isin(*digests))
    if held:
        return exams.eval_set(held, limit=VERDICT_EXAMPLES)
    return replace(exams.eval_set(data.train, limit=GLIMPSES), order=[])

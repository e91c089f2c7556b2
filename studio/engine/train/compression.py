"""Compression's part in a run: rounded weights, kept zeros, gradual pruning, and the sidecars."""

import math
from pathlib import Path

import torch
from peft import PeftModel

from studio import files
from studio.config import PruningConfig
from studio.config.compress import parse_pattern
from studio.engine import compat
from studio.engine.compress import masks
from studio.engine.model import sidecars, streaming
from studio.engine.model.constraints import ConstrainedLayers
from studio.engine.model.layers import is_quantized, matrix
from studio.engine.train.session import Hook, Session
from studio.errors import StudioError
from studio.models.trained import Constraints
from studio.runs.checkpoint import TrainerState

MAX_ROUNDS = 20  # of gradual pruning; ranking every weight costs more than a step


def hooks(session: Session) -> list[Hook]:
    config = session.config
    parent = session.parent
    pruned = config.pruning.keep_zeros and any(map(sidecars.is_pruned, (parent.folder, parent.source.folder)))
    found: list[Hook] = []
    with streaming.on_demand(session.network.model):
        constraints = _constrain(session, pruned)
    if constraints:
        found.append(_Constrained(session, constraints))
    if pruned or config.pruning.kind == "gradual":
        found.append(_Sparsity())
    if config.objective.kind == "distill":
        found.append(_Distillation(session))
    return found


def _constrain(session: Session, pruned: bool) -> ConstrainedLayers | None:
    config = session.config
    stored = session.parent.constraints
    gradual = config.pruning.kind == "gradual"
    rounded = config.quantization.kind != "none"
    if not (pruned or gradual or rounded or stored != Constraints()):
        return None
    if not rounded and stored.quantization.kind != "none":
        session.monitor.warn(
            "The model was trained with rounded weights, and this run has no [quantization]."
        )
    step = session.state.step  # A resumed run goes on as it began.
    whole_routers = not step or Constraints.read(session.folder.checkpoint(step)).whole_routers
    constraints = ConstrainedLayers(session.network.model, config.quantization, whole_routers=whole_routers)
    if pruned and stored.zeros == "file":
        constraints.load_masks(session.parent.folder)
    elif pruned:
        constraints.keep_zeros()
    if not (constraints.masked or gradual or rounded):  # such as a model that lost only whole blocks
        constraints.attach()
        return None

    feature = "Gradual pruning" if gradual else "Keeping zeros"
    if rounded:
        feature = "Quantization-aware training"
    if is_quantized(session.network.model):
        raise StudioError(
            f"{feature} works on the weights that will be exported, and a 4- or 8-bit base has others.",
            "Use a 16-bit base: set base_bits to 16.",
            field="tuning.base_bits",
        )
    if session.sharded:
        raise StudioError(
            f"{feature} needs each GPU to hold the whole model.",
            "Set sharding to false.",
            field="training.sharding",
        )
    if gradual:
        if config.training.early_stopping:
            raise StudioError(
                "Early stopping would keep a model from before the pruning was done.",
                "Set early_stopping to 0.",
                field="training.early_stopping",
            )
        if config.training.keep_best is True:
            raise StudioError(
                "The best checkpoint could be one from before the pruning was done.",
                "Set keep_best to auto.",
                field="training.keep_best",
            )
        for name, one in constraints.layers.items():
            masks.require_fit(
                f"Block {name}", one.shape[1], parse_pattern(config.pruning.pattern), "pruning.pattern"
            )
    plain = [name for name, one in constraints.layers.items() if not one.rounding]
    if rounded and plain:
        session.monitor.warn(
            f"{len(plain)} layers, such as {plain[0]}, have rows that {config.quantization.kind} cannot hold. "
            "They are trained and exported unrounded."
        )
    if rounded and any(map(compat.is_experts, session.network.model.modules())):
        session.monitor.warn(
            "Routed experts, which hold most of this model's weights, are trained unrounded, so quantization-aware "
            "training covers only the other layers. An export rounds the experts as it would after any run."
        )
    if constraints.masked:
        session.monitor.log("The model is pruned, and its zeros are kept.")
    session.network.unfuse()
    constraints.attach()
    constraints.round_embeddings()
    return constraints


def schedule(config: PruningConfig, total_steps: int) -> dict[int, float]:
    """The steps after which weights are removed, and the sparsity then (Zhu and Gupta 2017).

    s(t) = target · (1 - ((last - t) / (last - first))^power)
    """
    last = max(1, math.floor(config.end * total_steps + 1e-9))
    first = min(math.floor(config.start * total_steps + 1e-9), last - 1)
    rounds = min(MAX_ROUNDS, last - first)
    power = 3 if config.schedule == "cubic" else 1
    steps = (first + math.ceil(number * (last - first) / rounds) for number in range(1, rounds + 1))
    return {step: config.target * (1 - ((last - step) / (last - first)) ** power) for step in steps}


class _Constrained(Hook):
    def __init__(self, session: Session, constraints: ConstrainedLayers) -> None:
        self._constraints = constraints
        self._model = session.network.model
        self._monitor = session.monitor
        settings = session.config.pruning
        self._pattern = parse_pattern(settings.pattern)
        self._rounds = schedule(settings, session.state.total_steps) if settings.kind == "gradual" else {}
        self._full = not isinstance(session.network.model, PeftModel)
        self._baked = False

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if step in self._rounds:
            self._prune(self._rounds[step])
        if self._full and self._rounds:
            # A removed weight has no gradient, but the optimizer's momentum still moves it.
            for one in self._constraints.layers.values():
                if one.removed is not None:
                    matrix(one.layer).masked_fill_(one.removed, 0)

    def _prune(self, share: float) -> None:
        for one in self._constraints.layers.values():
            scores = one.masked().abs()
            if self._pattern:  # Only weights that the pattern would leave out may go.
                scores = scores.masked_fill(~masks.select(scores, share, self._pattern), math.inf)
            removed = masks.select(scores, share)
            one.removed = removed if one.removed is None else removed | one.removed
        self._constraints.own_masks = True
        self._constraints.attach()
        self._monitor.log(f"Pruned to {share:.1%} sparsity.")

    def finish(self) -> None:
        """A whole model is saved as it computes, so that any tool reads it rightly."""
        if self._full:
            self._constraints.bake()
            self._baked = True

    def save(self, folder: Path, state: TrainerState) -> None:
        self._constraints.save(folder, baked=self._baked)

    def load(self, folder: Path) -> None:
        if Constraints.read(folder).zeros == "file":
            with streaming.on_demand(self._model):
                self._constraints.load_masks(folder)
            self._constraints.attach()


class _Sparsity(Hook):
    def save(self, folder: Path, state: TrainerState) -> None:
        sidecars.write_sparsity(folder)


class _Distillation(Hook):
    def __init__(self, session: Session) -> None:
        self._objective = session.config.objective

    def header(self, state: TrainerState) -> dict[str, str]:
        return sidecars.as_header(sidecars.distillation(self._objective, state.step, state.epoch, state.loss))

    def save(self, folder: Path, state: TrainerState) -> None:
        files.write_json(
            folder / sidecars.DISTILLATION,
            sidecars.distillation(self._objective, state.step, state.epoch, state.loss),
        )

"""From settings to a session that is ready to train, with every "auto" resolved."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from studio import files
from studio.config import RunConfig
from studio.config.run import NEW_MODEL
from studio.engine import hardware
from studio.engine.distributed import ProcessGroup
from studio.engine.forward.batches import shared_starts
from studio.engine.forward.network import Network
from studio.engine.generate.answers import context_length
from studio.engine.model import loader, trainable
from studio.engine.text.corpus import Prepared, prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import load_tokenizer
from studio.engine.train.checkpoints import TrainerState, require_unchanged
from studio.engine.train.session import Session
from studio.events import Monitor
from studio.models import Source, resolve
from studio.planning import choice
from studio.planning.schedule import Order
from studio.planning.sizes import ModelSizes
from studio.runs.folder import RunFolder

_MOST_EVALUATIONS = 10
# Validation is at most a third of the tokens that training sees in between, which is about a seventh of the time.
_TRAINED_PER_VALIDATED = 3


def _new_model(config: RunConfig, folder: Path, monitor: Monitor) -> Source:
    from studio.engine.train.new_model import create_model

    if not folder.exists():
        with files.new_folder(folder) as staged:
            create_model(config, staged, monitor)
    return resolve(str(folder), monitor)


@contextmanager
def unweighted_source(config: RunConfig, monitor: Monitor) -> Iterator[Source]:
    """The run's model as far as its tokenizer and config, outside any run folder."""
    if not config.model.startswith(NEW_MODEL):
        yield resolve(config.model, monitor, weights=False)
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield _new_model(config, Path(scratch, "initial"), monitor)


def read_data(config: RunConfig, source: Source, monitor: Monitor) -> tuple[RunConfig, Encoder, Prepared]:
    trust = config.trust_remote_code
    context = context_length(loader.load_config(source, trust_remote_code=trust))
    if config.data.max_length > context:
        monitor.log(f"This model holds {context:,} tokens, so that is the length limit.")
        config = config.changed({"data.max_length": context})
    tokenizer = load_tokenizer(source, config.tokenizer, trust_remote_code=trust)
    encoder = Encoder(tokenizer, config.data.max_length, config.data.train_on)
    data = prepare(
        config.data, encoder, monitor, pairs=config.objective.uses_pairs, seed=config.training.seed
    )
    return config, encoder, data


def shared_share(config: RunConfig, data: Prepared) -> float:
    """Of the tokens in the fullest steps, which are those that decide memory."""
    order = Order(len(data.train), config.training)
    fullest = np.argsort(order.step_tokens(data.train.lengths))[-3:]
    steps = [
        [one.ids for key in order.keys(1 + int(step))[:64] for one in data.train[key]] for step in fullest
    ]
    return sum(sum(shared_starts(rows)) for rows in steps) / sum(len(ids) for rows in steps for ids in rows)


def _resolve_autos(
    config: RunConfig,
    source: Source,
    data: Prepared,
    device: torch.device,
    processes: ProcessGroup,
    monitor: Monitor,
) -> RunConfig:
    def shape(of: Source) -> ModelSizes:
        return ModelSizes.of(loader.load_config(of, trust_remote_code=config.trust_remote_code).to_dict())

    settings, teacher = (
        config.training,
        config.objective.teacher if config.objective.kind == "distill" else None,
    )
    work = choice.Workload(
        config,
        shape(source),
        data.train.lengths,
        shape(resolve(teacher, monitor, weights=False)) if teacher else None,
        shared_share(config, data),
    )
    room = hardware.describe(device)
    dtype = hardware.pick_dtype(settings.precision, device)
    setup = choice.choose(
        work, room, processes.size, next(name for name, one in hardware.DTYPES.items() if one == dtype)
    )
    if (needed := sum(work.parts(setup, processes.size).values())) > room.free_bytes:
        ways = [offer.label for offer in choice.offers(work, room, processes.size)] + [
            "Choose a smaller model"
        ]
        monitor.warn(
            f"This run needs about {files.format_bytes(needed)}, and {files.format_bytes(room.free_bytes)} is free. "
            f"If memory runs out: {'. Or: '.join(ways)}."
        )
    every = settings.eval_every
    if every == "auto":
        validated = int(data.validation.lengths.sum()) if data.validation else 0
        affordable = _TRAINED_PER_VALIDATED * validated / work.step_tokens
        every = max(1, math.ceil(max(work.steps / _MOST_EVALUATIONS, min(affordable, work.steps / 2))))
    return config.changed(
        {
            "device": config.device if processes.size > 1 else str(device),
            "training.learning_rate": config.learning_rate,
            "training.precision": setup.precision,
            "training.micro_batch_tokens": setup.micro_batch_tokens,
            "training.gradient_checkpointing": setup.gradient_checkpointing,
            "training.sharding": setup.shards > 1,
            "training.eval_every": every,
        }
    )


def open_session(
    config: RunConfig,
    folder: RunFolder,
    processes: ProcessGroup,
    monitor: Monitor,
    saved: TrainerState | None,
) -> Session:
    """`saved` is the state of the checkpoint to resume from."""
    device = hardware.pick_device(processes.device_name(config.device))
    new = config.model.startswith(NEW_MODEL)
    with processes.leader_first():
        # Data before weights, so that bad data is refused before a long download.
        source = (
            _new_model(config, folder.path / "initial", monitor)
            if new
            else resolve(config.model, monitor, weights=False)
        )
        config, encoder, data = read_data(config, source, monitor)
        source = source if new else resolve(config.model, monitor)
    config = trainable.inherited_tuning(config, source, monitor)
    config = processes.broadcast(_resolve_autos(config, source, data, device, processes, monitor))
    if saved:
        require_unchanged(saved, config, data.fingerprint, source)
    if config.training.early_stopping and not data.validation:
        monitor.warn("Early stopping needs validation data, so this run goes on to its end.")
    if source.run_dir and not new:  # Its newest checkpoint may be another by the time this run is resumed.
        config = config.changed({"model": str(source.weights_file or source.folder)})
    settings = config.training
    dtype, sharded = (
        hardware.pick_dtype(settings.precision, device),
        settings.sharding is True and processes.size > 1,
    )
    model = trainable.trainable_model(
        config, source, encoder, torch.device("cpu") if sharded else device, dtype, monitor
    )
    if sharded:
        processes.shard(model, loader.blocks(model), device)
    network = Network(model, dtype, fused=settings.fused and not sharded)
    steps = settings.steps_for(len(data.train))
    resumed = saved is not None
    return Session(
        config, folder, source, network, encoder, data, steps, monitor, processes, sharded, resumed
    )

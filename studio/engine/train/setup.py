"""From settings to a session that is ready to train, with every "auto" resolved."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from studio import checksums, devices, files
from studio.background import in_background
from studio.config import RunConfig
from studio.config.address import is_same_repository
from studio.config.data import TaskKind, Thinking
from studio.config.run import NEW_MODEL
from studio.engine import hardware
from studio.engine.distributed import ProcessGroup
from studio.engine.evaluate.background import keep_background
from studio.engine.evaluate.seen_rows import seen_by
from studio.engine.forward.batches import shared_starts
from studio.engine.forward.network import Network
from studio.engine.model import loader, parked, sizing, trainable
from studio.engine.model.layers import blocks, context_length
from studio.engine.text import corpus, kept
from studio.engine.text.corpus import Split
from studio.engine.text.encoder import Encoder
from studio.engine.text.same_tokens import require_same_tokens
from studio.engine.train import inheritance, new_model, resuming
from studio.engine.train.resuming import Checkpoint
from studio.engine.train.session import Session
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import lineage, lookup, support
from studio.models.seen import SeenRows
from studio.models.trained import Pin, Provenance, TrainedModel
from studio.models.trust import Trust
from studio.planning import choice, defaults, fp8
from studio.planning.schedule import Order
from studio.planning.sizes import ModelSizes
from studio.results.plan import Choice, DevicePlan, Offer
from studio.results.task import Task
from studio.runs.checkpoint import TrainerState
from studio.runs.folder import RunFolder

_MOST_EVALUATIONS = 10
# Validation is at most a third of the tokens that training sees in between, which is about a seventh of the time.
_TRAINED_PER_VALIDATED = 3


@dataclass(frozen=True)
class RunData:
    """A run's examples, and its settings with the `choices` that were made for them."""

    config: RunConfig
    encoder: Encoder
    split: Split
    choices: tuple[Choice, ...]

    @property
    def held_out(self) -> int:
        return len(self.split.validation or ())

    @property
    def task(self) -> TaskKind | None:
        return _task_of(self.config, self.split)

    @property
    def warning(self) -> str:
        return defaults.too_little(self.config, self.task, self.held_out, self.split.absent_labels)


def open_session(
    config: RunConfig,
    folder: RunFolder,
    trust: Trust,
    checkpoint: Checkpoint | None,
    processes: ProcessGroup,
    monitor: Monitor,
) -> Session:
    """`checkpoint` is the one to resume from."""
    device = hardware.pick_device(processes.device_name(config.device))
    with processes.leader_first():
        # Data before weights, so that bad data is refused before a long download.
        parent = _parent(config, folder, trust, checkpoint, monitor, weights=False)
        config = trainable.inherited_tuning(config, parent, monitor)
        sizes = sizing.sizes_of(parent)
        read = read_data(config, parent, sizes, SeenRows.read(folder.inherited_rows), monitor, checkpoint)
        if not checkpoint:
            _tell(read, monitor)
        config = read.config
        encoder = read.encoder
        data = read.split
        teacher = _teacher(config, folder, encoder, trust, checkpoint, monitor)
        parent = _parent(config, folder, trust, checkpoint, monitor, weights=True)
        if parent.run and not checkpoint:  # A run's name would mean other weights once it has trained on.
            config = config.changed({"model": str(parent.source.weights_file or parent.folder)})
        origin = checkpoint.provenance.parent if checkpoint else None
        pins = _pin_meanwhile(parent, monitor)
        parent = lineage.keep_parent(folder, parent, monitor)
    parent = replace(parent, whole_experts=_has_whole_experts(checkpoint))
    config = resuming.as_begun(config, checkpoint) if checkpoint else config
    resolved = _resolve_autos(
        config, sizes, teacher, data, device, processes, monitor, resumed=bool(checkpoint)
    )
    config = processes.broadcast(resolved)
    settings = config.training
    state = TrainerState(
        data_fingerprint=data.fingerprint,
        settings=resuming.shared_settings(config),
        total_steps=settings.steps_for(len(data.train)),
        tokenizer_fingerprint=encoder.vocabulary_fingerprint,
        teacher_fingerprint=teacher.pin(monitor).fingerprint if teacher else None,
    )
    if checkpoint:
        state = resuming.continued(checkpoint, state, config, monitor)
    if settings.early_stopping and not data.validation:
        monitor.warn("Early stopping needs validation data, so this run goes on to its end.")
    examples = kept.choose(data, config.split_seed)
    # Only a checkpoint shows that the data and its split are those of an earlier attempt.
    if processes.is_leader and not (checkpoint and kept.is_whole(folder.examples)):
        kept.write(examples, folder.examples, monitor)
        keep_background(data, config.evaluation.documents, folder, monitor)

    dtype = hardware.pick_dtype(settings.precision, device)
    sharded = settings.sharding is True and processes.size > 1
    model = trainable.trainable_model(
        config,
        parent,
        encoder,
        data.occurring,
        checkpoint.adapter if checkpoint else None,
        hardware.CPU if sharded else device,
        dtype,
        monitor,
        sharded=sharded,
        streamed=int(settings.streamed_blocks),
    )
    if sharded:
        processes.shard(model, blocks(model), device)
    network = Network(model, dtype, fused=settings.fused and not sharded)
    base, start = pins.result()
    provenance = Provenance(
        base=None if config.tuning.kind == "full" else base,
        parent=replace(start, name=origin.name) if origin else start,
        bits=config.tuning.base_bits,
        whole_experts=parent.whole_experts,
        precision=hardware.precision_of(dtype),
        system_prompt=inheritance.system_prompt_after(parent, examples.train),
        thinking=data.thinking(parent.thinking),
        calls_tools=data.has_tools or parent.calls_tools,
        data_fingerprint=data.fingerprint,
        task=data.task,
    )
    return Session(
        config=config,
        folder=folder,
        parent=parent,
        teacher=teacher,
        provenance=provenance,
        network=network,
        encoder=encoder,
        data=data,
        choices=read.choices,
        state=state,
        monitor=monitor,
        processes=processes,
        sharded=sharded,
    )


def _tell(read: RunData, monitor: Monitor) -> None:
    for chosen in read.choices:
        if chosen.reason:
            monitor.log(str(chosen))
    if read.warning:
        monitor.warn(read.warning)


def _parent(
    config: RunConfig,
    folder: RunFolder,
    trust: Trust,
    checkpoint: Checkpoint | None,
    monitor: Monitor,
    *,
    weights: bool,
) -> TrainedModel:
    """The model that the run starts from. For a resumed run, the very one that it started from."""
    own = [path for path in (folder.initial_adapter, folder.initial) if path.is_dir()]
    replaced = folder.replaced_model()
    # With a checkpoint, the pin below tells a model that has moved from another. A preset cannot move.
    if replaced and own and (not checkpoint or config.model.startswith(NEW_MODEL)):
        raise resuming.changed("model", replaced)
    if checkpoint and checkpoint.provenance.parent:
        pin = checkpoint.provenance.parent
        parent = lookup.start_of(folder, pin, monitor, trust=trust)
        # A revision or a type in a Hub name is not in the pin's, so only a change to such a name counts.
        is_as_given = not replaced and is_same_repository(config.model, pin.name)
        if not is_as_given and _names_another(config.model, pin, parent):
            raise resuming.changed("model", pin.name)
        return parent
    if config.model.startswith(NEW_MODEL) and not folder.initial.exists():
        with files.new_folder(folder.initial) as staged:
            new_model.create(config, trust, staged, monitor)
            checksums.seal(staged)
        own = [folder.initial]
    name = str(own[0]) if own else config.model
    return lookup.resolve(name, monitor, weights=weights, trust=trust)


def _has_whole_experts(checkpoint: Checkpoint | None) -> bool:
    """A resumed run keeps the base that it began with, and a new one packs the experts, whatever its parent did."""
    return bool(checkpoint and checkpoint.provenance.whole_experts)


def _pin_meanwhile(parent: TrainedModel, monitor: Monitor) -> Future[tuple[Pin, Pin]]:
    """The pins of the base and of the whole parent. Reading every byte takes about as long as loading them."""
    silent = monitor.relay(lambda _: None)

    def pin() -> tuple[Pin, Pin]:
        base = parent.bare().pin(silent)
        return base, parent.pin(silent) if parent.adapter else base

    return in_background(pin)


def _names_another(name: str, pin: Pin, parent: TrainedModel) -> bool:
    """Whether `name`, in run.toml, has been changed to a model other than `parent`, rather than moved."""
    if name.startswith(NEW_MODEL):
        return False
    endings = {PureWindowsPath(known).name for known in (pin.name, parent.source.name, parent.folder)}
    return not endings & set(PureWindowsPath(name).parts[-2:])


def _teacher(
    config: RunConfig,
    folder: RunFolder,
    encoder: Encoder,
    trust: Trust,
    checkpoint: Checkpoint | None,
    monitor: Monitor,
) -> TrainedModel | None:
    if not config.teacher:
        return None
    try:
        unweighted = lookup.resolve(config.teacher, monitor, weights=False, trust=trust)
        require_same_tokens(
            (config.model, encoder.tokenizer),
            (config.teacher, loader.load_tokenizer(unweighted)),
            "Choose a teacher of the student's family, or a size preset as the student.",
            "objective.teacher",
        )
        if checkpoint and checkpoint.state.teacher_fingerprint:
            pin = Pin(config.teacher, fingerprint=checkpoint.state.teacher_fingerprint)
            return lookup.teacher_of(folder, pin, monitor, trust=trust)
        return lookup.resolve(config.teacher, monitor, trust=trust)
    except StudioError as error:
        raise StudioError(error.cause, error.remedy, field="objective.teacher") from None


def data_to_plan(config: RunConfig, monitor: Monitor) -> RunData:
    """The data as the run will read it. No weights are loaded or made, so this can go on beside training."""
    trust = Trust.for_a_look(config.trust_remote_code)
    config = lineage.with_inherited_split(config)
    if config.model.startswith(NEW_MODEL):
        tokenizer = new_model.tokenizer_for(config, trust, monitor)
        return _encode(
            config, tokenizer, config.data.thinking, 0, None, None, monitor
        )  # Size decides nothing.
    model = lookup.resolve(config.model, monitor, weights=False, trust=trust)
    config = trainable.inherited_tuning(config, model, monitor.relay(lambda _: None))
    return read_data(config, model, sizing.sizes_of(model), seen_by(config.model, trust, monitor), monitor)


def read_data(
    config: RunConfig,
    model: TrainedModel,
    sizes: ModelSizes,
    seen: SeenRows | None,
    monitor: Monitor,
    checkpoint: Checkpoint | None = None,
) -> RunData:
    context = context_length(loader.load_config(model))
    if config.data.max_length > context:
        monitor.log(f"This model holds {context:,} tokens, so that is the length limit.")
        config = config.changed({"data.max_length": context})
    thinking = None if checkpoint and not checkpoint.provenance.thinking else config.data.thinking
    if model.task and not seen and not checkpoint:
        monitor.warn(
            "Nothing says which rows the starting model was tuned on. Any that are held out will flatter the result."
        )
    tokenizer = loader.load_tokenizer(model, config.tokenizer)
    earlier = (checkpoint.provenance if checkpoint else model).task
    return _encode(config, tokenizer, thinking, sizes.parameters, seen, earlier, monitor)


def _encode(
    config: RunConfig,
    tokenizer: PreTrainedTokenizerBase,
    thinking: Thinking | None,
    parameters: int,
    seen: SeenRows | None,
    earlier: Task | None,
    monitor: Monitor,
) -> RunData:
    """`seen` and `earlier` are the rows and the task that the model has had so far."""
    encoder = Encoder(tokenizer, config.data.max_length, config.data.train_on, thinking)
    read = partial(corpus.read, pairs=config.objective.uses_pairs, earlier=earlier)
    whole = read(config.data, encoder, monitor)
    if inherited := inheritance.task_choices(config.data, earlier, whole):
        config = defaults.applied(config, inherited)
        whole = read(config.data, encoder, monitor.relay(lambda _: None))  # as a resumed run will read it
    facts = defaults.DataFacts(_task_of(config, whole), len(whole.train), len(whole.task.labels))
    choices = inherited + defaults.choose(config, facts, parameters)
    config = defaults.applied(config, choices)
    whole = replace(whole, task=inheritance.task_after(earlier, whole))
    return RunData(
        config, encoder, corpus.with_held_out(whole, config.data, config.split_seed, monitor, seen), choices
    )


def _task_of(config: RunConfig, data: Split) -> TaskKind | None:
    has_answers = data.train.kind != "text" and not config.objective.uses_pairs
    return data.task.kind if has_answers else None


def shared_share(config: RunConfig, data: Split) -> float:
    """Of the tokens in the fullest steps, which are those that decide memory."""
    order = Order(len(data.train), config.training)
    shared = total = 0
    for step in np.argsort(order.step_tokens(data.train.lengths))[-3:]:
        rows = [side.ids for key in order.keys(1 + int(step))[:64] for side in data.train[key]]
        shared += sum(shared_starts(rows))
        total += sum(map(len, rows))
    return shared / total


def _resolve_autos(
    config: RunConfig,
    sizes: ModelSizes,
    teacher: TrainedModel | None,
    data: Split,
    device: torch.device,
    processes: ProcessGroup,
    monitor: Monitor,
    *,
    resumed: bool,
) -> RunConfig:
    settings = config.training
    work = choice.Workload(
        config,
        sizes,
        data.train.lengths,
        sizing.sizes_of(teacher) if teacher else None,
        shared_share(config, data),
    )
    room = replace(hardware.describe(device), spare_ram_bytes=parked.spare_ram(device))
    fp8.require_usable(config, sizes, room)
    precision = hardware.precision_of(hardware.pick_dtype(settings.precision, device))
    memory = choice.choose(work, room, processes.size, precision)
    if resumed and not work.fits(memory, room, processes.size):  # What it stored was chosen for more memory.
        afresh = config.changed({"training.offload_activations": "auto", "training.streamed_blocks": "auto"})
        memory = choice.choose(replace(work, config=afresh), room, processes.size, precision)
    if memory.precision == "fp16" and support.overflows_fp16(work.sizes.config):
        monitor.warn(
            "This family of models overflows in fp16. If its loss is not a number, set precision to auto."
        )
    plan = choice.plan_with(work, memory, room, processes.size)
    if plan.offloading:
        monitor.log(plan.offloading)
    if settings.streamed_blocks not in ("auto", 0) and not memory.streamed_blocks:
        monitor.warn("No blocks stream: that takes a frozen base, on a device with memory of its own.")
    if not plan.fits:
        _warn_or_refuse(plan, choice.offers(work, room, processes.size), monitor)
    every = settings.eval_every
    if every == "auto":
        validated = int(data.validation.lengths.sum()) if data.validation else 0
        affordable = _TRAINED_PER_VALIDATED * validated / work.step_tokens
        every = max(1, math.ceil(max(work.steps / _MOST_EVALUATIONS, min(affordable, work.steps / 2))))
    return config.changed(
        {
            "device": config.device if processes.size > 1 else str(device),
            "training.precision": memory.precision,
            "training.micro_batch_tokens": memory.micro_batch_tokens,
            "training.gradient_checkpointing": memory.gradient_checkpointing,
            "training.offload_activations": memory.offload_activations,
            "training.streamed_blocks": memory.streamed_blocks,
            "training.sharding": memory.shards > 1,
            "training.eval_every": every,
        }
    )


def _warn_or_refuse(plan: DevicePlan, offers: list[Offer], monitor: Monitor) -> None:
    """An estimate may be too high, so only the parts that are counted exactly can refuse a run."""
    ways = ". Or: ".join([*(offer.label for offer in offers), "Choose a smaller model"])
    certain = plan.memory["Weights"] + plan.memory["Gradients and optimizer"]
    if plan.device == "cpu" and certain > devices.ram_limit():
        raise StudioError(
            f"The run needs about {files.format_bytes(plan.memory_bytes)}, and this computer has "
            f"{files.format_bytes(int(devices.ram_limit()))} of RAM and swap.",
            f"{ways}.",
        )
    monitor.warn(f"{plan.shortfall} If memory runs out: {ways}.")

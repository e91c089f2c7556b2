"""Pruning without training: pick the text, measure, prune, measure again, save."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from studio import files, paths
from studio.config import DataConfig
from studio.config.compress import PruneConfig, parse_pattern
from studio.data.examples import Document
from studio.engine import hardware
from studio.engine.compress import depth, pruning
from studio.engine.forward.network import Network
from studio.engine.model import loader, published, sidecars
from studio.engine.model.layers import require_finite
from studio.engine.text import kept
from studio.engine.text.corpus import Examples, prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.run_examples import run_examples, split_again
from studio.engine.text.tokens import EncodedExample
from studio.errors import StudioError
from studio.events import Monitor
from studio.models.trained import TrainedModel
from studio.results.compress import PruneResult

_FEW_TOKENS = 2048


def prune(config: PruneConfig, source: TrainedModel, folder: Path, monitor: Monitor) -> PruneResult:
    """Writes the pruned model into `folder`."""
    by_depth = config.method == "depth"
    keep = depth.blocks_to_keep(loader.load_skeleton(source.bare()), config.target) if by_depth else None
    encoder = loader.load_encoder(source, config.max_length)
    data, calibration, held_out = _text(config, source, encoder, monitor)
    model, saved_dtype = _load(config, source, monitor)
    dtype = model.dtype
    for name, weight in model.named_parameters():
        require_finite(weight, name, source.name, "source")
    parameters = model.num_parameters()
    files.require_space(folder, parameters * saved_dtype.itemsize, "The pruned model")

    before, _ = perplexity(model, held_out, "Measuring the model", monitor)
    text = [torch.from_numpy(item[0].ids.astype(np.int64)) for item in calibration]
    changes: list[float] = []
    dropped: list[int] = []
    if keep:
        changes, dropped = depth.prune_depth(model, keep, text, monitor)
    else:
        pruning.prune_weights(
            model, config.method, config.target, parse_pattern(config.pattern), text, monitor
        )
    _store_as(model, saved_dtype, dtype)  # What is measured is what is saved.
    after, scored = perplexity(model, held_out, "Measuring the pruned model", monitor)
    layers, shares = pruning.sparsity_map(model)

    monitor.progress("Saving")
    _store_as(model, saved_dtype, saved_dtype)
    model.save_pretrained(folder)
    published.complete(folder, source)
    encoder.tokenizer.save_pretrained(folder)
    source.merged_into(hardware.precision_of(saved_dtype)).write(folder)
    return PruneResult(
        config=config,
        data=data,
        path=Path(config.out),
        parameters_before=parameters,
        parameters_after=model.num_parameters(),
        size_bytes=files.folder_size(folder),
        global_sparsity=sidecars.write_sparsity(folder)["global_sparsity"],
        layers=layers,
        sparsity=shares,
        block_changes=tuple(changes),
        dropped_blocks=tuple(dropped),
        calibration_tokens=sum(map(len, text)),
        held_out_tokens=scored,
        perplexity_before=before,
        perplexity_after=after,
    )


def _load(config: PruneConfig, source: TrainedModel, monitor: Monitor) -> tuple[PreTrainedModel, torch.dtype]:
    """The model to prune, and the dtype to save it in."""
    if getattr(loader.load_config(source), "quantization_config", None):
        raise StudioError(
            f"{source.name} is stored in 4 or 8 bits.", "Prune its 16-bit original.", field="source"
        )
    device = hardware.pick_device(config.device)
    if not (source.adapter or source.precision):
        dtype = loader.usual_dtype(source, device)
        stored = loader.load_config(source).dtype
        model = loader.load(source, device, dtype, monitor, streamed=0)
        return model, stored if stored and stored.itemsize <= dtype.itemsize else dtype
    # What training changed is mostly finer than 16 bits, and would be rounded away.
    model = loader.load_merged(source, device, monitor)
    if config.device == "auto" and not loader.fits_in_fp32(replace(source, bits=16), device):
        monitor.log("The model is pruned on the CPU, since it has to stay in fp32.")
        device = hardware.CPU
    return model.to(device), torch.float32


def _text(
    config: PruneConfig, source: TrainedModel, encoder: Encoder, monitor: Monitor
) -> tuple[DataConfig | None, list[EncodedExample], list[EncodedExample]]:
    """The data's settings, the examples to calibrate on, and others to score on."""
    wanted = 0 if config.method == "magnitude" else config.calibration_tokens
    data = config.data_config()
    own = split_again(source, data, encoder, monitor) if data else None
    if data and not own:
        examples = kept.choose(prepare(data, encoder, monitor, pairs=False, seed=config.seed), config.seed)
    elif source.run:  # The model has seen all of its data but for what the run itself held out.
        run = source.run.config()
        data = run.data.changed({"split_seed": run.split_seed})
        examples = own or run_examples(source, encoder, monitor, training_tokens=wanted)
    elif wanted:
        monitor.warn(
            "No text was given, so a page of general English is used to calibrate, and perplexity is not "
            "measured. Text like that which the model will see (--data) gives a better model."
        )
        general = paths.resource("samples", "general.txt").read_text(encoding="utf-8")
        return None, encoder.encode(Document(general)), []
    else:
        return None, [], []
    order = np.random.default_rng(config.seed).permutation(len(examples.train))
    calibration = _take(examples.train, order, wanted, encoder)
    found = sum(len(side) for (side,) in calibration)
    if found < min(_FEW_TOKENS, wanted):
        monitor.warn(f"The data has only {found:,} tokens to calibrate on. More text gives a better model.")
    held = examples.held_out
    return data, calibration, _take(held, range(len(held)), config.evaluation_tokens, encoder) if held else []


def _take(examples: Examples, order: Iterable[int], tokens: int, encoder: Encoder) -> list[EncodedExample]:
    """About `tokens` tokens, within the encoder's length limit; of a pair, the chosen side."""
    taken: list[EncodedExample] = []
    for index in order:
        if tokens <= 0:
            break
        side = encoder.fit(examples[index][0])
        if side.trained.any():
            taken.append((side,))
            tokens -= len(side)
    return taken


@torch.no_grad()
def perplexity(
    model: PreTrainedModel, items: Sequence[EncodedExample], label: str, monitor: Monitor
) -> tuple[float | None, int]:
    """On the labelled tokens, and how many those are."""
    if not items:
        return None, 0
    network = Network(model, model.dtype)
    total = 0.0
    count = 0
    for done, item in enumerate(items):
        monitor.progress(label, done, len(items), "examples")
        with network.autocast():
            logprobs = network.logprobs(network.collate([item]))
        total -= logprobs.float().sum().item()
        count += len(logprobs)
    return math.exp(min(total / count, 700)), count


def _store_as(model: PreTrainedModel, precision: torch.dtype, dtype: torch.dtype) -> None:
    """`model.to` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(precision).to(dtype)

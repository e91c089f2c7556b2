"""Pruning without training: pick the text, measure, prune, measure again, save."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from studio import files, paths
from studio.config import DataConfig
from studio.config.compress import PruneConfig, parse_pattern
from studio.data.examples import Document
from studio.engine import hardware
from studio.engine.compress import pruning
from studio.engine.forward.network import Network
from studio.engine.model import sidecars
from studio.engine.model.loader import is_quantized, load_config, load_model
from studio.engine.text.corpus import Corpus, prepare
from studio.engine.text.encoder import Encoder
from studio.engine.text.tokenizer import load_tokenizer
from studio.engine.text.tokens import EncodedExample
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source
from studio.results.compress import PruneResult


def prune(
    config: PruneConfig, data: DataConfig | None, source: Source, folder: Path, monitor: Monitor
) -> PruneResult:
    """Writes the pruned model into `folder`."""
    trust = config.trust_remote_code
    tokenizer = load_tokenizer(source, trust_remote_code=trust)
    stored = load_config(source, trust_remote_code=trust)
    context = getattr(stored.get_text_config(), "max_position_embeddings", None) or config.max_length
    calibration, held_out = _text(config, data, Encoder(tokenizer, min(config.max_length, context)), monitor)

    device = hardware.pick_device(config.device)
    dtype = hardware.pick_dtype("auto", device)
    model = load_model(source, device, dtype, monitor, trust_remote_code=trust)
    if is_quantized(model):
        raise StudioError(
            f"{source.name} is stored in 4 or 8 bits.", "Prune its 16-bit original.", field="source"
        )
    # An adapter's changes are mostly finer than its base's 16 bits, and would be rounded away.
    keeps_dtype = stored.dtype and not source.adapter_dir and stored.dtype.itemsize <= dtype.itemsize
    saved_dtype = stored.dtype if keeps_dtype else dtype
    parameters = model.num_parameters()
    files.require_space(folder, parameters * saved_dtype.itemsize, "The pruned model")

    before, _ = perplexity(model, held_out, "Measuring the model", monitor)
    text = [torch.from_numpy(item[0].ids.astype(np.int64)) for item in calibration]
    changes: list[float] = []
    dropped: list[int] = []
    if config.method == "depth":
        changes, dropped = pruning.prune_depth(model, config.target, text, monitor)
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
    tokenizer.save_pretrained(folder)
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


def _text(
    config: PruneConfig, data: DataConfig | None, encoder: Encoder, monitor: Monitor
) -> tuple[list[EncodedExample], list[EncodedExample]]:
    """Items to calibrate on, and others to score on."""
    if not data and config.method == "magnitude":
        return [], []
    if not data:
        monitor.warn(
            "No text was given, so a page of general English is used to calibrate, and perplexity is not "
            "measured. Text like that which the model will see (--data) gives a better model."
        )
        return encoder.encode(
            Document(paths.resource("samples", "general.txt").read_text(encoding="utf-8"))
        ), []
    prepared = prepare(data, encoder, monitor, pairs=False, seed=config.seed)
    order = np.random.default_rng(config.seed).permutation(len(prepared.train))
    calibration = _take(
        prepared.train, order, 0 if config.method == "magnitude" else config.calibration_tokens
    )
    if calibration and (found := sum(len(item[0]) for item in calibration)) < min(
        2048, config.calibration_tokens
    ):
        monitor.warn(f"The data has only {found:,} tokens to calibrate on. More text gives a better model.")
    held = prepared.validation
    return calibration, _take(held, range(len(held)), config.evaluation_tokens) if held else []


def _take(corpus: Corpus, order: Iterable[int], tokens: int) -> list[EncodedExample]:
    items = []
    for index in order:
        if tokens <= 0:
            break
        items.append(corpus[index])
        tokens -= len(items[-1][0])
    return items


@torch.no_grad()
def perplexity(
    model: Any, items: Sequence[EncodedExample], label: str, monitor: Monitor
) -> tuple[float | None, int]:
    """On the labelled tokens, and how many those are."""
    if not items:
        return None, 0
    network, total, count = Network(model, model.dtype), 0.0, 0
    for done, item in enumerate(items):
        monitor.progress(label, done, len(items), "examples")
        with network.autocast():
            logprobs = network.logprobs(network.collate([item]))
        total, count = total - logprobs.float().sum().item(), count + len(logprobs)
    return math.exp(min(total / count, 700)), count


def _store_as(model: Any, precision: torch.dtype, dtype: torch.dtype) -> None:
    """`model.to` would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(precision).to(dtype)

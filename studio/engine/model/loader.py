"""The one loader: from a `TrainedModel` to the model as it was trained."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging

from studio.config.data import Thinking
from studio.engine import compat, hardware
from studio.engine.hardware import CPU, DTYPES
from studio.engine.model import (
    adapters,
    constraints,
    embeddings,
    experts,
    parked,
    placement,
    pretrained,
    streaming,
)
from studio.engine.model.layers import CausalLM, context_length, is_quantized
from studio.engine.model.measuring import measure
from studio.engine.text import tokenizer as tokenizers
from studio.engine.text.encoder import Encoder
from studio.errors import Cancelled, Damaged, StudioError
from studio.events import Monitor
from studio.models import support
from studio.models.source import has_tokenizer, tensor_shapes
from studio.models.targets import is_routed
from studio.models.trained import TrainedModel
from studio.planning import memory

# Progress and warnings travel as events instead.
logging.set_verbosity_error()
logging.disable_progress_bar()

_FP32_BYTES = {16: 4.0, 8: 2.0, 4: 1.5}  # for each parameter, by the bits of the base; embeddings stay whole
_GGUF_PARAMETERS_A_BYTE = 2
_ADAPTER_COPIES = 2  # itself, and what fused layers compute with


@contextmanager
def explained(model: TrainedModel) -> Iterator[None]:
    try:
        yield
    except (StudioError, Cancelled):
        raise
    except Exception as error:  # A bad file surfaces as whatever the code that reads it happens to raise.
        if any(
            map(hardware.is_out_of_memory, [error, *map(RuntimeError, compat.conversion_failures(error))])
        ):
            cause = f"The weights of {model.name} don't fit in the device's memory."
            remedy = "Use 4 bits for the base model, or a smaller model."
        elif "trust_remote_code" in str(error):
            cause = f"{model.source.name} needs to run Python code of its own."
            raise StudioError(cause, tokenizers.HOW_TO_TRUST, field="trust_remote_code") from None
        elif "ignore_mismatched_sizes" in str(error):
            cause = f"The weights of {model.name} don't have the sizes that its config.json gives."
            remedy = "Put the model's own config.json beside them."
        else:
            detail = str(error).partition("\n")[0][:300].rstrip(".:")
            cause = f"{model.name} cannot be loaded as a causal language model: {detail}."
            remedy = "Check that it is a text-generation model and that its files are whole."
        raise StudioError(cause, remedy, field="model") from None


def load_config(model: TrainedModel) -> PreTrainedConfig:
    source = model.source
    with explained(model):
        if source.gguf_file:
            from studio.engine.gguf.reader import read_config

            return read_config(source.gguf_file)
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=_is_trusted(model))
    compat.name_weights_file(config, None)
    if not _is_trusted(model):
        compat.use_builtin_kernels(config)
    return config


def load_tokenizer(model: TrainedModel, override: str | None = None) -> PreTrainedTokenizerBase:
    """The model's tokenizer, or `override` (a tokenizer.json or its folder). It always has a chat template."""

    def own() -> PreTrainedTokenizerBase | None:
        if model.source.gguf_file and not (model.adapter and has_tokenizer(model.adapter.folder)):
            from studio.engine.gguf.reader import read_tokenizer

            return read_tokenizer(model.source.gguf_file)
        return tokenizers.from_folder(model.tokenizer_folder, model.trust)

    tokenizer = tokenizers.from_override(Path(override), own, model.trust) if override else own()
    if tokenizer is None:
        raise StudioError(
            f"{model.name} has no tokenizer that can be loaded.",
            "Put its tokenizer.json beside the weights, or name one in the tokenizer setting.",
            field="tokenizer",
        )
    return tokenizers.complete(tokenizer)


def load_encoder(
    model: TrainedModel, max_length: int, train_on: str = "answers", thinking: Thinking | None = "auto"
) -> Encoder:
    """Its length limit is `max_length`, or the model's context if that is less.

    Its template thinks by default as the model was trained to, so a tokenizer saved from it does so anywhere.
    """
    limit = min(max_length, context_length(load_config(model)))
    encoder = Encoder(load_tokenizer(model), limit, train_on, thinking)
    if model.thinks is not None:
        encoder.template.jinja.set_default(model.thinks)
    return encoder


def load_skeleton(model: TrainedModel) -> PreTrainedModel:
    """The layers and shapes under any adapter, without weights."""
    config = load_config(model)
    with explained(model), torch.device("meta"):
        skeleton = pretrained.auto_class(config).from_config(
            copy.deepcopy(config), trust_remote_code=_is_trusted(model)
        )
        if model.adapter:
            embeddings.resize(skeleton, embeddings.count_under(model.adapter, skeleton))
    return skeleton


def skeleton_of(config: PreTrainedConfig, *, trusted: bool) -> PreTrainedModel:
    """A skeleton that can be built beside training. It has no dtype: transformers would make that every thread's
    default meanwhile."""
    config = copy.deepcopy(config)
    sections = [config]
    for section in sections:
        section.dtype = None
        sections += filter(None, (getattr(section, key, None) for key in section.sub_configs))
    with torch.device("meta"):
        return pretrained.auto_class(config).from_config(config, trust_remote_code=trusted)


def usual_dtype(model: TrainedModel, device: torch.device) -> torch.dtype:
    """What "auto" means for this model on this device."""
    usual = hardware.pick_dtype("auto", device)
    overflows = usual == torch.float16 and support.overflows_fp16(load_config(model).to_dict())
    return torch.float32 if overflows else usual


def compute_dtype(model: TrainedModel, device: torch.device, monitor: Monitor) -> torch.dtype:
    """The precision of training where the device is good at it, and otherwise fp32 if there is room."""
    usual = usual_dtype(model, device)
    if not model.precision:
        return usual
    trained = DTYPES[model.precision]
    if torch.float32 not in (usual, trained):
        return trained if device.type == "cuda" and hardware.is_modern_gpu(device) else usual
    if fits_in_fp32(model, device):
        return torch.float32
    if usual == torch.float32:
        return trained
    monitor.warn(f"{model.name} doesn't fit in fp32, so it runs in 16 bits, which blurs a small update.")
    return usual


def fits_in_fp32(model: TrainedModel, device: torch.device) -> bool:
    source = model.source
    held = _as_held(model)
    if source.gguf_file:
        parameters = _GGUF_PARAMETERS_A_BYTE * source.gguf_file.stat().st_size
        return parameters * _FP32_BYTES[held.bits] < hardware.memory_available(device)
    if support.quant_method(source.config()):
        shapes = {name: tuple(one.shape) for name, one in load_skeleton(model.bare()).named_parameters()}
    else:
        shapes = {
            name: shape for file in source.weight_files() for name, shape in tensor_shapes(file).items()
        }
    size = sum(
        math.prod(shape) * _FP32_BYTES[16 if held.whole_experts and is_routed(name, shape) else held.bits]
        for name, shape in shapes.items()
    )
    return size < hardware.memory_available(device)


def blocks_to_stream(model: TrainedModel, device: torch.device, dtype: torch.dtype) -> int | None:
    """How many must stay in RAM for the model to answer on the device. None if that is no way to make it fit."""
    ram = parked.spare_ram(device)
    is_rewritten = not model.adapter and not model.constraints.baked
    if not ram or is_rewritten:
        return None
    adapter = model.adapter.weights_file.stat().st_size if model.adapter else 0
    room = hardware.memory_available(device) - _ADAPTER_COPIES * adapter
    held = _as_held(model)
    base = memory.FrozenBase(
        measure(load_skeleton(model)), held.bits, dtype.itemsize, held.expanded, held.whole_experts
    )
    return base.blocks_to_stream(room, ram)


def load(
    model: TrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    *,
    streamed: int | None = None,
) -> CausalLM:
    """The model in evaluation mode, to run under autocast to `dtype`. For `streamed`, see `load_base`.

    An adapter is merged only into fp32 weights. In any fewer bits that would round a small update away.
    """
    fully_tuned = bool(model.precision) and not model.adapter and model.bits == 16
    if fully_tuned and stored_dtype(model) == torch.float32 and fits_in_fp32(model, device):
        dtype = torch.float32
    loaded = load_base(model, device, dtype, monitor, streamed=streamed)
    if not model.adapter:
        constraints.restore(loaded, model)
        return loaded
    loaded = load_adapter(loaded, model).eval()
    can_merge = dtype == torch.float32 and not is_quantized(loaded) and not streaming.count(loaded)
    return loaded.merge_and_unload() if can_merge else loaded


def load_dense(model: TrainedModel, dtype: torch.dtype, device: torch.device, monitor: Monitor) -> CausalLM:
    """The model on the CPU in plain floating point, with any adapter unmerged. In the dtype that it is stored in,
    it stays memory-mapped. A 4- or 8-bit base is rounded on `device`, and has the values that training saw."""
    dense = load_base(
        replace(model, bits=16, expanded=True), CPU, dtype, monitor, mapping_on=device, streamed=0
    )
    if _as_held(model).bits < 16 and (model.adapter or model.bits < 16):
        from studio.engine.model import low_bit

        trained = DTYPES[model.precision or "fp32"]
        streamed = blocks_to_stream(model, device, trained)
        fits = streamed is not None or fits_in_fp32(model, device)
        packed = load_base(model, device if fits else CPU, trained, monitor, streamed=streamed or 0)
        with streaming.on_demand(packed):
            low_bit.expand_into(dense, packed, trained, monitor)
    if model.adapter:
        return load_adapter(dense, model).eval().requires_grad_(False)
    constraints.restore(dense, model)
    return dense.requires_grad_(False)


def load_merged(model: TrainedModel, device: torch.device, monitor: Monitor) -> PreTrainedModel:
    """One fp32 model on the CPU that computes what the trained one does."""
    dense = load_dense(model, torch.float32, device, monitor).float()
    return dense.merge_and_unload() if model.adapter else dense


def load_adapter(base: PreTrainedModel, model: TrainedModel, *, trainable: bool = False) -> PeftModel:
    assert model.adapter
    folder = model.adapter.folder
    with explained(model):
        embeddings.resize(base, embeddings.count_under(model.adapter, base))
        adapted = adapters.attach(base, model.adapter, trainable=trainable)
        # With the stop tokens that the adapter has learnt
        base.generation_config = pretrained.generation_config(folder) or base.generation_config
    placement.fetch_trained(adapted)
    with streaming.on_demand(adapted):
        constraints.restore(adapted, model)
    return adapted


def load_base(
    model: TrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    *,
    mapping_on: torch.device | None = None,
    streamed: int | None = None,
) -> PreTrainedModel:
    """The weights under any adapter, in the bits that `_as_held` gives.

    With `mapping_on`, quantized files are expanded on that device into a temporary file, not into memory.
    `streamed` blocks stay in RAM, and are frozen. By default that is as many as the device has no room for.
    """
    monitor.progress(f"Loading {model.name}")
    if streamed is None:
        streamed = blocks_to_stream(model, device, dtype) or 0
        if streamed:
            monitor.log(f"{model.name} is larger than the GPU, so {streamed} of its blocks stream from RAM.")
    config = load_config(model)
    skeleton = load_skeleton(model.bare())
    with explained(model):
        hardware.place_workspaces(device)
        base = pretrained.read(
            _as_held(model), config, skeleton, device, dtype, monitor, mapping_on, streamed
        )
    experts.install(base)
    base.name_or_path = base.config.name_or_path = model.source.name  # PEFT records it in adapters.
    monitor.check()
    return base.eval()


def stored_dtype(model: TrainedModel) -> torch.dtype:
    """That of the largest tensor under any adapter."""
    path = model.source.weight_files()[0]
    if model.source.gguf_file:
        return torch.bfloat16  # Half of fp32's size, and unlike fp16 safe for any model to run in.
    if support.quant_method(model.source.config()):
        return load_config(model).dtype or torch.bfloat16
    if not path.is_file():  # not downloaded yet
        return load_config(model).dtype or torch.float32
    try:
        with safe_open(path, "pt") as file:
            largest = max(map(file.get_slice, file.keys()), key=lambda part: math.prod(part.get_shape()))
    except (SafetensorError, ValueError):
        raise Damaged(path, "Copy or download it again.") from None
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(largest.get_dtype(), torch.float32)


def _as_held(model: TrainedModel) -> TrainedModel:
    """With the bits that it has in memory. At 16 nothing is rounded, but what bitsandbytes stored can stay so."""
    config = model.source.config()
    # Version 1 never rounded a quantized checkpoint again, whatever its run's `base_bits` said.
    is_version_1 = model.whole_experts
    if model.bits < 16 and not (is_version_1 and support.quant_method(config)):
        return model
    needs_floats = model.expanded or not model.constraints.baked
    return replace(model, bits=16 if needs_floats else support.default_bits(config), whole_experts=True)


def _is_trusted(model: TrainedModel) -> bool:
    return model.trust.allows(model.source.folder)

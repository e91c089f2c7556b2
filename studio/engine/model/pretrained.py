"""The one call of transformers' `from_pretrained`: where it finds the weights, what it quantizes, where it puts them."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers.base import get_keys_to_not_convert

from studio.engine import compat
from studio.engine.hardware import DTYPES
from studio.engine.model import placement, streaming
from studio.engine.model.layers import is_quantized, towers
from studio.engine.model.prequantized import StoredWeights
from studio.events import Monitor
from studio.models import support
from studio.models.source import Source, refusal
from studio.models.trained import TrainedModel


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM]:
    """A multimodal checkpoint stays whole, so that its adapter and its export fit the published class."""
    is_multimodal = (
        config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def generation_config(folder: Path) -> GenerationConfig | None:
    return GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").is_file() else None


def read(
    model: TrainedModel,
    config: PreTrainedConfig,
    skeleton: PreTrainedModel,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    mapping_on: torch.device | None,
    streamed: int,
) -> PreTrainedModel:
    """See `loader.load_base`. Each weight is quantized as it arrives, so the 16-bit model is never whole."""
    source = model.source
    # Weights that pass through another precision first would round to other levels than in training.
    read_as = DTYPES[model.precision] if model.bits < 16 and model.precision else dtype
    options = _options(model, config)
    stored = StoredWeights(source, skeleton) if support.quant_method(source.config()) else None
    # bitsandbytes' own checkpoint, in the bits that it has, stays just as its maker left it.
    as_stored = stored if support.is_bitsandbytes(source.config(), model.bits) else None
    if model.bits < 16:
        from studio.engine.model import low_bit, packing

        quantization = low_bit.loading_config(model.bits, dtype, whole_experts=model.whole_experts)
        if streamed and model.whole_experts:
            quantization = packing.without_experts(quantization)
        whole = as_stored.left_whole(skeleton) if as_stored else []
        quantization.llm_int8_skip_modules = [*get_keys_to_not_convert(skeleton), *towers(skeleton), *whole]
        options["quantization_config"] = quantization
    if stored:
        size = skeleton.num_parameters() * read_as.itemsize
        options["state_dict"] = (
            stored.mapped(read_as, mapping_on, size, monitor)
            if mapping_on
            else stored.lazy(read_as, device, monitor)
        )
        options["generation_config"] = generation_config(source.folder)
        for section in (config, config.get_text_config()):
            vars(section).pop("quantization_config", None)
    else:
        options |= _files(source, config, skeleton, read_as, monitor)
    reader, folder = (
        (type(skeleton), None) if "state_dict" in options else (auto_class(config), source.folder)
    )
    places = placement.device_map(skeleton, device, streamed)
    base, report = reader.from_pretrained(
        folder, config=config, dtype=read_as, device_map=places, output_loading_info=True, **options
    )
    missing = sorted(report["missing_keys"])
    if missing:
        raise refusal(
            f"{model.name} lacks {len(missing)} of a language model's weights, such as {missing[0]}.",
            "Choose a text-generation model whose files are whole.",
        )
    if source.gguf_file:
        compat.forget_quantizer(base)
    compat.name_weights_file(base.config, None)
    if as_stored and model.bits == 4:
        as_stored.restore_4bit(base)
    if is_quantized(base):
        low_bit.prepare(base, read_as, dtype)
    placement.connect(base, device, streamed)
    if streamed:
        streaming.stream(base.requires_grad_(False), streamed)
    return base


def _options(model: TrainedModel, config: PreTrainedConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"trust_remote_code": model.trust.allows(model.source.folder)}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the cap out.
    options["use_kernels"] = False  # transformers 5.27 would fetch code from the Hub and run it, unasked.
    return options


def _files(
    source: Source, config: PreTrainedConfig, skeleton: PreTrainedModel, dtype: torch.dtype, monitor: Monitor
) -> dict[str, Any]:
    """The arguments that say where the weights are."""
    if source.weights_file:
        compat.name_weights_file(config, source.weights_file.name)
    if not source.gguf_file:
        return {"use_safetensors": True}
    from studio.engine.gguf import reader

    monitor.log(f"{source.gguf_file.name} is expanded to floating point as it loads; its rounding stays.")
    if reader.has_record(source.gguf_file):
        return {"state_dict": reader.read_weights(source.gguf_file, skeleton, dtype, monitor)}
    return {"gguf_file": source.gguf_file.name}

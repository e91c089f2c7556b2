"""Loads a source as a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

from studio.engine import hardware
from studio.errors import Cancelled, StudioError
from studio.events import Monitor
from studio.models import Source

# Progress and warnings travel as events instead.
logging.set_verbosity_error()
logging.disable_progress_bar()


@contextmanager
def explained(source: Source) -> Iterator[None]:
    try:
        yield
    except (StudioError, Cancelled):
        raise
    except Exception as error:  # A bad file surfaces as whatever the code that reads it happens to raise.
        if hardware.is_out_of_memory(error):
            cause = f"The weights of {source.name} don't fit in the device's memory."
            remedy = "Use 4 bits for the base model, or a smaller model."
        elif "trust_remote_code" in str(error):
            cause = f"{source.name} needs to run Python code of its own."
            remedy = "If you trust its authors, turn on trust_remote_code."
        elif "ignore_mismatched_sizes" in str(error):
            cause = f"The weights of {source.name} don't have the sizes that its config.json gives."
            remedy = "Put the model's own config.json beside them."
        else:
            detail = str(error).partition("\n")[0][:300].rstrip(".:")
            cause = f"{source.name} cannot be loaded as a causal language model: {detail}."
            remedy = "Check that it is a text-generation model and that its files are whole."
        raise StudioError(cause, remedy, field="model") from None


def load_config(source: Source, *, trust_remote_code: bool = False) -> Any:
    with explained(source):
        if source.gguf_file:
            from studio.engine.gguf.reader import read_config

            return read_config(source.gguf_file)
        return AutoConfig.from_pretrained(source.model_dir, trust_remote_code=trust_remote_code)


def load_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    *,
    bits: int = 16,
    merge: bool = True,
    trust_remote_code: bool = False,
) -> Any:
    """The model, in evaluation mode. An adapter is merged in, unless `merge` is false or the base is
    quantized: merging into 4 or 8 bits would round the training away."""
    from studio.engine.model import constraints

    model = load_base(source, device, dtype, monitor, bits=bits, trust_remote_code=trust_remote_code)
    if source.adapter_dir:
        model = load_adapter(model, source)
        if merge and bits == 16:
            model = model.merge_and_unload()
    else:
        constraints.restore(model, source.folder)
    return model.eval()


def load_adapter(base: Any, source: Source, *, trainable: bool = False) -> Any:
    from peft import PeftModel

    from studio.engine.model import constraints

    with explained(source):
        model = PeftModel.from_pretrained(
            base, source.adapter_dir, is_trainable=trainable, torch_device="cpu"
        )
    constraints.restore(model, source.folder)
    if (
        source.folder / "generation_config.json"
    ).is_file():  # with the stop tokens that the adapter has learnt
        base.generation_config = GenerationConfig.from_pretrained(source.folder)
    return model


def load_base(
    source: Source,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    *,
    bits: int = 16,
    trust_remote_code: bool = False,
) -> Any:
    """The weights under the source's adapter, if it has one."""
    monitor.progress(f"Loading {source.name}")
    config = load_config(source, trust_remote_code=trust_remote_code)
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    if source.gguf_file:
        options["gguf_file"] = source.gguf_file.name
        monitor.log(f"{source.gguf_file.name} is expanded to floating point as it loads; its rounding stays.")
    else:
        options["use_safetensors"] = True
    if source.weights_file:
        config.transformers_weights = source.weights_file.name
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA leaves the cap out.
    if bits < 16 and not getattr(config, "quantization_config", None):
        from studio.engine.model import low_bit

        options["quantization_config"] = low_bit.loading_config(bits, dtype)
    with explained(source):
        model, report = AutoModelForCausalLM.from_pretrained(
            source.model_dir,
            config=config,
            dtype=dtype,
            device_map={"": device},
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise StudioError(
            f"{source.name} lacks {len(missing)} of a language model's weights, such as {missing[0]}.",
            "Choose a text-generation model whose files are whole.",
            field="model",
        )
    if source.gguf_file:
        from studio.engine.gguf.reader import make_ordinary

        make_ordinary(model)
    if source.weights_file:
        del model.config.transformers_weights
    if is_quantized(model):
        from studio.engine.model import low_bit

        low_bit.prepare(model)
    model.name_or_path = model.config.name_or_path = source.base  # PEFT records it in adapters.
    monitor.check()
    return model.eval()


def is_quantized(model: nn.Module) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False))


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one, with the adapter's layers still in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def blocks(model: Any) -> nn.ModuleList:
    """The model's repeated layers."""
    count = model.config.get_text_config().num_hidden_layers
    decoder = unwrapped(model).get_decoder()
    return next(m for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m) == count)

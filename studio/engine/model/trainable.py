"""Makes a source trainable: adds an adapter, continues the one it has, or frees all its weights."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from studio import files
from studio.config import RunConfig
from studio.engine.model import loader
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source

_NOT_TEXT = r".*(vision|visual|audio|multi_modal).*"


def inherited_tuning(config: RunConfig, source: Source, monitor: Monitor) -> RunConfig:
    """An adapter is trained further as it is, so that the result is still one adapter on the same base."""
    if not source.adapter_dir or config.tuning.kind == "full":
        return config
    stored = files.read_json(source.adapter_dir / "adapter_config.json")
    if stored.get("peft_type") != "LORA":
        raise StudioError(
            f"{source.name} is a {stored.get('peft_type')} adapter, and only LoRA and DoRA can be continued.",
            "Export it as a merged model and train that.",
            field="model",
        )
    kind, targets = "dora" if stored.get("use_dora") else "lora", stored["target_modules"]
    monitor.log(
        f"Continuing the adapter of {source.name}, with its own kind, rank ({stored['r']}) and layers."
    )
    changes = {"tuning.kind": kind, "tuning.rank": stored["r"], "tuning.alpha": stored["lora_alpha"]}
    return config.changed(
        changes | {"tuning.targets": sorted(targets) if isinstance(targets, list) else [targets]}
    )


def trainable_model(
    config: RunConfig,
    source: Source,
    encoder: Encoder,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
) -> Any:
    """What is trained is kept in fp32: in 16 bits, small updates would round away."""
    tuning, trust = config.tuning, config.trust_remote_code
    if tuning.kind == "full":
        model = loader.load_model(source, device, torch.float32, monitor, trust_remote_code=trust)
        if loader.is_quantized(model):
            raise StudioError(
                f"{source.name} is stored in 4 or 8 bits.", "Use lora or dora.", field="tuning.kind"
            )
        model.requires_grad_(True)
    else:
        model = loader.load_base(
            source, device, dtype, monitor, bits=tuning.base_bits, trust_remote_code=trust
        )
    torch.manual_seed(config.training.seed)
    _fit_vocabulary(model, encoder, tuning.kind == "full")
    new_stops = _stop_with(model, encoder)
    if tuning.kind != "full":
        if source.adapter_dir:
            model = loader.load_adapter(model, source, trainable=True)
        else:
            model = _add_adapter(model, config, new_stops, monitor)
        model.peft_config["default"].base_model_name_or_path = source.base
        model.peft_config["default"].lora_dropout = tuning.dropout
    _set_dropout(model, tuning.dropout)
    return model


def _fit_vocabulary(model: Any, encoder: Encoder, may_grow: bool) -> None:
    needed, rows = len(encoder.tokenizer), len(model.get_input_embeddings().weight)
    if needed > rows and may_grow:
        model.resize_token_embeddings(needed)
    elif encoder.tokenizer.vocab_size > rows:
        raise StudioError(
            f"The tokenizer has {needed:,} tokens, and the model has embeddings for {rows:,}.",
            "Use the model's own tokenizer, or full tuning, which adds the rest.",
            field="tokenizer",
        )


def _stop_with(model: Any, encoder: Encoder) -> list[int]:
    """Makes generation stop at the end of a turn. Returns the stop tokens that are new to the model."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    added = [token for token in sorted(encoder.stop_ids) if token not in known]
    if added:
        model.generation_config.eos_token_id = known + added
    return added


def _add_adapter(model: Any, config: RunConfig, new_stops: list[int], monitor: Monitor) -> Any:
    tuning, head, embeddings = config.tuning, model.get_output_embeddings(), model.get_input_embeddings()
    names = {module: name for name, module in model.named_modules()}
    if isinstance(tuning.targets, list):
        layers = [
            name for module, name in names.items() if not any(module.children()) and hasattr(module, "weight")
        ]
        for target in tuning.targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                linear = {
                    name.rpartition(".")[2]
                    for m, name in names.items()
                    if name in layers and m.weight.ndim == 2
                }
                raise StudioError(
                    f"The model has no layer named {target}.",
                    f"Use all-linear, or some of: {', '.join(sorted(linear))}.",
                    field="tuning.targets",
                )
    rows: Any = None
    if new_stops:
        # A base model has never produced its template's end of turn, and LoRA alone cannot reach that token.
        tied = head.weight is embeddings.weight
        rows = new_stops if tied else {names[embeddings]: new_stops, names[head]: new_stops}
        monitor.log("The model has not learnt to end a turn, so that token's embedding is trained too.")
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=int(tuning.alpha) if tuning.alpha == int(tuning.alpha) else tuning.alpha,
        use_dora=tuning.kind == "dora",
        target_modules=tuning.targets,
        exclude_modules=_NOT_TEXT if model.config.get_text_config() is not model.config else None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in names),
        trainable_token_indices=rows,
    )
    try:
        return get_peft_model(model, lora)
    except ValueError as error:
        raise StudioError(
            f"An adapter cannot be added: {str(error).splitlines()[0]:.300}",
            "Name other target layers, or use full tuning.",
            field="tuning.targets",
        ) from None


def _set_dropout(model: Any, rate: float) -> None:
    """Only the adapter has dropout. The model's own would make even a plain run depend on how it is split."""
    for module in list(model.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
    for module in list(model.modules()):
        if isinstance(getattr(module, "lora_dropout", None), nn.ModuleDict):
            module.lora_dropout["default"] = nn.Dropout(rate) if rate else nn.Identity()
            module.cast_input_dtype_enabled = False  # Autocast does it, without keeping an fp32 copy.

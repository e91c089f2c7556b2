"""Makes a model trainable: adds an adapter, continues the one it has, or frees all its weights."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from studio.config import RunConfig, TuningConfig
from studio.data.rows import listed
from studio.engine import compat, hardware
from studio.engine.model import adapters, embeddings, experts, loader, placement, streaming
from studio.engine.model.layers import CausalLM, towers
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import targets
from studio.models.source import Adapter
from studio.models.trained import TrainedModel
from studio.planning.memory import needs_floats

# Which of some token ids occur in the training data
Occurring = Callable[[Collection[int]], set[int]]


def inherited_tuning(config: RunConfig, parent: TrainedModel, monitor: Monitor) -> RunConfig:
    """An adapter is trained further as it is, so that the result is still one adapter on the same base."""
    if not parent.adapter or config.tuning.kind == "full":
        return config
    tuning = parent.adapter.tuning()
    if not tuning:
        raise StudioError(
            f"{parent.name} is a {parent.adapter.method.upper()} adapter, and only LoRA and DoRA can be continued.",
            "Export it as a merged model and train that.",
            field="model",
        )
    rank = tuning["tuning.rank"]
    monitor.log(f"Continuing the adapter of {parent.name}, with its own kind, rank ({rank}) and layers.")
    return config.changed(tuning)


def trainable_model(
    config: RunConfig,
    parent: TrainedModel,
    encoder: Encoder,
    occurring: Occurring,
    resumed: Adapter | None,
    device: torch.device,
    dtype: torch.dtype,
    monitor: Monitor,
    *,
    sharded: bool = False,
    streamed: int = 0,
) -> CausalLM:
    """What is trained is kept in fp32: in 16 bits, small updates would round away.

    `resumed` is the adapter in the checkpoint that the run goes on from.
    """
    tuning = config.tuning
    expanded = needs_floats(config, sharded=sharded)
    parent = replace(parent, bits=tuning.base_bits, precision=hardware.precision_of(dtype), expanded=expanded)
    if tuning.kind == "full":
        model = _whole_model(parent, encoder.tokenizer, device, monitor)
        _add_stop_tokens(model, encoder)
        _set_dropout(model, 0)
        return model
    base = loader.load_base(parent, device, dtype, monitor, streamed=streamed)
    new_stops = _add_stop_tokens(base, encoder)
    new_tokens = [] if resumed else _new_tokens(base, parent, config, encoder.tokenizer, occurring)
    if parent.adapter:
        _require_known(parent.adapter, base, new_tokens, encoder.tokenizer)
        layers = adapters.settings_on(base, parent.adapter).get("target_modules")
        model = loader.load_adapter(base, parent, trainable=True)
        if targets.has_experts(_shapes(base)):
            _keep_names(model, layers)
    else:
        tokens = resumed.trained_tokens() if resumed else sorted({*new_stops, *new_tokens})
        if tokens:
            # LoRA alone cannot reach a token that the model has never read or produced.
            names = _listed(tokens, encoder.tokenizer)
            monitor.log(
                f"The model has not learnt {names}, so the embeddings of those tokens are trained too."
            )
            embeddings.make_room(base, tokens[-1])
        torch.manual_seed(config.training.seed)
        model = _add_adapter(base, tuning, tokens, resumed)
        placement.fetch_trained(model)
    settings = model.peft_config["default"]
    settings.base_model_name_or_path = parent.source.name
    settings.revision = parent.source.revision
    # PEFT refuses to load an adapter that names both experts and dropout.
    settings.lora_dropout = 0.0 if settings.target_parameters else tuning.dropout
    _describe_experts(model, tuning, monitor)
    _set_dropout(model, tuning.dropout)
    return model


def _whole_model(
    parent: TrainedModel, tokenizer: PreTrainedTokenizerBase, device: torch.device, monitor: Monitor
) -> PreTrainedModel:
    model = loader.load(parent, device, torch.float32, monitor, streamed=0)
    embeddings.make_room(model, len(tokenizer) - 1)
    model.requires_grad_(True)
    for tower in towers(model).values():
        tower.requires_grad_(False)
    placement.fetch_trained(model)
    return model


def _add_stop_tokens(model: PreTrainedModel, encoder: Encoder) -> list[int]:
    """Makes generation stop at the end of a turn. Returns the stop tokens that are new to the model."""
    known = model.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    added = [token for token in sorted(encoder.stop_ids) if token not in known]
    if added:
        model.generation_config.eos_token_id = known + added
    return added


def _new_tokens(
    base: PreTrainedModel,
    parent: TrainedModel,
    config: RunConfig,
    tokenizer: PreTrainedTokenizerBase,
    occurring: Occurring,
) -> list[int]:
    """The added tokens that the data uses and the model has never learnt."""
    rows = embeddings.count(base)
    if tokenizer.vocab_size > rows:
        raise StudioError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the model has embeddings for {rows:,}.",
            "Use the model's own tokenizer, or full tuning, which adds the rest.",
            field="tokenizer",
        )
    added = tokenizer.get_added_vocab()
    # Under an adapter, the base's rows say nothing of what has been learnt since.
    suspects = set() if parent.adapter else embeddings.untrained(base, added.values())
    if config.tokenizer:
        try:
            own = loader.load_tokenizer(parent).get_vocab()
        except StudioError:  # It has none, so the given one is its own.
            own = added
        suspects |= {number for token, number in added.items() if own.get(token) != number}
    suspects |= {number for number in added.values() if number >= rows}
    return sorted(occurring(suspects))


def _require_known(
    adapter: Adapter, base: PreTrainedModel, tokens: list[int], tokenizer: PreTrainedTokenizerBase
) -> None:
    """An adapter keeps its layers, so it cannot take on more embeddings."""
    grown = range(embeddings.count(base), embeddings.count_under(adapter, base))
    unknown = [token for token in tokens if token not in adapter.trained_tokens() and token not in grown]
    if unknown:
        raise StudioError(
            f"The data uses {_listed(unknown, tokenizer)}, which the adapter being continued cannot learn.",
            "Use full tuning, or export it as a merged model and train that.",
            field="tokenizer",
        )


def _listed(tokens: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    return listed(tokenizer.convert_ids_to_tokens(tokens), 5)


def lora_targets(model: PreTrainedModel, tuning: TuningConfig) -> targets.PeftTargets:
    """The arguments of a `LoraConfig` with which any trainer adapts what Whetstone does. A skeleton will do."""
    shapes = _shapes(model)
    if isinstance(tuning.targets, list):
        _require_layers(tuning.targets, shapes, tuning.kind)
    else:  # A name alone cannot tell a linear layer from every other matrix.
        head = model.get_output_embeddings()
        for name, module in model.named_modules():
            if module is head or not isinstance(module, (nn.Linear, Conv1D)):
                shapes.pop(f"{name}.weight", None)
    return targets.for_peft(shapes, model.config.to_dict(), tuning)


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    weights = model.named_parameters(remove_duplicate=False)
    return {name.replace(".base_layer", ""): tuple(weight.shape) for name, weight in weights}


def _stored_targets(model: PreTrainedModel, adapter: Adapter) -> targets.PeftTargets:
    stored = adapters.settings_on(model, adapter)
    return targets.PeftTargets(
        target_modules=stored.get("target_modules") or [],
        target_parameters=stored.get("target_parameters") or None,
        exclude_modules=stored.get("exclude_modules"),
        rank_pattern=dict(stored.get("rank_pattern") or {}),
        alpha_pattern=dict(stored.get("alpha_pattern") or {}),
    )


def _add_adapter(
    model: PreTrainedModel, tuning: TuningConfig, tokens: list[int], resumed: Adapter | None
) -> PeftModel:
    names = {module: name for name, module in model.named_modules()}
    is_mixture = targets.has_experts(_shapes(model))
    # Earlier versions chose otherwise among experts and routers, and a run keeps the adapters that it began with.
    chosen = _stored_targets(model, resumed) if resumed and is_mixture else lora_targets(model, tuning)
    inputs = model.get_input_embeddings()
    head = model.get_output_embeddings()
    rows = tokens if head.weight is inputs.weight else {names[inputs]: tokens, names[head]: tokens}
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=int(tuning.alpha) if tuning.alpha == int(tuning.alpha) else tuning.alpha,
        use_dora=tuning.kind == "dora",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in names),
        trainable_token_indices=rows if tokens else None,
        **chosen,
    )
    try:
        with adapters.without_false_warnings(), streaming.on_demand(model):
            adapted = get_peft_model(model, lora)
    except ValueError as error:
        raise StudioError(
            f"An adapter cannot be added: {str(error).splitlines()[0]:.300}",
            "Name other target layers, or use full tuning.",
            field="tuning.targets",
        ) from None
    if is_mixture:
        _keep_names(adapted, chosen["target_modules"])
    experts.install(adapted)
    return adapted


def _keep_names(model: PeftModel, names: object) -> None:
    """PEFT cuts a long list of layers down to their last names, which it takes for the experts' when it loads."""
    if isinstance(names, list):
        model.peft_config["default"].target_modules = set(names)


def _require_layers(wanted: list[str], shapes: targets.Shapes, kind: str) -> None:
    layers = {
        name.removesuffix(".weight"): shape
        for name, shape in shapes.items()
        if name.endswith(".weight") or targets.is_routed(name, shape)
    }
    routers = set(filter(targets.is_router, layers)) if targets.has_experts(shapes) else set()
    choices = {
        "router" if layer in routers else layer.rpartition(".")[2]
        for layer, shape in layers.items()
        if len(shape) == 2 or targets.is_routed(layer, shape)
    }
    for target in wanted:
        named = {layer for layer in layers if targets.is_named(layer, target)}
        if not named:
            remedy = f"Use all-linear, or some of: {', '.join(sorted(choices))}."
            raise StudioError(f"The model has no layer named {target}.", remedy, field="tuning.targets")
        if kind == "dora" and named & routers:
            cause = f"{target} names a router, for which PEFT has no DoRA."
            raise StudioError(cause, "Leave it out, or use lora.", field="tuning.targets")


def _describe_experts(model: PeftModel, tuning: TuningConfig, monitor: Monitor) -> None:
    wrappers = [layer for layer in model.modules() if isinstance(layer, ParamWrapper)]
    ranks = {layer.r["default"] for layer in wrappers if layer.parameter_name != "weight"}
    if ranks:
        monitor.log(f"Each routed expert has an adapter of rank {min(ranks)}.")
    if wrappers and tuning.dropout:
        monitor.warn(
            "Dropout acts on every adapter but those of routed experts and routers, where PEFT has none."
        )
    if tuning.kind == "dora" and targets.has_experts(_shapes(model)):
        monitor.warn("PEFT has no DoRA for routed experts, so they stay as they are. LoRA adapts them too.")


def _set_dropout(model: CausalLM, rate: float) -> None:
    """Only the adapter has dropout. The model's own would make even a plain run depend on how it is split."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
    for module in list(model.modules()):
        if isinstance(getattr(module, "lora_dropout", None), nn.ModuleDict):
            compat.set_lora_dropout(module, rate)

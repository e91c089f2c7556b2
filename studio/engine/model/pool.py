"""Models that are loaded together to answer. Those with one base share a copy of its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from studio.engine import hardware
from studio.engine.model import adapters, experts, loader
from studio.engine.model.layers import CausalLM
from studio.events import Monitor
from studio.models import targets
from studio.models.source import Adapter, tensor_shapes
from studio.models.trained import TrainedModel


def _leaves_base_alone(model: TrainedModel) -> bool:
    """Pruning, rounding, added tokens and saved embeddings all change the weights under an adapter."""
    if not model.adapter:
        return model.constraints.baked and not model.precision
    rows = loader.load_config(model).get_text_config().vocab_size
    names = tensor_shapes(model.adapter.weights_file)
    return (
        model.constraints.baked
        and all("lora_" in name or "trainable_tokens" in name for name in names)
        and all(token < rows for token in model.adapter.trained_tokens())
    )


def _on_parameters(adapter: Adapter) -> frozenset[str]:
    """What it adapts of the experts and routers, as its config and its tensors name them. PEFT takes other trainers'
    layers of single experts for stacks, so the config alone doesn't tell."""
    layers = {name.partition(".lora_")[0] for name in tensor_shapes(adapter.weights_file)}
    routed = {layer for layer in layers if "experts" in layer.split(".") or targets.is_router(layer)}
    return frozenset({*routed, *(adapter.config.get("target_parameters") or ())})


def _fit_together(models: Sequence[TrainedModel]) -> bool:
    """PEFT holds several adapters on parameters only if they are on the same ones."""
    return len({_on_parameters(model.adapter) for model in models if model.adapter} - {frozenset()}) < 2


def _can_share(models: Sequence[TrainedModel], dtypes: Sequence[torch.dtype]) -> bool:
    first = models[0]
    same_base = all(one.source.same_files(first.source) and one.bits == first.bits for one in models)
    if same_base and any(one.whole_experts != first.whole_experts for one in models):
        same_base = not experts.find(loader.load_skeleton(first))
    are_alike = len(models) > 1 and same_base and len(set(dtypes)) == 1
    return are_alike and all(map(_leaves_base_alone, models)) and _fit_together(models)


class ModelPool:
    def __init__(self, models: Sequence[TrainedModel], device: torch.device, monitor: Monitor) -> None:
        self._device = device
        self._dtypes = [loader.compute_dtype(model, device, monitor) for model in models]
        self._adapters: list[str | None] = [None] * len(models)
        if _can_share(models, self._dtypes):
            self.loaded = [self._load_shared(models, monitor)] * len(models)
        else:
            pairs = zip(models, self._dtypes, strict=True)
            self.loaded = [loader.load(model, device, dtype, monitor) for model, dtype in pairs]

    def _load_shared(self, models: Sequence[TrainedModel], monitor: Monitor) -> CausalLM:
        shared = loader.load_base(models[0], self._device, self._dtypes[0], monitor)
        for side, model in enumerate(models):
            if model.adapter and any(self._adapters):
                name = f"side{side}"
                self._adapters[side] = name
                with loader.explained(model):
                    adapters.attach(shared, model.adapter, name)
            elif model.adapter:
                shared = loader.load_adapter(shared, model)
                self._adapters[side] = shared.active_adapter
        return shared.eval()

    @contextmanager
    def using(self, side: int) -> Iterator[CausalLM]:
        """One of the models, for as long as the block lasts."""
        loaded = self.loaded[side]
        adapter = self._adapters[side]
        if adapter:
            loaded.set_adapter(adapter, inference_mode=True)
        bare = loaded.disable_adapter() if any(self._adapters) and not adapter else nullcontext()
        with bare, hardware.autocast(self._device, self._dtypes[side]):
            yield loaded

"""Models that are loaded together to answer. Those with one base share a copy of its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch

from studio.engine import compat, hardware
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
    are_alike = same_base and len(set(dtypes)) == 1
    return are_alike and all(map(_leaves_base_alone, models)) and _fit_together(models)


def _sharing(models: Sequence[TrainedModel], dtypes: Sequence[torch.dtype]) -> list[list[int]]:
    """The sides, in groups that can share a base."""
    groups: list[list[int]] = []
    for side in range(len(models)):
        for group in groups:
            sides = [*group, side]
            if _can_share([models[one] for one in sides], [dtypes[one] for one in sides]):
                group.append(side)
                break
        else:
            groups.append([side])
    return groups


class ModelPool:
    def __init__(self, models: Sequence[TrainedModel], device: torch.device, monitor: Monitor) -> None:
        self._device = device
        self.dtypes = [loader.compute_dtype(model, device, monitor) for model in models]
        self.loaded: dict[int, CausalLM] = {}
        self._selectors: dict[int, Callable[[], None]] = {}
        for sides in _sharing(models, self.dtypes):
            if len(sides) > 1:
                self._load_shared({side: models[side] for side in sides}, self.dtypes[sides[0]], monitor)
            else:
                (side,) = sides
                self.loaded[side] = loader.load(models[side], device, self.dtypes[side], monitor)

    def _load_shared(self, models: Mapping[int, TrainedModel], dtype: torch.dtype, monitor: Monitor) -> None:
        shared = loader.load_base(next(iter(models.values())), self._device, dtype, monitor)
        names: dict[int, str] = {}
        for side, model in models.items():
            if model.adapter and names:
                names[side] = f"side{side}"
                with loader.explained(model):
                    adapters.attach(shared, model.adapter, names[side])
            elif model.adapter:
                shared = loader.load_adapter(shared, model)
                names[side] = shared.active_adapter
        for side in models:
            self.loaded[side] = shared.eval()
            if side in names:
                shared.set_adapter(names[side], inference_mode=True)
            with shared.disable_adapter() if names and side not in names else nullcontext():
                self._selectors[side] = compat.adapter_selector(shared)
        shared.requires_grad_(False)

    @contextmanager
    def using(self, side: int) -> Iterator[CausalLM]:
        """One of the models, for as long as the block lasts."""
        if side in self._selectors:
            self._selectors[side]()
        with hardware.autocast(self._device, self.dtypes[side]):
            yield self.loaded[side]

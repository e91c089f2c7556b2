"""Computes in fp32 with a model that stays memory-mapped in its own precision, one layer at a time."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine import compat
from studio.engine.model import placement
from studio.engine.model.layers import blocks, towers

_ADAPTED = compat.adapter_layer_types()
_SAMPLED_LAYERS = 12
_NUMBERS_AT_ONCE = 2**24


def merged(layer: nn.Module) -> nn.Module:
    """A plain layer that computes what an adapted one does. It is an fp32 copy, so that a small update is
    not rounded away, and so that a weight tied to this one is left alone."""
    if not isinstance(layer, _ADAPTED):
        return layer
    return compat.merge_layer(copy.deepcopy(layer).float())


def adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        yield from (
            [prefix + name] if isinstance(child, _ADAPTED) else adapted_layers(child, f"{prefix}{name}.")
        )


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the head still equals the embeddings once the adapter is merged, whatever the config says."""
    head = merged(model.get_output_embeddings()).get_parameter("weight")
    embeddings = merged(model.get_input_embeddings()).get_parameter("weight")
    if head is embeddings:
        return True
    chunks = zip(head.split(1024), embeddings.split(1024), strict=False)
    return head.shape == embeddings.shape and all(a.float().equal(b.float()) for a, b in chunks)


def update_kept(model: PreTrainedModel, dtype: torch.dtype) -> float:
    """The share of the adapter's update that merging into `dtype` keeps, judged on a few layers.

    With W the base, Δ the update and r the rounding, it is ⟨r(W + Δ) - r(W), Δ⟩ / ⟨Δ, Δ⟩. A base that is stored
    in `dtype` lies on its grid, so an update under half a step rounds back to nothing.
    """
    layers = [module for module in blocks(model).modules() if isinstance(module, LoraLayer)]
    kept = whole = 0.0
    for layer in layers[:: max(1, len(layers) // _SAMPLED_LAYERS)]:
        name = getattr(layer, "parameter_name", "weight")
        weights = (one.get_parameter(name).detach() for one in (layer.get_base_layer(), merged(layer)))
        for base, tuned in zip(*(one.flatten().split(_NUMBERS_AT_ONCE) for one in weights), strict=True):
            update = tuned - base
            kept += float(((tuned.to(dtype).float() - base.to(dtype).float()) * update).sum())
            whole += float(update.square().sum())
    return kept / whole if whole else 1.0


def _tensors(*modules: nn.Module) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


@contextmanager
def _moved(
    tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None = torch.float32
) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in originals:
            tensor.data = data.to(device, dtype if data.is_floating_point() else None)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


@contextmanager
def in_fp32(module: nn.Module, device: torch.device) -> Iterator[None]:
    with _moved(_tensors(module), device):
        yield


@contextmanager
def embedding_in_fp32(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Readies all but the blocks, the head and the towers. Tokens are looked up where the tables lie."""
    embeddings = model.get_input_embeddings()
    inside = set(embeddings.modules())
    tables = [embeddings, *(table for table in placement.large_tables(model).values() if table not in inside)]
    large = set(_tensors(*tables, *towers(model).values(), blocks(model), model.get_output_embeddings()))
    with ExitStack() as stack:
        stack.enter_context(_moved((tensor for tensor in _tensors(model) if tensor not in large), device))
        if placement.reads_embeddings_directly(model):
            stack.enter_context(_moved(_tensors(embeddings), device, None))
        for table in tables:
            stack.enter_context(table.register_forward_pre_hook(placement.ids_to_table))
            stack.enter_context(
                table.register_forward_hook(lambda _, __, rows: rows.to(device, torch.float32))
            )
        yield


@contextmanager
def running_in_fp32(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Each block is on the device only while it runs, so any model that fits on the disk can be run."""
    with ExitStack() as hooks, embedding_in_fp32(model, device), ExitStack() as current:
        for layer in (*blocks(model), model.get_output_embeddings()):
            enter = layer.register_forward_pre_hook(
                lambda one, _: current.enter_context(in_fp32(one, device))
            )
            hooks.enter_context(enter)
            hooks.enter_context(layer.register_forward_hook(lambda *_: current.close()))
        yield

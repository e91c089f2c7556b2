"""Computes in fp32 with a model that stays memory-mapped in its own precision, one layer at a time."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from studio.engine.model.loader import blocks

_ADAPTED = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def merged(layer: Any) -> Any:
    """A plain layer that computes what an adapted one does. It is an fp32 copy, so that a small update is
    not rounded away, and so that a weight tied to this one is left alone."""
    if not isinstance(layer, _ADAPTED):
        return layer
    clone = copy.deepcopy(layer).float()
    if hasattr(clone, "unload_and_optionally_merge_module"):
        return clone.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    clone.merge()
    return clone.get_base_layer()


def adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        yield from (
            [prefix + name] if isinstance(child, _ADAPTED) else adapted_layers(child, f"{prefix}{name}.")
        )


def is_tied(model: Any) -> bool:
    """Whether the head still equals the embeddings once the adapter is merged, whatever the config says."""
    head, embeddings = merged(model.get_output_embeddings()), merged(model.get_input_embeddings())
    if head.weight is embeddings.weight:
        return True
    pieces = zip(head.weight.split(1024), embeddings.weight.split(1024), strict=False)
    return head.weight.shape == embeddings.weight.shape and all(a.float().equal(b.float()) for a, b in pieces)


def _tensors(*modules: nn.Module) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


@contextmanager
def _moved(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in originals:
            tensor.data = data.to(device, torch.float32 if data.is_floating_point() else None)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


@contextmanager
def in_fp32(module: nn.Module, device: torch.device) -> Iterator[None]:
    with _moved(_tensors(module), device):
        yield


@contextmanager
def embedding_in_fp32(model: Any, device: torch.device) -> Iterator[None]:
    """Readies all but the blocks and the head. Tokens are looked up where the embeddings lie."""
    embeddings = model.get_input_embeddings()
    large = {id(tensor) for tensor in _tensors(embeddings, blocks(model), model.get_output_embeddings())}
    with (
        _moved((tensor for tensor in _tensors(model) if id(tensor) not in large), device),
        embeddings.register_forward_pre_hook(lambda _, args: (args[0].cpu(),)),
        embeddings.register_forward_hook(lambda _, __, output: output.to(device, torch.float32)),
    ):
        yield


@contextmanager
def running_in_fp32(model: Any, device: torch.device) -> Iterator[None]:
    """Each block is on the device only while it runs, so any model that fits on the disk can be run."""
    with ExitStack() as hooks, embedding_in_fp32(model, device), ExitStack() as current:
        for layer in (*blocks(model), model.get_output_embeddings()):
            enter = layer.register_forward_pre_hook(
                lambda one, _: current.enter_context(in_fp32(one, device))
            )
            hooks.enter_context(enter)
            hooks.enter_context(layer.register_forward_hook(lambda *_: current.close()))
        yield

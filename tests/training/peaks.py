"""The peak of memory in tensors during a real training pass on the CPU, beside the planner's figure."""

import weakref

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from studio.config import RunConfig
from studio.engine.forward.network import Network
from studio.engine.model import experts, sizing, trainable
from studio.engine.text.tokens import Tokens
from studio.planning import memory
from studio.planning.activations import MicroBatch
from tests.engine import plain


class Allocations(TorchDispatchMode):
    """Follows each storage that an operation makes, for as long as it lives."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.bytes = 0
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.bytes)
        return result

    def _free(self, key):
        self.bytes -= self.alive.pop(key)


def _storages(values):
    return [one.untyped_storage() for one in tree_leaves(values) if isinstance(one, torch.Tensor)]


def planned_and_measured(model, changes, lengths, *, dtype=torch.float32, shared=0):
    """Bytes of activations, in a micro-batch that adds to an earlier one's gradients."""
    config = RunConfig.parse({"model": "m", "data": {"path": "d"}}).changed(changes)
    sizes = sizing.measure(model)
    tuning = config.tuning
    if tuning.kind != "full":
        options = {"r": tuning.rank, "use_dora": tuning.kind == "dora"}
        model = get_peft_model(model, LoraConfig(**options, **trainable.lora_targets(model, tuning)))
        plain.frozen_in(model, dtype)
        for layer in model.modules():  # as in a run
            layer.cast_input_dtype_enabled = False
    experts.install(model)
    network = Network(model.train(), dtype, fused=config.training.fused)
    assert network.fused == memory.is_fused(sizes, config), network.refusals
    checkpointing = config.training.gradient_checkpointing is True
    network.set_checkpointing(checkpointing)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    rows = [Tokens(row.ids, np.arange(len(row)) > shared) for row in plain.sequences(lengths, shared)]
    batch = network.collate([(row,) for row in rows])
    with Allocations() as allocations:
        network.logprobs(batch).sum().backward()

    tokens = batch.ids.numel()
    whole = sum(lengths) + shared * len(lengths)
    micro_batch = MicroBatch(tokens, whole // len(lengths), max(0, 1 - tokens / whole))
    precision = "fp32" if dtype == torch.float32 else "bf16"
    settings = memory.MemorySettings("cpu", precision, tokens, checkpointing)
    return memory.estimate(sizes, config, settings, micro_batch)["Activations"], allocations.peak

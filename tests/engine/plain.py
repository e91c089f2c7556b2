"""The reference: a padded batch through an unmodified transformers or PEFT model."""

from contextlib import contextmanager

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from studio.config import TuningConfig
from studio.engine.model import experts
from studio.engine.text.tokens import Tokens
from studio.models.targets import for_peft
from tests import tiny, today

FUSED_TODAY = ["qwen3-moe", "qwen3-next", "qwen3.5", "qwen3.5-moe", "gemma3", "lfm2", "smollm3"]
FUSED_TODAY += ["gemma4-e", "gemma4-dense", "gemma4-moe"]
TODAY = [*FUSED_TODAY, "gpt-oss", "granite4-h", "nemotron-h"]


def tuned(family="llama", kind="lora", targets="all-linear", **overrides):
    model = tiny.model(family, **overrides)
    with torch.no_grad():  # Norms of 1 and biases of 0 would hide a mistake in using them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    if kind == "full":
        return model.train()
    lora = LoraConfig(
        r=4, lora_alpha=6, target_modules=targets, use_dora=kind == "dora", fan_in_fan_out=family == "gpt2"
    )
    model = get_peft_model(model, lora)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model.train()


def adapted(name, kind="lora", **overrides):
    """One of today's families, with the adapters that a run gives it."""
    model = today.model(name, **overrides)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):  # A state that faded at once would hide one that is passed on wrongly.
                parameter.uniform_(-6, 0)
        for key, buffer in model.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.fill_(0.75)
    if kind == "lora":
        shapes = {key: tuple(parameter.shape) for key, parameter in model.named_parameters()}
        chosen = for_peft(shapes, model.config.to_dict(), TuningConfig(rank=4, alpha=6))
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **chosen))
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(parameter, std=0.05)
    experts.install(model)
    return model.train()


def frozen_in(model, dtype):
    """As in a run, what is trained stays in fp32."""
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model


def sequences(lengths=(23, 5, 17, 30), shared=0, seed=0, vocabulary=320):
    """Random examples with a prompt and two answers each. All begin with the same `shared` tokens."""
    rng = np.random.default_rng(seed)
    start = rng.integers(3, vocabulary, shared)
    found = []
    for length in lengths:
        ids = np.concatenate([start, rng.integers(3, vocabulary, length)])
        trained = np.arange(len(ids)) >= len(ids) // 3
        trained[len(ids) // 2] = False
        found.append(Tokens(ids, trained))
    return found


def padded(rows, device="cpu"):
    width = max(map(len, rows))
    ids, labels, mask = (torch.full((len(rows), width), fill) for fill in (0, -100, 0))
    for n, row in enumerate(rows):
        ids[n, : len(row)], mask[n, : len(row)] = torch.tensor(row.ids), 1
        labels[n, : len(row)] = torch.tensor(np.where(row.trained, row.ids.astype(np.int64), -100))
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def loss(model, rows, device="cpu"):
    inputs = padded(rows, device)
    labels = inputs.pop("labels")
    logits = model(**inputs, use_cache=False).logits.float()
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@contextmanager
def saved_activations(model):
    """Yields the bytes that autograd keeps meanwhile, by storage, without the model's own weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    storages = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield storages


def distance(found, expected):
    """The relative error of two sets of tensors, taken together."""
    assert found.keys() == expected.keys() and expected
    a, b = (
        torch.cat([tensors[name].float().flatten().cpu() for name in expected])
        for tensors in (found, expected)
    )
    return float((a - b).norm() / b.norm())

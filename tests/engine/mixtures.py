"""Tiny mixtures as Whetstone loads them, and the same as transformers and PEFT alone run them."""

import copy
from dataclasses import replace

import torch
from peft import LoraConfig, get_peft_model

from studio.config import TuningConfig
from studio.engine import hardware
from studio.engine.model import experts, loader
from studio.engine.model.trainable import lora_targets
from studio.events import Monitor
from studio.models import lookup
from tests import today

# Between them: gated or not, either order of axes, biases, and three activations.
LAYOUTS = ["qwen3-moe", "gpt-oss", "gemma4-moe", "nemotron3-moe"]


def load(folder, device="cpu", dtype=torch.float32, **record):
    model = replace(lookup.resolve(str(folder), Monitor()), **record)
    return loader.load_base(model, torch.device(device), dtype, Monitor())


def adapt(model, rank=4):
    torch.manual_seed(0)
    chosen = lora_targets(model, TuningConfig(rank=rank, alpha=2 * rank))
    adapted = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, **chosen))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.copy_(0.1 * torch.randn(weight.shape))
    return adapted


def first_experts(model):
    """With the adapter's wrappers, if it has any."""
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def plain(name, **overrides):
    """Its experts run the loop in the family's own source."""
    model = today.model(name, **overrides)
    model.set_experts_implementation("eager")
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("proj_bias"):
                weight.normal_(std=0.5)
    return model


def grouped(model):
    ours = copy.deepcopy(model)
    experts.install(ours)
    return ours


def routed(tokens, count=8, active=2, width=64, device="cpu"):
    """The arguments of a module of experts. Its first, fourth and last experts get no token."""
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(tokens, count, generator=generator)
    scores[:, [0, 3, -1]] = -1
    weights, chosen = scores.topk(active)
    states = torch.randn(tokens, width, generator=generator)
    return states.to(device), chosen.to(device), weights.to(device)


def results(module, states, chosen, weights, dtype=torch.float32):
    """The output, and every gradient."""
    leaves = {"states": states.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    with hardware.autocast(states.device, dtype):
        output = module(leaves["states"], chosen, leaves["weights"])
    leaves |= {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    slopes = torch.arange(output.numel(), device=output.device).view(output.shape).cos()
    gradients = torch.autograd.grad((output * slopes).sum(), list(leaves.values()))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def error(found, expected):
    """The largest relative one."""
    assert found.keys() == expected.keys()
    errors = [(found[key].to(value) - value).norm() / value.norm() for key, value in expected.items()]
    return float(torch.stack(errors).max())

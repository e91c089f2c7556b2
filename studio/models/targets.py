"""Which weights get an adapter, and of what rank. The planner and the engine both ask here.

`all-linear` is every linear layer of the text model, with its shared experts and each routed expert. It is never the
embeddings, the head, a router, a tower, or a layer whose weight Mamba's kernels read directly. A router gets an
adapter only when it is named, by its own name or as `router`.

A token meets several routed experts, so they share the rank: each has max(1, rank // active experts), and the same
scaling, alpha / rank, as every other layer. PEFT has no DoRA for them, so DoRA leaves them as they are.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypedDict

from studio.config import TuningConfig
from studio.models.families import NOT_TEXT, ConfigJson, text_config

Shapes = Mapping[str, tuple[int, ...]]  # of tensors, by name

_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k")
_MAMBA_TYPES = frozenset({"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"})
_READ_BY_MAMBA = re.compile(r".*\.(out_proj|x_proj|dt_proj)")
_EMBEDDINGS_OR_HEAD = re.compile(r"(.*\.)?(embed_\w+|(\w+_)?embeddings?|wte|wpe|lm_head)")
_ROUTER = re.compile(r".*\.(router(\.\w+)?|gate(\.wg)?|shared_expert_gate)")
_STACK = re.compile(r".*\.experts\.\w+")
_ONE_EXPERT = re.compile(r".*\.experts\.\d+\.\w+(\.weight)?")
# What checkpoints call the parts of each stack.
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


@dataclass(frozen=True)
class Target:
    """One adapted layer, or one stack of experts with an adapter for each."""

    name: str
    shape: tuple[int, ...]  # of the weight: a matrix, or [experts, ...] matrices
    rank: int
    routed: bool  # A token meets only the active ones.

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def parameters(self) -> int:
        """Of A and B."""
        return (self.shape[0] if self.is_stack else 1) * self.rank * sum(self.shape[-2:])


class PeftTargets(TypedDict):
    """Arguments of PEFT's `LoraConfig`."""

    target_modules: list[str]
    target_parameters: list[str] | None
    exclude_modules: str | None
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]


def active_experts(config: ConfigJson) -> int:
    """How many routed experts a token meets in one block."""
    values = text_config(config)
    return next((values[key] or 1 for key in _ACTIVE_EXPERTS if isinstance(values.get(key), int)), 1)


def is_routed(name: str, shape: tuple[int, ...]) -> bool:
    """Whether the tensor holds the matrices of routed experts: one expert's, or a stack of them all."""
    return bool(
        _STACK.fullmatch(name) if len(shape) == 3 else len(shape) == 2 and _ONE_EXPERT.fullmatch(name)
    )


def has_experts(shapes: Shapes) -> bool:
    return any(is_routed(name, shape) for name, shape in shapes.items())


def is_router(layer: str) -> bool:
    """In a model with experts. The gate of a shared expert counts as one."""
    return bool(_ROUTER.fullmatch(layer))


def is_named(layer: str, target: str) -> bool:
    """A target is the end of a layer's name. A stack of experts also answers to the names of its parts."""
    if target == "router":
        return is_router(layer) and not layer.endswith("shared_expert_gate")
    target = target.removesuffix(".weight")
    owner, _, last = layer.rpartition(".")
    parts = _PARTS.get(last, ()) if _STACK.fullmatch(layer) else ()
    return any(f".{name}".endswith(f".{target}") for name in (layer, *(f"{owner}.{part}" for part in parts)))


def adapted(shapes: Shapes, config: ConfigJson, tuning: TuningConfig) -> list[Target]:
    """`shapes` has a loaded model's parameters. `config` is config.json."""
    is_mixture = has_experts(shapes)
    is_mamba = config.get("model_type") in _MAMBA_TYPES
    expert_rank = max(1, tuning.rank // active_experts(config))

    def is_wanted(layer: str) -> bool:
        if _is_tower(layer, config):
            return False
        if isinstance(tuning.targets, list):
            return any(is_named(layer, target) for target in tuning.targets)
        if is_mixture and is_router(layer):
            return False
        return not (_EMBEDDINGS_OR_HEAD.fullmatch(layer) or (is_mamba and _READ_BY_MAMBA.fullmatch(layer)))

    targets = []
    for name, shape in shapes.items():
        routed = is_routed(name, shape)
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        layer = name.removesuffix(".weight")
        if (tuning.kind == "lora" if routed else is_matrix) and is_wanted(layer):
            targets.append(Target(layer, tuple(shape), expert_rank if routed else tuning.rank, routed))
    return targets


def for_peft(shapes: Shapes, config: ConfigJson, tuning: TuningConfig) -> PeftTargets:
    """With `r` and `lora_alpha`, these make PEFT add just what `adapted` lists, in any program."""
    targets = adapted(shapes, config, tuning)
    modules = sorted(target.name for target in targets if not target.is_stack)
    stacks = sorted(target.name for target in targets if target.is_stack)
    if has_experts(shapes):
        layers = [name.removesuffix(".weight") for name in shapes if not _is_tower(name, config)]
        # Most routers are no linear layers, so PEFT can reach only their weights.
        routers = _shortened([name for name in modules if is_router(name)], layers)
        modules = _shortened([name for name in modules if not is_router(name)], layers)
        stacks = _shortened(stacks, layers) + [f"{name}.weight" for name in routers]
    elif isinstance(tuning.targets, list):
        modules = tuning.targets
    ranks = {_pattern(target.name): target.rank for target in targets if target.rank != tuning.rank}
    return PeftTargets(
        target_modules=modules,
        target_parameters=stacks or None,
        exclude_modules=NOT_TEXT if config.get("text_config") else None,
        rank_pattern=ranks,
        alpha_pattern={pattern: tuning.alpha * rank / tuning.rank for pattern, rank in ranks.items()},
    )


def _is_tower(layer: str, config: ConfigJson) -> bool:
    return bool(config.get("text_config") and re.fullmatch(NOT_TEXT, layer))


def _pattern(routed: str) -> str:
    """For that part of every routed expert."""
    last = routed.rpartition(".")[2]
    return rf"experts\.\d+\.{last}" if _ONE_EXPERT.fullmatch(routed) else f"experts.{last}"


def _shortened(chosen: Collection[str], layers: Collection[str]) -> list[str]:
    """Their names within a block, if those match no other layer. PEFT would take a bare `up_proj` for the experts'
    too, and give them a rank of its own choosing."""
    short = {re.sub(r"^.*?\.\d+\.", "", name) for name in chosen}
    endings = tuple(f".{name}" for name in short)
    is_exact = all(layer in chosen for layer in layers if f".{layer}".endswith(endings))
    return sorted(short if is_exact else chosen)

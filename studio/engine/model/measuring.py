"""Reads a model's sizes off its layers. A skeleton will do."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from studio.engine.model import experts, placement
from studio.engine.model.layers import blocks, context_length, towers
from studio.models import targets
from studio.planning.kernels import CHUNK
from studio.planning.sizes import BlockSizes, ModelSizes, Sublayer

_UNFUSED_ACTIVATIONS = (NewGELUActivation, FastGELUActivation)


def measure(skeleton: PreTrainedModel) -> ModelSizes:
    config = skeleton.config.to_dict()
    shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters(remove_duplicate=False)}
    names = {module: name for name, module in skeleton.named_modules()}
    head = skeleton.get_output_embeddings()
    width, vocabulary = _size(head)
    active_experts = targets.active_experts(config)
    in_towers = tuple(f"{name}." for name in towers(skeleton))
    return ModelSizes(
        config=config,
        shapes=shapes,
        tied=frozenset(shapes.keys() - dict(skeleton.named_parameters())),
        linears={name: _size(module) for module, name in names.items() if _is_linear(module)},
        quantizable=frozenset(name for name in _quantizable(skeleton) if not name.startswith(in_towers)),
        packable=frozenset(
            f"{name}.{stack}"
            for name, module in experts.find(skeleton).items()
            for stack in experts.stack_names(module)
        ),
        towers=frozenset(name for name in shapes if name.startswith(in_towers)),
        host_tables=frozenset(f"{name}.weight" for name in placement.large_tables(skeleton)),
        spare_embeddings=frozenset(f"{name}.weight" for name in placement.spare_embeddings(skeleton)),
        tables=frozenset(f"{names[one]}.weight" for one in names if isinstance(one, nn.Embedding)),
        blocks=tuple(_block(block, names[block], active_experts) for block in blocks(skeleton)),
        active_parameters=_active(skeleton.get_decoder(), active_experts) + width * vocabulary,
        width=width,
        side_width=_side_width(skeleton),
        vocabulary=vocabulary,
        context=context_length(skeleton.config),
    )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, Conv1D))


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _size(linear: nn.Module) -> tuple[int, int]:
    """(inputs, outputs). GPT-2 stores its matrices the other way round."""
    rows, columns = linear.get_parameter("weight").shape
    return (rows, columns) if isinstance(linear, Conv1D) else (columns, rows)


def _quantizable(skeleton: PreTrainedModel) -> Iterator[str]:
    head = skeleton.get_output_embeddings()
    is_mixture = bool(experts.find(skeleton))
    for name, module in skeleton.named_modules():
        stays_whole = module is head or (is_mixture and targets.is_router(name))
        if type(module) in (nn.Linear, Conv1D) and not stays_whole:
            yield f"{name}.weight"


def _matrices(owner: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """The weights that tokens are multiplied by: of linear layers, routers and stacks of experts."""
    for prefix, module in owner.named_modules(prefix="."):
        for name, weight in module.named_parameters(prefix, recurse=False):
            is_matrix = weight.ndim == 2 and name.endswith(".weight") and not isinstance(module, nn.Embedding)
            if is_matrix or targets.is_routed(name, tuple(weight.shape)):
                yield name, weight


def _active(decoder: nn.Module, active_experts: int) -> int:
    total = 0.0
    for name, weight in _matrices(decoder):
        share = 1.0
        if targets.is_routed(name, tuple(weight.shape)):
            listed = name.removeprefix("..").rpartition(".experts.")[0] + ".experts"
            peers = weight if weight.ndim == 3 else list(decoder.get_submodule(listed).children())
            share = active_experts / len(peers)
        total += share * weight.numel()
    return round(total)


def _side_width(skeleton: PreTrainedModel) -> int:
    inside = set(blocks(skeleton).modules())
    layers = (one for one in skeleton.get_decoder().modules() if _is_linear(one) and one not in inside)
    return sum(_size(layer)[1] for layer in layers)


def _block(block: nn.Module, name: str, active_experts: int) -> BlockSizes:
    norms = [module for module in block.children() if _is_norm(module)]
    return BlockSizes(
        prefix=f"{name}.",
        sublayers=tuple(_sublayers(block, name, active_experts)),
        normed=sum(map(_norm_width, norms)),
        layer_norms=any(isinstance(norm, nn.LayerNorm) for norm in norms),
        matrix_parameters=sum(weight.numel() for _, weight in _matrices(block)),
    )


def _norm_width(norm: nn.Module) -> int:
    return max((weight.numel() for weight in norm.parameters()), default=0)


def _sublayers(module: nn.Module, name: str, active_experts: int, depth: int = 0) -> Iterator[Sublayer]:
    """Each module that holds several projections is one, at whatever depth in the block."""
    own = module.named_parameters(name, recurse=False)
    stacks = [tuple(weight.shape) for key, weight in own if targets.is_routed(key, tuple(weight.shape))]
    projections = [_size(child) for child in module.children() if _is_linear(child)]
    if stacks:
        yield _experts(module, stacks, active_experts)
    elif len(projections) > 1:
        yield replace(_sublayer(module, projections), nested=depth != 1)
    children = dict(module.named_children())
    for child_name, child in children.items():
        for found in _sublayers(child, f"{name}.{child_name}", active_experts, depth + 1):
            yield replace(found, uses=active_experts / len(children)) if name.endswith(".experts") else found


def _experts(module: nn.Module, stacks: list[tuple[int, ...]], active_experts: int) -> Sublayer:
    """The stacks are [experts, outputs, inputs], or transposed. The last projects back."""
    *ups, down = (shape[1:] for shape in stacks)
    width, inner = reversed(down) if getattr(module, "is_transposed", False) else down
    projected = sum(map(math.prod, ups)) // width
    return Sublayer(
        "experts", width, projected, inner, 1, nested=True, experts=stacks[0][0], active=active_experts
    )


def _sublayer(module: nn.Module, projections: list[tuple[int, int]]) -> Sublayer:
    inputs = [size[0] for size in projections]
    outputs = [size[1] for size in projections]
    # Its width is one that a projection reads and another writes: of those, the most read, or else the first.
    width = max(inputs, key=lambda size: (size in outputs, inputs.count(size)))
    # Several projections can write that many numbers. All but the last also read that many.
    inner = next((reads for reads, writes in projections if writes == width != reads), width)
    children = list(module.children())
    plain = Sublayer(
        "mlp",
        width=width,
        projected=sum(outputs) - width,
        inner=inner,
        readers=inputs.count(width) - (inner == width),
        unfused_activation=any(isinstance(child, _UNFUSED_ACTIVATIONS) for child in children),
    )
    convolved = sum(child.in_channels for child in children if isinstance(child, nn.Conv1d))
    if convolved:
        return _recurrent(module, replace(plain, kind="convolution", key=convolved))
    if "Attention" in type(module).__name__:
        return _attention(module, plain)
    is_block = any(next(child.children(), None) for child in children)  # Its norms are counted already.
    return plain if is_block else replace(plain, normed=sum(map(_norm_width, filter(_is_norm, children))))


def _attention(module: nn.Module, plain: Sublayer) -> Sublayer:
    head_size = getattr(module, "head_dim", None) or getattr(module, "v_head_dim", None) or plain.inner
    key = plain.inner // getattr(module, "num_key_value_groups", 1)
    normed = 0
    for name, norm in module.named_children():
        if _is_norm(norm) and _norm_width(norm) > head_size:
            normed += _norm_width(norm)
        elif _is_norm(norm):  # It reads one head at a time.
            normed += plain.inner if name.startswith("q") else key
    return replace(
        plain,
        kind="attention",
        normed=normed,
        heads=max(1, plain.inner // head_size),
        key=key,
        window=getattr(module, "sliding_window", None) or 0,
        softcapped=bool(getattr(module, "attn_logit_softcapping", None)),
        has_sinks=hasattr(module, "sinks"),
        borrows_keys=plain.projected <= plain.inner,
    )


def _recurrent(module: nn.Module, convolution: Sublayer) -> Sublayer:
    """Mamba and the gated delta rule each have a rate of decay for each head, `A_log`."""
    if not hasattr(module, "A_log"):
        return convolution
    recurrent = replace(convolution, heads=len(module.get_parameter("A_log")))
    key_size = getattr(module, "head_k_dim", 0)
    if key_size:
        return replace(recurrent, kind="delta_net", state=key_size, chunk=CHUNK)
    state = getattr(module, "ssm_state_size", 1)
    return replace(recurrent, kind="state_space", state=state, chunk=getattr(module, "chunk_size", 1))

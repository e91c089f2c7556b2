"""What stays in host memory while a model runs on a GPU: its towers, and its large frozen lookup tables.

Text never reaches a tower. A table looks its rows up where it lies, and sends only those. The planner reads the same
rule, from `families.NOT_TEXT` and `support.table_stays_on_host`. Where blocks have to stream, the input embeddings stay
too, whatever their size, and those blocks are loaded on the host.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.engine import compat
from studio.engine.model.layers import CausalLM, blocks, device_of, towers, unwrapped
from studio.models import support
from studio.planning.offloading import streamed_blocks

_HOST_COPY = "host_copy"


def large_tables(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, those that stay on the host unless they are trained."""
    whole = [model.get_output_embeddings()]
    if reads_embeddings_directly(model):
        whole += model.get_input_embeddings().modules()
    needed = {weight for module in whole for weight in module.parameters()}
    decoder = set(model.get_decoder().modules())
    return {
        name: table
        for name, table in model.named_modules()
        if isinstance(table, nn.Embedding)
        and table in decoder
        and support.table_stays_on_host(table.weight.numel(), is_head=table.weight in needed, trained=False)
    }


def spare_embeddings(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By name, the input embeddings, if they could stay on the host as a large table does."""
    table = model.get_input_embeddings()
    is_head = table.weight is model.get_output_embeddings().weight
    if is_head or reads_embeddings_directly(model) or not isinstance(table, nn.Embedding):
        return {}
    return {name: table for name, module in model.named_modules() if module is table}


def reads_embeddings_directly(model: PreTrainedModel) -> bool:
    """A Gemma with per-layer embeddings takes a row of its input embeddings without calling them."""
    return bool(getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None))


def device_map(
    skeleton: PreTrainedModel, device: torch.device, streamed: int
) -> dict[str, torch.device | str]:
    """For `from_pretrained`, which then never puts the host's share on the device."""
    places: dict[str, torch.device | str] = dict.fromkeys(_on_host(skeleton, device, streamed), "cpu")
    if streamed:
        layers = blocks(skeleton)
        prefix = next(name for name, module in skeleton.named_modules() if module is layers)
        away = streamed_blocks(streamed, len(layers))
        # Every block is named: the keys are patterns, and that of block 1 would also match block 11.
        places |= {f"{prefix}.{number}": "cpu" if number in away else device for number in range(len(layers))}
    # The keys are matched as prefixes: without the dot, embed_tokens would take embed_tokens_per_layer along.
    return compat.device_map_as_given({"": device} | {f"{name}.": place for name, place in places.items()})


def connect(model: PreTrainedModel, device: torch.device, streamed: int) -> None:
    """Makes a model that was loaded by `device_map` take its inputs on `device`, and compute there."""
    for name, module in _on_host(model, device, streamed).items():
        if isinstance(module, nn.Embedding):
            lookup = _Lookup(device)
            module.register_forward_pre_hook(lookup.distinct_ids)
            module.register_forward_hook(lookup.rows_on_device)
        # A model's `device`, to which `generate` sends its inputs, is that of its first parameter.
        owner, _, last = name.rpartition(".")
        delattr(model.get_submodule(owner), last)
        model.get_submodule(owner).add_module(last, module)


def fetch_trained(model: CausalLM) -> None:
    """Moves to the device any table that has an adapter, or is trained itself."""
    device = device_of(model)
    for module in unwrapped(model).get_decoder().children():
        is_adapted = isinstance(module, compat.adapter_layer_types())
        is_trained = isinstance(module, nn.Embedding) and module.weight.requires_grad
        if is_adapted or is_trained:
            module.to(device)


def move(module: nn.Module, device: torch.device) -> None:
    """`module.to` would leave the scales of 8-bit weights behind."""
    for tensor in (*module.parameters(), *module.buffers()):
        compat.move_weight(tensor, device)


def with_host_copy(ids: Tensor, on_host: Tensor) -> Tensor:
    """Spares a table on the host from fetching `ids` back, for which it would wait until the GPU is idle."""
    vars(ids)[_HOST_COPY] = on_host
    return ids


def ids_to_table(table: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    ids, *others = args
    device = next(table.parameters()).device
    if device.type == "cpu":
        ids = vars(ids).get(_HOST_COPY, ids)
    return ids.to(device), *others


def _on_host(model: PreTrainedModel, device: torch.device, streamed: int) -> dict[str, nn.Module]:
    if device.type in ("cpu", "mps"):  # They share the host's memory.
        return {}
    return towers(model) | large_tables(model) | (spare_embeddings(model) if streamed else {})


class _Lookup:
    """Hooks that look each distinct id up once. For a batch of text that is a quarter of the rows to copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._places: Tensor | None = None

    def distinct_ids(self, table: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        ids, *others = ids_to_table(table, args)
        self._places = None
        if ids.is_cpu:  # A trained table is on the device.
            ids, self._places = ids.unique(return_inverse=True)
        return ids, *others

    def rows_on_device(self, _table: nn.Module, _args: object, rows: Tensor) -> Tensor:
        return rows if self._places is None else self._sent(rows)[self._sent(self._places)]

    def _sent(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and self._device.type == "cuda":
            tensor = tensor.pin_memory()  # From pageable memory, the copy would wait for the GPU.
        return tensor.to(self._device, non_blocking=True)

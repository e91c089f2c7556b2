"""The rows of the embeddings and the output head: how many a model needs, and which are untrained."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from studio.models.families import common_name
from studio.models.source import Adapter, tensor_shapes

_NEGLIGIBLE = 1e-3  # of the usual norm; some models leave the rows of reserved tokens at about zero


def count(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().weight)


@torch.no_grad()
def resize(model: PreTrainedModel, rows: int) -> None:
    """New rows are the mean of the old, so that the same model comes out each time."""
    old = count(model)
    if rows == old:
        return
    # Gemma has a second table, of per-layer embeddings.
    tables = {name: len(one.weight) for name, one in model.named_modules() if isinstance(one, nn.Embedding)}
    model.resize_token_embeddings(rows, mean_resizing=False)
    grown = [
        model.get_submodule(name) for name in tables if len(model.get_submodule(name).weight) > tables[name]
    ]
    for layer in (*grown, model.get_output_embeddings()):
        layer.weight[old:] = layer.weight[:old].mean(0, dtype=torch.float32)


def make_room(model: PreTrainedModel, token: int) -> None:
    """Grows the model to hold `token`, as a run that adds tokens does when it begins."""
    resize(model, max(count(model), token + 1))


def count_under(adapter: Adapter, base: PreTrainedModel) -> int:
    """The rows that `base` had while the adapter was trained."""
    layers = base.get_input_embeddings(), base.get_output_embeddings()
    names = [name for name, module in base.named_modules() if module in layers]
    endings = tuple(common_name(f".{name}{inner}.weight") for name in names for inner in ("", ".base_layer"))
    for name, shape in tensor_shapes(adapter.weights_file).items():
        if common_name(name).endswith(endings):
            return shape[0]
    return max(count(base), max(adapter.trained_tokens(), default=0) + 1)


@torch.no_grad()
def untrained(model: PreTrainedModel, added: Collection[int]) -> set[int]:
    """Those of the tokenizer's `added` tokens that have no row, a row of zeros, or a copy of a spare row."""
    weight: Tensor = model.get_input_embeddings().weight
    present = [token for token in added if token < len(weight)]
    rows = weight[[*present, len(weight) - 1]].float().cpu()
    _, kinds, sizes = rows.unique(dim=0, return_inverse=True, return_counts=True)
    if len(weight) - 1 in present:
        sizes[kinds[-1]] -= 1  # It would count as a copy of itself.
    usual = weight[:1024].float().norm(dim=1).median().cpu()
    blank = (sizes[kinds] > 1) | (rows.norm(dim=1) < _NEGLIGIBLE * usual)
    trained = {token for token, is_blank in zip(present, blank.tolist(), strict=False) if not is_blank}
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)  # Its row is zero by design.
    return set(added) - trained - {padding}

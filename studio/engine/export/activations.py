"""Measures the inputs of each matrix on the run's own text, one block at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from studio.engine.compress.calibration import Calibration
from studio.engine.gguf.rounding import HessianFactor
from studio.engine.gguf.tensor_map import EMBEDDINGS, MappedTensor
from studio.engine.model.layers import blocks
from studio.engine.model.merged import embedding_in_fp32, in_fp32
from studio.events import Monitor


class _OnePass(Calibration):
    """No block is changed here, so measuring one can move past it too."""

    def outputs(self, index: int) -> Iterator[Tensor]:
        for position, output in enumerate(super().outputs(index)):
            self.hidden[position] = output
            yield output


def measure(
    model: PreTrainedModel,
    entries: list[MappedTensor],
    rows: list[np.ndarray],
    device: torch.device,
    monitor: Monitor,
) -> Iterator[HessianFactor | None]:
    """Yields the Hessian's factor for each of `entries`, which have the blocks in order and the head after them."""
    layers = blocks(model)
    tokens = sum(map(len, rows))
    for block in layers[1:]:  # Calibration's trial run needs only the form of an output, and undoes this.
        block.forward = layers[0].forward
    with embedding_in_fp32(model, device), in_fp32(layers[0], device):
        calibration = _OnePass(model, [torch.from_numpy(row) for row in rows], monitor)
    for index, block in enumerate(layers):
        inside = [entry for entry in entries if entry.block == index]
        matrices = {entry: model.get_submodule(entry.layer) for entry in inside if len(entry.shape) == 2}
        with in_fp32(block, device):
            products = calibration.statistics(index, list(matrices.values()), full=True)
        latest = hessian = None
        for entry in inside:
            if entry not in matrices:
                yield None
                continue
            product = products.pop(matrices[entry])
            if product is not latest:  # Q, K and V share theirs.
                latest = product
                hessian = HessianFactor.of(product, tokens)
            yield hessian
    norm = model.get_submodule(next(entry.layer for entry in entries if entry.role == "output_norm"))
    with in_fp32(norm, device):
        final = torch.zeros((), device=device)
        while calibration.hidden:
            x = norm(calibration.hidden.pop()).flatten(0, -2)
            final = final + x.T @ x
    for entry in entries:
        if entry.block is None:
            # A head that is also the embeddings must stay accurate in every column.
            floor = {"floor": 1.0} if entry.name == EMBEDDINGS else {}
            yield HessianFactor.of(final, tokens, **floor) if entry.head else None

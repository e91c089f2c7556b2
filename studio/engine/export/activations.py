"""Measures the inputs of each matrix on the run's own text, one block at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from studio.engine.compress.calibration import Calibration
from studio.engine.export.layout import EMBEDDINGS, Entry
from studio.engine.export.merged import embedding_in_fp32, in_fp32
from studio.engine.export.quantize import Feedback
from studio.engine.models import blocks
from studio.events import Monitor


class _OnePass(Calibration):
    """No block is changed here, so measuring one can move past it too."""

    def outputs(self, index: int) -> Iterator[Tensor]:
        for position, output in enumerate(super().outputs(index)):
            self.hidden[position] = output
            yield output


def measure(
    model: Any, entries: list[Entry], rows: list[np.ndarray], device: torch.device, monitor: Monitor
) -> Iterator[Feedback | None]:
    """Yields the feedback for each of `entries`, which have the blocks in order and the head after them."""
    layers, tokens = blocks(model), sum(map(len, rows))
    for block in layers[1:]:  # Calibration's trial run needs only the form of an output, and undoes this.
        block.forward = layers[0].forward
    with embedding_in_fp32(model, device), in_fp32(layers[0], device):
        calibration = _OnePass(model, [torch.from_numpy(row) for row in rows], monitor)
    for index, block in enumerate(layers):
        inside = [entry for entry in entries if entry.block == index]
        matrices = {entry: model.get_submodule(entry.layer) for entry in inside if len(entry.shape) == 2}
        with in_fp32(block, device):
            products = calibration.statistics(index, list(matrices.values()), full=True)
        latest, feedback = None, None
        for entry in inside:
            if entry in matrices and (product := products.pop(matrices[entry])) is not latest:
                latest, feedback = product, Feedback.of(product, tokens)  # Q, K and V share theirs.
            yield feedback if entry in matrices else None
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
            yield Feedback.of(final, tokens, **floor) if entry.head else None

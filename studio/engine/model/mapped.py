"""Tensors mapped from a temporary file: like a plain checkpoint, they need not fit in memory."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from studio import files, paths


def concatenated(pieces: Iterable[Tensor], dtype: torch.dtype, size: int, purpose: str) -> Tensor:
    """All their values in one row, of about `size` bytes. `purpose` is for the error if the disk lacks that room."""
    paths.cache_dir().mkdir(parents=True, exist_ok=True)
    files.require_space(paths.cache_dir(), size, purpose)
    with tempfile.TemporaryFile(dir=paths.cache_dir()) as file:
        for piece in pieces:
            file.write(piece.contiguous().cpu().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "c")).view(dtype)

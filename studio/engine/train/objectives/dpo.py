"""Direct preference optimization (Rafailov et al. 2023)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from studio import files
from studio.engine.forward.batches import Batch, to_device
from studio.engine.train.objectives.base import Precompute
from studio.engine.train.objectives.pairs import PairObjective


def dpo_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


def _checksum(table: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(table.cpu().numpy().tobytes())


def _read(path: Path, steps: Sequence[list[int]]) -> Tensor | None:
    """The stored reference, unless it is damaged, or the run has been made longer and meets new examples."""
    try:
        with safe_open(path, "pt") as file:
            table = file.get_tensor("logprobs").clone()
            checksum = (file.metadata() or {}).get("checksum")
    except (FileNotFoundError, SafetensorError):
        return None
    keys = [key for step in steps for key in step]
    whole = checksum in (None, _checksum(table)) and max(keys) < len(table)
    return table if whole and table[keys].any(1).all() else None


class Dpo(PairObjective):
    """The reference is the model as the run starts. Its values are computed once and kept in the run folder,
    so no second model is in memory."""

    def prepare(self, steps: Sequence[list[int]], precompute: Precompute) -> None:
        path = self.session.folder.path / "reference.safetensors"
        processes = self.session.processes
        stored = _read(path, steps) if self.session.state.step else None
        if processes.any(stored is None)[0]:
            stored = precompute(steps, self.answer_logprobs, "Scoring the answers before training")
            if processes.is_leader:
                with files.new_file(path) as staged:
                    save_file(
                        {"logprobs": stored}, staged, {"format_version": "1", "checksum": _checksum(stored)}
                    )
        assert stored is not None
        self._reference = stored.to(self.network.device)

    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        reference = self._reference[to_device(np.array(keys), self.network.device)]
        chosen, rejected = (self.answer_logprobs(batch) - reference).unbind(1)
        margins = self.settings.beta * (chosen - rejected)
        return self.summed(dpo_loss(margins, self.settings.label_smoothing), margins)

"""Direct preference optimization (Rafailov et al. 2023)."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from studio import files
from studio.engine.forward.batches import Batch, to_device
from studio.engine.train.objectives.base import Precompute
from studio.engine.train.objectives.pairs import PairObjective


def dpo_loss(margins: Tensor, label_smoothing: float) -> Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margins) - label_smoothing * F.logsigmoid(-margins)


class Dpo(PairObjective):
    """The reference is the model as the run starts. Its values are computed once and kept in the run folder,
    so no second model is in memory."""

    def prepare(self, precompute: Precompute) -> None:
        path, processes = self.session.folder.path / "reference.safetensors", self.session.processes
        if processes.broadcast(path.exists() and self.session.resumed):
            self._reference = load_file(path)["logprobs"].to(self.network.device)
            return
        self._reference = precompute(self.answer_logprobs, "Scoring the answers before training")
        if processes.is_leader:
            with files.new_file(path) as staged:
                save_file({"logprobs": self._reference}, staged, {"format_version": "1"})

    def loss(self, batch: Batch, keys: Sequence[int]) -> tuple[Tensor, ...]:
        reference = self._reference[to_device(np.array(keys), self.network.device)]
        chosen, rejected = (self.answer_logprobs(batch) - reference).unbind(1)
        margins = self.settings.beta * (chosen - rejected)
        return self.summed(dpo_loss(margins, self.settings.label_smoothing), margins)

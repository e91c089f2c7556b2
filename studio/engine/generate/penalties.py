"""The OpenAI API's ways to make tokens more or less likely.

logit[t] += bias[t] - frequency * count[t] - presence * (count[t] > 0), counting only the answer's tokens
"""

from collections.abc import Mapping

import torch


class Penalties:
    """A constraint that rules nothing out."""

    def __init__(self, bias: Mapping[int, float], frequency: float, presence: float) -> None:
        self._frequency = frequency
        self._presence = presence
        self._shifts = dict(bias)
        self._seen: set[int] = set()

    def mask(self, logits: torch.Tensor) -> torch.Tensor:
        tokens = torch.tensor(list(self._shifts), dtype=torch.long, device=logits.device)
        shifts = torch.tensor(list(self._shifts.values()), dtype=logits.dtype, device=logits.device)
        return logits.index_add(0, tokens, shifts)

    def advance(self, token: int) -> None:
        penalty = self._frequency + self._presence * (token not in self._seen)
        self._shifts[token] = self._shifts.get(token, 0.0) - penalty
        self._seen.add(token)

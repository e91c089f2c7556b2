"""An example as the model sees it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tokens:
    """`trained[i]` says whether predicting `ids[i]` from the tokens before it counts in the loss."""

    ids: np.ndarray
    trained: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)


# One sequence, or the chosen and the rejected one of a pair.
EncodedExample = tuple[Tokens, ...]

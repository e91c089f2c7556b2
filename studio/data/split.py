"""Holding examples back for validation."""

import numpy as np

_FEWEST_TO_SPARE_ONE = 10


def hold_out(keys: list[np.ndarray], share: float, seed: int) -> np.ndarray:
    """Marks about `share` of the items, at random. Items with the same key stay on the same side.

    `keys` are tried in turn, strictest first: where every item has the same prompt, only exact copies
    can be kept together. The choice depends on the contents and the seed, not on the order of the file.
    """
    count = len(keys[0])
    wanted = min(max(round(count * share), int(share > 0 and count >= _FEWEST_TO_SPARE_ONE)), count - 1)
    for key in keys:
        _, group, sizes = np.unique(key, return_inverse=True, return_counts=True)
        order = np.random.default_rng(seed).permutation(len(sizes))
        order = order[sizes[order] <= min(2 * wanted, count - 1)]  # A huge group would swamp the rest.
        before = np.cumsum(sizes[order]) - sizes[order]
        held = np.isin(group, order[before < wanted][: len(sizes) - 1])
        if held.any():
            return held
    return np.zeros(count, bool)

"""Holding examples back for validation."""

import numpy as np

_FEWEST_TO_SPARE_ONE = 10


def hold_out(
    keys: list[np.ndarray],
    share: float,
    seed: int,
    labels: np.ndarray | None = None,
    allowed: np.ndarray | None = None,
) -> np.ndarray:
    """Marks about `share` of the items, at random. Items with the same key stay on the same side.

    `keys` are tried in turn, strictest first: where every item has the same prompt, only exact copies
    can be kept together. The choice depends on the contents and the seed, not on the order of the file.
    With `labels`, the split is stratified. With `allowed`, only those items are marked, even if that makes fewer.
    """
    count = len(keys[0])
    wanted = min(max(round(count * share), int(share > 0 and count >= _FEWEST_TO_SPARE_ONE)), count - 1)
    for key in keys:
        _, group, sizes = np.unique(key, return_inverse=True, return_counts=True)
        order = np.random.default_rng(seed).permutation(len(sizes))
        if labels is not None:
            order = order[
                np.argsort(_turns(_group_labels(group, labels)[order], sizes[order]), kind="stable")
            ]
        order = order[sizes[order] <= min(2 * wanted, count - 1)]  # A huge group would swamp the rest.
        if allowed is not None:
            order = order[~np.isin(order, group[~allowed])]
        before = np.cumsum(sizes[order]) - sizes[order]
        held = np.isin(group, order[before < wanted][: len(sizes) - 1])
        if held.any():
            return held
    return np.zeros(count, bool)


def _group_labels(group: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A group whose items disagree counts for one of their labels."""
    found = np.zeros(group.max() + 1, labels.dtype)
    np.maximum.at(found, group, labels)
    return found


def _turns(labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each group, the share of its label's items that come before it; 1 for a label's last group.

    Taken in that order, every label gives one group first, then each in proportion, and keeps one to train on.
    """
    by_label = np.argsort(labels, kind="stable")
    sizes = sizes[by_label]
    _, firsts, label = np.unique(labels[by_label], return_index=True, return_inverse=True)
    starts = np.cumsum(sizes) - sizes
    before = starts - starts[firsts][label]
    totals = np.add.reduceat(sizes, firsts)[label]
    turns = np.empty(len(sizes))
    turns[by_label] = np.where(before + sizes < totals, before / totals, 1)
    return turns

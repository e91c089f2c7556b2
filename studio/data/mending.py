"""What can be done to a dataset's rows, each as a step from one set of edits to the next."""

from typing import TYPE_CHECKING, Any

import numpy as np

from studio.data.edits import Edits, changed, present, require_few

if TYPE_CHECKING:  # The window opens without the readers of data.
    from studio.data.dataset import Dataset


def with_cells(edits: Edits, dataset: "Dataset", row: int, cells: dict[str, Any]) -> Edits:
    """Beside the row's earlier changes. A cell that is as the file has it is no change."""
    [blank] = dataset.blank_edits(np.array([row]))
    own = dataset.own_cells(row)
    typed = present(edits, blank).cells | cells
    news = {name: value for name, value in typed.items() if name not in own or own[name] != value}
    return changed(edits, [blank], cells=news)


def left_out(edits: Edits, dataset: "Dataset", rows: np.ndarray) -> Edits:
    return _keeping(edits, dataset, rows, False)


def restored(edits: Edits, dataset: "Dataset", by_user: np.ndarray, filtered: np.ndarray) -> Edits:
    """Of the rows that the user left out, and of those that a condition drops."""
    return _keeping(_keeping(edits, dataset, by_user, None), dataset, filtered, True)


def _keeping(edits: Edits, dataset: "Dataset", rows: np.ndarray, keep: bool | None) -> Edits:
    require_few(len(rows))
    return changed(edits, dataset.blank_edits(rows), keep=keep)

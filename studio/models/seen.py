"""Which rows a model has met in training, as digests. They are stored beside its weights, and hold no text."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from studio import files
from studio.errors import Damaged

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class SeenRows:
    """Of every run that went into the model. Both are sorted, and nothing is in both."""

    learnt: np.ndarray
    held_out: np.ndarray

    @staticmethod
    def of(learnt: np.ndarray, held_out: np.ndarray) -> "SeenRows":
        return SeenRows(np.unique(learnt), np.setdiff1d(held_out, learnt))

    @staticmethod
    def together(records: Iterable["SeenRows | None"]) -> "SeenRows | None":
        """For a model that is made of several. None if nothing is known of any."""
        known = [record for record in records if record]
        if not known:
            return None
        learnt = np.concatenate([record.learnt for record in known])
        return SeenRows.of(learnt, np.concatenate([record.held_out for record in known]))

    @staticmethod
    def read(path: Path) -> "SeenRows | None":
        if not path.is_file():
            return None
        try:
            with safe_open(path, "np") as file:
                files.check_version(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
                return SeenRows(file.get_tensor("learnt"), file.get_tensor("held_out"))
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise Damaged(path) from None

    def write(self, path: Path) -> None:
        with files.new_file(path) as staged:
            save_file(vars(self), staged, {"format_version": str(FORMAT_VERSION)})


def among(digests: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Marks the rows of `digests`, [rows, kinds], that have a `known` one.

    The first kind is of the whole row. A prompt that all the rows share, as "Tell a joke", gives none away.
    """
    is_telling = (digests != digests[:1]).any(axis=0) | (len(digests) == 1)
    is_telling[0] = True
    return np.logical_or.reduce(np.isin(digests[:, is_telling], known), axis=1)

"""Which rows go through a model together, padded to the longest."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Row = TypeVar("Row")


def padded_batches(
    rows: Iterable[Row], length: Callable[[Row], int], most_tokens: int, most_rows: int | None = None
) -> Iterator[list[Row]]:
    """In the order given. Padding counts as tokens, and a row over the limit goes alone."""
    batch: list[Row] = []
    for row in rows:
        grown = [*batch, row]
        if batch and (len(batch) == most_rows or len(grown) * max(map(length, grown)) > most_tokens):
            yield batch
            grown = [row]
        batch = grown
    if batch:
        yield batch

"""From the files that people have to examples, without torch: file -> rows -> examples -> report."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from studio.config import DataConfig
    from studio.data.examples import Example
    from studio.events import Monitor


def read_examples(config: "DataConfig", monitor: "Monitor | None" = None) -> Iterator["Example"]:
    """The usable examples, in the order of the files."""
    from studio.data.dataset import Dataset
    from studio.events import Monitor

    dataset = Dataset.open(config, monitor or Monitor())
    dataset.require_examples()
    return dataset.examples()

"""How features such as pruning and sample answers join the one training loop."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from studio.config import RunConfig
from studio.engine.distributed import ProcessGroup
from studio.events import Monitor
from studio.models import Source
from studio.runs.folder import RunFolder

if TYPE_CHECKING:
    from studio.engine.forward.network import Network
    from studio.engine.text.corpus import Prepared
    from studio.engine.text.encoder import Encoder


@dataclass(frozen=True)
class Session:
    """A run that is ready to train."""

    config: RunConfig
    folder: RunFolder
    source: Source
    network: "Network"
    encoder: "Encoder"
    data: "Prepared"
    total_steps: int
    monitor: Monitor
    processes: ProcessGroup = ProcessGroup()  # noqa: RUF009 (frozen)
    sharded: bool = False
    resumed: bool = False


class Hook:
    """Steps count from 1."""

    def before_step(self, step: int) -> None:
        pass

    def after_step(self, step: int) -> None:
        """The optimizer has changed the weights."""

    def after_evaluation(self, step: int) -> None:
        """Also before the first step, with 0, and after the last; also without validation data."""

    def finish(self) -> None:
        """Training is over, and the final weights are about to be written."""

    def header(self, step: int, epoch: float, loss: float | None) -> dict[str, str]:
        """Metadata for the safetensors header of the weights that are about to be written."""
        return {}

    def save(self, folder: Path, step: int, epoch: float, loss: float | None) -> None:
        """The weights of a checkpoint, or the final ones, have been written to `folder`."""

    def load(self, folder: Path) -> None:
        """The weights have been set from the checkpoint in `folder`."""

"""Models that are loaded to answer or to be measured. Those with one base share a copy of its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from studio.engine import hardware
from studio.engine.model import constraints, loader
from studio.errors import StudioError
from studio.events import Monitor
from studio.models import Source
from studio.runs.folder import RunFolder


def trained_bits(source: Source) -> int:
    """An adapter is at its best on the base that it was trained on, which is also known to fit."""
    return (
        RunFolder(source.run_dir).config().tuning.base_bits if source.run_dir and source.adapter_dir else 16
    )


@contextmanager
def needing_memory(purpose: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise StudioError(f"There is not enough memory to {purpose}.", remedy) from None


def _share_weights(sources: Sequence[Source]) -> bool:
    bases = {tuple(file.resolve() for file in source.weight_files()) for source in sources}
    # A pruned or quantization-aware adapter changes the weights under it.
    plain = not any(source.adapter_dir and constraints.constrained(source.adapter_dir) for source in sources)
    return len(sources) > 1 and len(bases) == 1 and plain


class Lineup:
    def __init__(
        self,
        sources: Sequence[Source],
        device: torch.device,
        monitor: Monitor,
        *,
        bits: int = 16,
        trust_remote_code: bool = False,
    ) -> None:
        self._device, self._dtype = device, hardware.pick_dtype("auto", device)
        self._adapters: list[str | None] = [None] * len(sources)
        options: dict[str, Any] = {"bits": bits, "trust_remote_code": trust_remote_code}
        if not _share_weights(sources):
            self.models = [loader.load_model(one, device, self._dtype, monitor, **options) for one in sources]
            return
        model = loader.load_base(sources[0], device, self._dtype, monitor, **options)
        for side, source in enumerate(sources):
            if source.adapter_dir and any(self._adapters):
                self._adapters[side] = f"side{side}"
                with loader.explained(source):
                    model.load_adapter(source.adapter_dir, self._adapters[side], torch_device="cpu")
            elif source.adapter_dir:
                model = loader.load_adapter(model, source)
                self._adapters[side] = model.active_adapter
        self.models = [model.eval()] * len(sources)

    @contextmanager
    def using(self, side: int) -> Iterator[Any]:
        """The model of one source, for as long as the block lasts."""
        model, adapter = self.models[side], self._adapters[side]
        if adapter:
            model.set_adapter(adapter, inference_mode=True)
        bare = model.disable_adapter() if any(self._adapters) and not adapter else nullcontext()
        with bare, hardware.autocast(self._device, self._dtype):
            yield model

"""Trained models, loaded and ready to answer."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from studio.engine import hardware
from studio.engine.forward.network import Network
from studio.engine.generate.generator import Generator
from studio.engine.generate.limits import Limits
from studio.engine.model.loader import load_tokenizer
from studio.engine.model.pool import ModelPool
from studio.engine.text.encoder import Encoder
from studio.events import Monitor
from studio.models.trained import TrainedModel


class Generators:
    """One for each model, by its `side`. Models on one base share its weights."""

    def __init__(self, models: Sequence[TrainedModel], device: torch.device, monitor: Monitor) -> None:
        self.encoders = [Encoder(load_tokenizer(model), sys.maxsize) for model in models]
        self._pool = ModelPool(models, device, monitor)
        self._generators = []
        for side, encoder in enumerate(self.encoders):
            monitor.progress("Preparing to answer")
            with self._pool.using(side) as model, hardware.needing_memory("answer", "Use 4 bits."):
                network = Network(model.requires_grad_(False), self._pool.dtypes[side])
                self._generators.append(Generator(network, encoder, monitor, Limits.of(network, len(models))))

    @contextmanager
    def using(self, side: int) -> Iterator[Generator]:
        """Step it only within the block."""
        with self._pool.using(side):
            yield self._generators[side]

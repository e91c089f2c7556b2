"""The one generator, for chat, samples, verdicts, sheets and the API. It works on the model as it is trained."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from studio.engine.forward.network import Network
from studio.engine.generate.batch import Batch
from studio.engine.generate.fallback import PaddedBatch
from studio.engine.generate.limits import Limits
from studio.engine.generate.passes import Passes, can_cache
from studio.engine.generate.requests import Generation, Request
from studio.engine.model.layers import context_length, unwrapped
from studio.engine.text.encoder import Encoder
from studio.errors import StudioError
from studio.events import Monitor
from studio.results.evaluation import Answer


class Generator:
    """For one thread. Cancelling `monitor` cuts every answer short. Its cache is of the weights as they are, so
    after a training step, make a new one."""

    def __init__(
        self, network: Network, encoder: Encoder, monitor: Monitor, limits: Limits | None = None
    ) -> None:
        self.network = network
        self.encoder = encoder
        self.monitor = monitor
        self.limits = limits or Limits.of(network)
        model = unwrapped(network.model)
        self.context = context_length(model.config)
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._in_training = [module for module in model.modules() if module.training]
        self._open: list[Generation] = []
        self._waiting: deque[Generation] = deque()
        with self._answering():
            self._batch = Batch(Passes(network, monitor), self.limits) if can_cache(network) else None
        self._has_cache = self._batch is not None

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def submit(self, request: Request) -> Generation:
        """It waits its turn if the batch is full."""
        self._check(request)
        limit = min(request.sampling.max_tokens, self.context - len(request.ids))
        generation = Generation(request, self.encoder, limit)
        self._open.append(generation)
        self._waiting.append(generation)
        return generation

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Generation]:
        """Returns those that have ended. If it raises, all requests and the cache are dropped.

        Without a cache, a step writes whole answers, and calls `meanwhile` after each token.
        """
        try:
            with self._answering():
                self._end_cancelled()
                self._current_batch(meanwhile).advance(self._waiting)
        except BaseException:
            self._batch = None
            self._open.clear()
            self._waiting.clear()
            raise
        ended = [generation for generation in self._open if generation.answer]
        if ended:
            self._open = [generation for generation in self._open if not generation.answer]
        return ended

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[int, Generation]]:
        """Each with its index, as it ends. They are taken as they are needed, and none once it is cancelled."""
        numbered = enumerate(requests)
        indices: dict[Generation, int] = {}
        try:
            while True:
                while self.wants_more and not self.monitor.cancelled and (taken := next(numbered, None)):
                    indices[self.submit(taken[1])] = taken[0]
                if not indices:
                    return
                yield from ((indices.pop(one), one) for one in self.step() if one in indices)
        finally:
            for generation in indices:
                generation.cancel()

    def answer(self, request: Request) -> Answer:
        generation = self.submit(request)
        while not generation.answer:
            self.step()
        return generation.answer

    @property
    def wants_more(self) -> bool:
        """Whether too few are waiting to fill the batch."""
        return len(self._waiting) < self.limits.requests

    def _current_batch(self, meanwhile: Callable[[], None]) -> Batch | PaddedBatch:
        def between_tokens() -> None:
            meanwhile()
            self._end_cancelled()

        if not self._has_cache:
            return PaddedBatch(self.network, between_tokens)
        if not self._batch:
            self._batch = Batch(Passes(self.network, self.monitor), self.limits)
        return self._batch

    def _check(self, request: Request) -> None:
        if not len(request.ids):
            raise StudioError("The prompt is empty.", "Give the model something to answer.")
        if len(request.ids) >= self.context:
            raise StudioError(
                f"The conversation has {len(request.ids):,} tokens, and this model holds {self.context:,}.",
                "Shorten it, or start a new one.",
            )
        highest = int(max(request.ids))
        if highest >= self._vocabulary:
            token = self.encoder.tokenizer.convert_ids_to_tokens(highest)
            raise StudioError(f"The model has no embedding for the token {token}.", "Leave it out.")

    def _end_cancelled(self) -> None:
        everything = self.monitor.cancelled
        cut = [one for one in self._open if (everything or one.is_cancelled) and not one.answer]
        for generation in cut:
            generation.end("cut")
            if generation in self._waiting:
                self._waiting.remove(generation)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """`model.eval()` would visit every module, which takes as long as a step does."""
        for module in self._in_training:
            vars(module)["training"] = False
        try:
            with torch.no_grad():
                yield
        finally:
            for module in self._in_training:
                vars(module)["training"] = True

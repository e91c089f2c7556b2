"""Replays a step as a CUDA graph. Launching its few hundred kernels one by one takes several times as long as they do."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from studio.engine import hardware
from studio.engine.forward.kernels.launch import power_of_two
from studio.engine.generate.cache import SCRATCH, Cache
from studio.engine.model import placement

# From [3, requests] (tokens, slots and positions) and a bound on each one's length, to [requests, width].
Step: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]

_SHORTEST = 256  # tokens
_ALIGNMENT = 8  # requests. With it, every row of the inputs has an address that Triton has compiled for.


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    looked_up: list[Tensor]  # for each table on the host
    hidden: Tensor


class Graphs:
    """One for each power of two of requests and of tokens, captured when it is first needed.

    `refusal` says why some size cannot be captured.
    """

    def __init__(self, step: Step, cache: Cache, decoder: nn.Module) -> None:
        self.refusal = ""
        self._step = step
        self._cache = cache
        self._decoder = decoder
        self._tables = {
            name: table
            for name, table in decoder.named_modules()
            if isinstance(table, nn.Embedding) and table.weight.is_cpu
        }
        self._graphs: dict[tuple[int, int], _Graph | None] = {}
        self._layout: tuple[int, ...] = ()

    def replay(self, inputs: np.ndarray) -> Tensor | None:
        """The result lasts until the next one. None if this step cannot be a graph."""
        if self._layout != self._cache.layout:  # A graph holds addresses.
            self._layout = self._cache.layout
            self._graphs.clear()
            self._memory = torch.cuda.graph_pool_handle()
        count = inputs.shape[1]
        size = (power_of_two(count), max(_SHORTEST, power_of_two(int(inputs[2].max()) + 1)))
        if size not in self._graphs:
            self._graphs[size] = self._capture(*size)
        graph = self._graphs[size]
        if graph is None:
            return None
        padded = np.full(graph.inputs.shape, SCRATCH)
        padded[:, :count] = inputs
        graph.inputs.copy_(torch.from_numpy(padded), non_blocking=True)
        if self._tables:
            for target, rows in zip(graph.looked_up, self._look_up(padded[0, : size[0]]), strict=True):
                target.copy_(rows)
        graph.graph.replay()
        return graph.hidden[:count]

    def _capture(self, count: int, length: int) -> _Graph | None:
        """Every row is on the scratch slot, so these passes change no request."""
        device = self._cache.device
        inputs = torch.full((3, max(count, _ALIGNMENT)), SCRATCH, device=device)
        looked_up = self._look_up(np.zeros(count, np.int64))
        step = functools.partial(self._step, inputs[:, :count], [length] * count)
        graph = torch.cuda.CUDAGraph()
        with _on_side_stream(device), self._standing_in(looked_up):
            try:  # A capture that fails leaves torch's random generator unusable, so that is ruled out first.
                with _never_waiting():
                    step()
            except RuntimeError as error:
                if hardware.is_out_of_memory(error):
                    raise
                self.refusal = str(error).partition("\n")[0]
                return None
            # torch.cuda.graph would collect garbage, which only the window's thread may do.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                hidden = step()
            finally:
                graph.capture_end()
        return _Graph(graph, inputs, looked_up, hidden)

    def _look_up(self, ids: np.ndarray) -> list[Tensor]:
        on_host = torch.from_numpy(ids[None])
        return [
            table(placement.with_host_copy(on_host.view_as(on_host), on_host))
            for table in self._tables.values()
        ]

    @contextmanager
    def _standing_in(self, looked_up: list[Tensor]) -> Iterator[None]:
        """A graph cannot run on the host, so those tables' rows are among its inputs."""
        try:
            for name, rows in zip(self._tables, looked_up, strict=True):
                self._decoder.set_submodule(name, _Given(rows))
            yield
        finally:
            for name, table in self._tables.items():
                self._decoder.set_submodule(name, table)


class _Given(nn.Module):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self._rows = rows

    def forward(self, _ids: Tensor) -> Tensor:
        return self._rows


@functools.cache  # cuBLAS keeps a workspace for each stream that it has ever seen.
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    main = torch.cuda.current_stream(device)
    side = _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Whatever would wait for the GPU raises."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)

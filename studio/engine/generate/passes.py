"""Runs the model over the cache, and gives the logits of the next tokens."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from torch import Tensor

from studio.engine import hardware
from studio.engine.distributed import is_sharded
from studio.engine.forward.batches import to_device
from studio.engine.forward.kernels import Ops
from studio.engine.forward.network import Network
from studio.engine.generate.cache import SCRATCH, Cache
from studio.engine.generate.graphs import Graphs
from studio.engine.generate.rows import Part, PromptRow, StepRow
from studio.engine.model.layers import unwrapped
from studio.events import Monitor

# Their angles depend on the longest sequence of a pass, so an answer would depend on its neighbours.
_ROPES_BY_LENGTH = ("dynamic", "longrope")
_MANY_TOKENS = 8


def can_cache(network: Network) -> bool:
    """The packed row has passed its trial with a shared start, which is what a cache gives a sequence."""
    modules = unwrapped(network.model).get_decoder().modules()
    ropes = " ".join(str(getattr(module, "rope_type", "")) for module in modules)
    return (
        network.packed
        and not any(kind in ropes for kind in _ROPES_BY_LENGTH)
        and not any(map(is_sharded, network.model.parameters()))
    )


class Passes:
    def __init__(self, network: Network, monitor: Monitor) -> None:
        self.cache = Cache(network.device)
        self._network = network
        self._monitor = monitor
        self._triton = False
        self._first_passes()
        if type(network.ops) is not Ops:
            self._try_triton()
        decoder = unwrapped(network.model).get_decoder()
        step = partial(_step, network, self.cache, self._triton)
        self._graphs = Graphs(step, self.cache, decoder) if network.can_replay else None

    def prompts(self, parts: Sequence[Part], wanted: int) -> Tensor:
        """[wanted, vocabulary]: after each of the first so many parts."""
        with self._products(sum(len(part.ids) for part in parts)):
            return self._network.head(self._prompts(parts)[:wanted])

    def step(self, tokens: Sequence[int], slots: Sequence[int], positions: Sequence[int]) -> Tensor:
        """[tokens, vocabulary]"""
        inputs = np.array([tokens, slots, positions], np.int64)
        hidden = self._replayed(inputs)
        with self._products(len(tokens)):
            if hidden is None:
                sent = [to_device(values, self.cache.device) for values in inputs]
                hidden = _step(self._network, self.cache, self._triton, sent, (inputs[2] + 1).tolist())
            return self._network.head(hidden)

    def _products(self, tokens: int) -> AbstractContextManager[None]:
        return self._network.fast_products() if tokens >= _MANY_TOKENS else nullcontext()

    def _prompts(self, parts: Sequence[Part]) -> Tensor:
        row = PromptRow(self.cache, parts, self._triton)
        return self._network.hidden_of_row(row, row.ids, row.positions, row.last_tokens)

    def _replayed(self, inputs: np.ndarray) -> Tensor | None:
        if not self._graphs:
            return None
        known = self._graphs.refusal
        hidden = self._graphs.replay(inputs)
        if self._graphs.refusal and not known:
            self._monitor.log(
                f"Some steps cannot be replayed as CUDA graphs, and are slower: {self._graphs.refusal}"
            )
        return hidden

    def _first_passes(self) -> None:
        """On the scratch slot. The cache learns its shapes, and Triton compiles."""
        scratch = np.array([SCRATCH])
        self._prompts([Part(scratch, 0, scratch, SCRATCH)])
        if self._triton:
            inputs = [to_device(scratch, self.cache.device)] * 3
            _step(self._network, self.cache, self._triton, inputs, [1])

    def _try_triton(self) -> None:
        self._triton = True
        try:
            self._first_passes()
        except Exception as error:  # Triton fails in as many ways as it has parts.
            if hardware.is_out_of_memory(error):
                raise
            self._triton = False
            self._monitor.log(
                f"Answers are written without Triton's kernels, which raised {type(error).__name__}."
            )


def _step(
    network: Network, cache: Cache, triton: bool, inputs: Tensor | Sequence[Tensor], lengths: Sequence[int]
) -> Tensor:
    tokens, slots, positions = inputs
    row = StepRow(cache, slots, positions, lengths, triton)
    return network.hidden_of_row(row, tokens[None], positions[None], None)

"""Reads and replaces the hidden states that enter each block, so that two paths can be compared block by block.

Rounding errors grow from block to block, until two sound paths in bf16 differ as much as a faulty one does. When every
block of the second path is given the first path's input, they cannot grow. The gradient still passes straight through.
A router is given the first path's input too, since the last bit of it can send a token to another expert.

Tokens are numbered, and states are kept by number, so that it doesn't matter how a path lays out its batch.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from studio.engine.model.layers import routers_in


class Taps:
    """For one forward pass. `numbers` is shaped like the batch's ids, and `offsets` is [numbers, width].

    `offsets` is added to the embeddings. Zeros change nothing, and their gradient is the embeddings' own, whether or
    not those are trained. `pinned` is the `states` of an earlier pass. `jitter` [numbers, width] multiplies the
    embeddings and the pinned states.
    """

    def __init__(
        self, numbers: Tensor, offsets: Tensor, pinned: Sequence[Tensor], jitter: Tensor | None = None
    ) -> None:
        self._batch_shape = numbers.shape
        self._numbers = numbers.flatten()
        self._offsets = offsets
        self._pinned = pinned
        self._jitter = jitter
        # For each block and router in turn, [numbers, ..., width]: what reached it, before it was replaced.
        self.states: list[Tensor] = []
        self._router_places: dict[nn.Module, int] = {}

    @contextmanager
    def attached(self, embeddings: nn.Module, blocks: Iterable[nn.Module]) -> Iterator[None]:
        """Stay within it for the backward pass, in which a checkpointed block calls its router again."""
        with ExitStack() as hooks:
            hooks.enter_context(embeddings.register_forward_hook(self._after_embeddings))
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._before_block))
                for router in routers_in(block):
                    hooks.enter_context(router.register_forward_pre_hook(self._before_router))
            yield

    def _by_token(self, x: object) -> Tensor | None:
        """[tokens, streams, width], or None for a layout that is not known. Most models have one stream."""
        if not isinstance(x, Tensor):
            return None
        if x.shape[:2] != self._batch_shape and x.shape[:-1] != self._numbers.shape:
            return None
        return x.reshape(len(self._numbers), -1, x.shape[-1])

    def _jittered(self, x: Tensor) -> Tensor:
        if self._jitter is None or self._jitter.shape[-1] != x.shape[-1]:
            return x
        return (x * self._jitter[self._numbers, None]).to(x.dtype)

    def _after_embeddings(self, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        x = self._by_token(output)
        if x is None:
            return output
        x = self._jittered(x) + self._offsets[self._numbers, None]
        return x.to(output.dtype).view(output.shape)

    def _before_block(self, _module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._tapped(inputs, len(self.states), jittered=True)

    def _before_router(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._tapped(inputs, self._router_places.setdefault(module, len(self.states)), jittered=False)

    def _tapped(self, inputs: tuple[Tensor, ...], place: int, *, jittered: bool) -> tuple[Tensor, ...]:
        x = self._by_token(inputs[0]) if inputs else None
        if x is None:
            return inputs
        if place == len(self.states):
            by_number = x.new_zeros(len(self._offsets), *x.shape[1:])
            by_number[self._numbers] = x.detach()
            self.states.append(by_number)
        if not self._pinned:
            return inputs
        pinned = self._pinned[place][self._numbers].to(x.dtype)
        if jittered:
            pinned = self._jittered(pinned)
        return ((x - x.detach() + pinned).view(inputs[0].shape), *inputs[1:])

"""The row of one pass. Only through it does a token see the tokens before it, in attention or in a recurrent layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from studio.engine import compat
from studio.engine.forward import attention
from studio.engine.forward.batches import Packing
from studio.engine.forward.kernels.ops import Ops, Rope
from studio.engine.forward.sequences import Sequences

_ATTENTION = "whetstone_packed"


class Row(ABC):
    """`attend` has the arguments of `attention.attend`, and `convolve` and `scan` have those of `Ops`."""

    def __init__(self) -> None:
        self.recomputing = False
        self.follows_a_pass = False  # The weights are as the last pass found them.
        self._ropes: dict[Tensor, Rope] = {}

    def rope(self, cos: Tensor, sin: Tensor) -> Rope:
        """From transformers' [1, tokens, rotated width]. Most blocks get the same ones."""
        if cos not in self._ropes:
            self._ropes[cos] = Rope(cos[0].contiguous(), sin[0].contiguous())
        return self._ropes[cos]

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, form: attention.Form) -> Tensor: ...

    @abstractmethod
    def convolve(self, ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor: ...

    @abstractmethod
    def scan(self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor: ...

    def whole(self, x: Tensor) -> Tensor:
        """The tokens as `convolve` and `scan` take them."""
        return x

    def packed(self, x: Tensor) -> Tensor:
        """The inverse of `whole`."""
        return x


class PackedRow(Row):
    """Whole examples, side by side."""

    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self._packing = packing
        self._sequences = Sequences(packing)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, form: attention.Form) -> Tensor:
        return attention.attend(q, k, v, self._packing, *form)

    def convolve(self, ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        return ops.convolve(x, weight, bias, self._sequences, silu=silu)

    def scan(self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        return ops.scan(q, k, v, g, beta, self._sequences)

    def whole(self, x: Tensor) -> Tensor:
        return self._sequences.whole(x)

    def packed(self, x: Tensor) -> Tensor:
        return self._sequences.packed(x)


def _interface(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_row: Row,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """The form in which a transformers model calls its attention, with tensors [1, heads, tokens, head size]."""
    if attention_mask is not None:
        raise NotImplementedError("the model's attention has a mask of its own")
    if "sliding_window" not in options and getattr(getattr(module, "config", None), "sliding_window", None):
        raise NotImplementedError("the model keeps its sliding window in its mask alone")
    for name, value in options.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            raise NotImplementedError(f"the model's attention has a term of its own, {name}")
    window = cast("int | None", options.get("sliding_window"))
    # Under autocast, rotary embeddings can leave the queries and keys in fp32.
    q, k, v = (tensor[0].transpose(0, 1).to(v.dtype) for tensor in (q, k, v))
    return packed_row.attend(q, k, v, attention.Form(scaling, window, softcap, s_aux))[None], None


AttentionInterface.register(_ATTENTION, _interface)


@contextmanager
def attending(config: PreTrainedConfig) -> Iterator[None]:
    """Meanwhile the model takes `packed_row=`. Afterwards it has its own attention again."""
    previous = compat.attention_name(config)
    compat.set_attention_name(config, _ATTENTION)
    try:
        yield
    finally:
        compat.set_attention_name(config, previous)

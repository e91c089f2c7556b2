"""Products in which each token meets the matrices of its own experts.

A row is one token's meeting with one expert, so there are tokens * active rows. They are sorted by expert. A product
reads tokens or rows and writes tokens or rows: a token is read by each of its rows, and is written as their sum.
"""

import itertools
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine import hardware
from studio.engine.model.packed import PackedStack, experts_at_once
from studio.planning.kernels import GROUPED_GENERATIONS

Stack = Tensor | PackedStack  # [experts, outputs, inputs]

_ALIGNMENT = 8  # grouped_mm takes strides of 16 bytes.
_MOST_GROUPS = 1023
_MOST_NUMBERS = 2**31 - 1  # that bitsandbytes expands in one call
# Up to this many experts * rank, one product with every expert's factor beats a grouped one, though most is wasted.
WIDEST_JOINED = 1024
_WIDER_FOR_TOKENS = 4  # There is less to waste than on the rows' side, and no rows to gather.
_FEW_ROWS = 0.25  # for each expert. Up to this, it is less work to expand an expert for each row.


class Per(Enum):
    TOKEN = "token"
    ROW = "row"


class Routing:
    """`chosen` is [tokens, active]: the numbers of each token's experts. Each table is made when it is first needed."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.count = count
        self.row_count = chosen.numel()
        self._chosen = chosen
        self._token_count, self._active = chosen.shape

    def by_row(self, values: Tensor) -> Tensor:
        """[rows, 1], from [tokens, active]."""
        return values.reshape(-1, 1).index_select(0, self._sorted.indices)

    def by_token(self, rows: Tensor) -> Tensor:
        """[tokens, active, width], from [rows, width]."""
        return rows.index_select(0, self._unsorted).view(self._token_count, self._active, rows.shape[1])

    def shrink(self, values: Tensor, factor: Tensor, reads: Per, scaling: float = 1.0) -> Tensor:
        """scaling · values · F_eᵀ as [rows, rank], with an adapter's A or Bᵀ as F [experts, rank, width]."""
        rank = factor.shape[1]
        factor = torch.mul(factor, scaling, out=values.new_empty(factor.shape))
        if not self._joins(rank, reads):
            low = self.multiply(self.read(values, reads), _aligned(factor), backward=False)
            return low[:, :rank] if rank % _ALIGNMENT else low
        by_all = F.linear(values, factor.flatten(0, 1))
        return by_all.view(-1, rank).index_select(0, self._slots(reads))

    def expand_onto(self, values: Tensor, low: Tensor, factor: Tensor, writes: Per) -> None:
        """values += low · F_e"""
        factor = low.new_empty(factor.shape).copy_(factor)
        if self._joins(low.shape[1], writes):
            values.addmm_(self._spread(low, writes), factor.flatten(0, 1))
        else:
            values.add_(self.write(self.multiply(_aligned(low), _aligned(factor), backward=True), writes))

    def factor_grad(self, low: Tensor, values: Tensor, per: Per) -> Tensor:
        """[experts, rank, width]: for each expert, the sum over its rows of lowᵀ · values."""
        rank = low.shape[1]
        if self._joins(rank, per):
            return self._spread(low, per).T.mm(values).unflatten(0, (self.count, rank))
        grad = self.outer(_aligned(low), self.read(values, per))
        return grad[:, :rank] if rank % _ALIGNMENT else grad

    def read(self, values: Tensor, per: Per) -> Tensor:
        return values.index_select(0, self._tokens) if per is Per.TOKEN else values.contiguous()

    def write(self, rows: Tensor, per: Per) -> Tensor:
        """index_add_ would sum in 16 bits, and in an order that changes from run to run."""
        return rows if per is Per.ROW else self.by_token(rows).sum(1)

    def multiply(self, rows: Tensor, stack: Stack, *, backward: bool) -> Tensor:
        """rows · W_eᵀ, or going backward, rows · W_e."""

        def factors(experts: slice | Tensor) -> Tensor:
            dense = stack[experts].to(rows.dtype)
            return dense if backward else dense.mT

        is_grouped = has_grouped_kernel(rows, stack.shape)
        # A copy of each row's expert is less work than expanding them all, or than waiting for the GPU.
        is_dear = isinstance(stack, PackedStack) or (rows.is_cuda and not is_grouped)
        if is_dear and 0 < len(rows) <= _FEW_ROWS * self.count:
            return torch.bmm(rows[:, None], factors(self._experts)).squeeze_(1)
        if is_grouped:
            return F.grouped_mm(rows, factors(slice(None)), offs=self._ends)
        result = rows.new_empty(len(rows), stack.shape[2 if backward else 1])
        sources = rows.split(self._sizes)
        targets = result.split(self._sizes)
        for run in self._runs(experts_at_once(stack.shape)):
            for source, factor, target in zip(sources[run], factors(run), targets[run], strict=True):
                torch.mm(source, factor, out=target)
        return result

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[experts, m, n]: for each expert, the sum over its rows of leftᵀ · right."""
        shape = torch.Size([self.count, left.shape[1], right.shape[1]])
        if has_grouped_kernel(left, shape):
            return F.grouped_mm(left.T, right, offs=self._ends).masked_fill_(self._is_idle, 0)
        result = left.new_zeros(shape)
        for first, second, target in zip(
            left.split(self._sizes), right.split(self._sizes), result, strict=True
        ):
            if len(first):
                torch.mm(first.T, second, out=target)
        return result

    def _joins(self, rank: int, per: Per) -> bool:
        return self.count * rank <= WIDEST_JOINED * (_WIDER_FOR_TOKENS if per is Per.TOKEN else 1)

    def _spread(self, low: Tensor, per: Per) -> Tensor:
        """[tokens or rows, experts * rank], with each row's numbers under its expert and zeros elsewhere."""
        length = self._token_count if per is Per.TOKEN else len(low)
        wide = low.new_zeros(length * self.count, low.shape[1])
        return wide.index_add_(0, self._slots(per), low).view(length, self.count * low.shape[1])

    def _slots(self, per: Per) -> Tensor:
        """Each row's place in [tokens, experts] or [rows, experts], flattened."""
        return self._token_slots if per is Per.TOKEN else self._row_slots

    @cached_property
    def _token_slots(self) -> Tensor:
        return self._experts.add(self._tokens, alpha=self.count)

    @cached_property
    def _row_slots(self) -> Tensor:
        return self._experts.add(self._rows, alpha=self.count)

    @cached_property
    def _sorted(self) -> torch.return_types.sort:
        """Each row's expert, and its place in `chosen`. A GPU sorts in one pass for each byte of the keys."""
        return self._chosen.flatten().short().sort(stable=True)

    @cached_property
    def _experts(self) -> Tensor:
        return self._sorted.values.long()

    @cached_property
    def _tokens(self) -> Tensor:
        return self._sorted.indices // self._active

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(self.row_count, device=self._chosen.device)

    @cached_property
    def _is_idle(self) -> Tensor:
        """[experts, 1, 1]. Not every grouped kernel writes the result of an expert that has no rows."""
        return (self._ends.diff(prepend=self._ends.new_zeros(1)) == 0)[:, None, None]

    @cached_property
    def _unsorted(self) -> Tensor:
        return torch.empty_like(self._rows).scatter_(0, self._sorted.indices, self._rows)

    @cached_property
    def _ends(self) -> Tensor:
        """Of each expert's rows. bincount would wait for the GPU."""
        numbers = torch.arange(self.count, device=self._chosen.device)
        return torch.searchsorted(self._experts, numbers, right=True, out_int32=True)

    @cached_property
    def _sizes(self) -> list[int]:
        """This waits for the GPU: once for all of a layer's products, forward and backward."""
        return [end - start for start, end in itertools.pairwise([0, *self._ends.tolist()])]

    def _runs(self, longest: int) -> Iterator[slice]:
        """The experts that have rows, as runs of neighbours."""
        start = 0
        for has_rows, members in itertools.groupby(self._sizes, bool):
            stop = start + len(list(members))
            if has_rows:
                yield from (slice(first, min(first + longest, stop)) for first in range(start, stop, longest))
            start = stop


def _aligned(values: Tensor) -> Tensor:
    """Contiguous, with zeros that round the rank up. That is the second axis."""
    if missing := -values.shape[1] % _ALIGNMENT:
        values = F.pad(values, (0, 0) * (values.dim() - 2) + (0, missing))
    return values.contiguous()


def has_grouped_kernel(rows: Tensor, shape: torch.Size) -> bool:
    """Elsewhere grouped_mm is a loop, which waits for the GPU in each call and needs every expert expanded."""
    count, outputs, inputs = shape
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and not torch.version.hip
        and sys.platform != "win32"
        and hardware.compute_capability(rows.device)[0] in GROUPED_GENERATIONS
        and len(rows) > 0
        and count <= _MOST_GROUPS
        and shape.numel() <= _MOST_NUMBERS
        and outputs % _ALIGNMENT == inputs % _ALIGNMENT == 0
    )

"""Reads a transformers block: finds its parts under the names that families give them, and makes fused ones."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from studio.engine.forward.fused.ends import Entry, Exit
from studio.engine.forward.fused.projections import Projections, WorkingCopies
from studio.engine.forward.kernels.ops import Norm, Ops

_FAR_ABOVE_EPS = 1024.0


def part(module: nn.Module, *names: str) -> Any:
    """The first of these children that the module has, or None."""
    children = (getattr(module, name, None) for name in names)
    return next((one for one in children if one is not None), None)


@dataclass(frozen=True)
class Builder:
    ops: Ops
    dtype: torch.dtype
    device: torch.device
    width: int  # of the residual stream
    gelu: bool
    copies: WorkingCopies = field(default_factory=WorkingCopies)

    @torch.no_grad()
    def norm(self, module: nn.Module | None, width: int | None = None) -> Norm | None:
        """Some RMS norms multiply by their weight, some by 1 + weight, and some have none. Equal inputs show which."""
        if module is None:
            return None
        weight = module(torch.full((1, width or self.width), _FAR_ABOVE_EPS, device=self.device))[0]
        return Norm(weight.float(), part(module, "variance_epsilon", "eps"))

    def entry(self, norm: nn.Module | None, layers: list[nn.Module]) -> Entry:
        return Entry(self.ops, self.norm(norm), self._projections(layers))

    def exit(self, layer: nn.Module, norm: nn.Module | None, *, gated: bool = False) -> Exit:
        return Exit(self.ops, self._projections([layer]), self.norm(norm), gated, self.gelu)

    def _projections(self, layers: list[nn.Module]) -> Projections:
        return Projections(layers, self.dtype, self.copies, self.ops)

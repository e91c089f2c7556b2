"""Encodes a matrix in a GGUF type, rounding so that its outputs on real inputs change least."""

from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from studio.engine.gguf.block_bytes import PACKERS
from studio.engine.gguf.grids import LEVELS, Grid, Levels, inverse

_K_TYPES = (Type.Q4_K, Type.Q5_K, Type.Q6_K)
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class HessianFactor:
    """How rounding errors in one matrix's columns reach its output, given the inputs that it sees.

    Columns are rounded in `order`, and `carry[j, k]` of the error in the k-th is made up for in the j-th
    (GPTQ, Frantar et al. 2022, in the one-factorization form of Chee et al. 2023). `importance` is the
    cost of the error that remains in each column.
    """

    order: Tensor
    carry: Tensor
    importance: Tensor

    @classmethod
    def of(cls, products: Tensor, tokens: int, *, floor: float = 0.05) -> "HessianFactor | None":
        """From XᵀX over `tokens` inputs. `floor` is added to each column's power, as a share of the median."""
        power = products.diagonal()
        if not (power.isfinite().all() and power.any()):
            return None
        backwards = power.argsort()
        # Correlations from few tokens are mostly noise, and trusting them would harm other text.
        trust = min(0.9, tokens / (tokens + 2 * len(power)))
        moments = products[backwards[:, None], backwards].mul_(trust / power.mean())
        moments.diagonal().div_(trust).add_(floor * power.median() / power.mean() + 1e-4)
        factor = torch.linalg.cholesky(moments)
        del moments
        roots = factor.diagonal().clone()
        importance = torch.empty_like(roots).scatter_(0, backwards, roots**2)
        return cls(backwards.flip(0), factor.div_(roots).mT.flip(0, 1), importance)


def encode(weight: Tensor, kind: Type, hessian: HessianFactor | None = None) -> np.ndarray:
    """The stored form of fp32 rows. Without `feedback`, all but the K types are llama.cpp's bit for bit."""
    if kind not in LEVELS or (hessian is None and kind not in _K_TYPES):
        return gguf.quantize(weight.cpu().contiguous().numpy(), kind)
    levels = LEVELS[kind]
    # The search passes over its data many times: on a CPU, a piece at a time stays in the cache.
    rows = max(1, (2**17 if weight.is_cpu else 2**24) // weight.shape[1])
    grid = Grid.joined([_fit(part, levels, hessian) for part in weight.split(rows)])
    x = weight.reshape(-1, levels.group) - grid.offset[:, None]
    if hessian:
        q = _round_in_turn(x.view(weight.shape), grid.scale.view(len(weight), -1), levels, hessian)
    else:
        q = levels.nearest(x, grid.scale[:, None]).to(torch.int8)
    blocks = q.reshape(-1, gguf.GGML_QUANT_SIZES[kind][0])
    return torch.cat(PACKERS[kind](blocks, *grid.stored), 1).view(len(weight), -1).cpu().numpy()


def _fit(weight: Tensor, levels: Levels, hessian: HessianFactor | None) -> Grid:
    x = weight.reshape(-1, levels.group).T.contiguous()
    if hessian:
        return levels.fit(x, hessian.importance.view(-1, levels.group).T.repeat(1, len(weight)), levels)
    # With no inputs to go by, large weights are taken to matter more.
    return levels.fit(x, x.square() if levels.low else x.abs() + x.square().mean(0).sqrt(), levels)


def _round_in_turn(x: Tensor, scales: Tensor, levels: Levels, hessian: HessianFactor) -> Tensor:
    errors = x.T[hessian.order]  # Each row holds a column's weights until it is rounded, then its errors.
    result = torch.empty(x.T.shape, dtype=torch.int8, device=x.device)
    for start in range(0, len(errors), _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        columns, pending, carry = hessian.order[batch], errors[batch], hessian.carry[batch]
        scale = scales.T[columns // levels.group]
        step = inverse(scale) * (pending != 0)  # Pruned weights stay zero.
        q = torch.addmm(pending, carry[:, :start], errors[:start])
        onward = carry[:, batch].tril(-1).T
        for level, error, row_scale, row_step, share in zip(q, pending, scale, step, onward, strict=True):
            level.mul_(row_step).round_().clamp_(levels.low, levels.high)
            q.addr_(share, error.addcmul_(level, row_scale, value=-1))
        result[columns] = q.to(torch.int8)
    return result.T


def round_trip(weight: Tensor, kind: str) -> Tensor:
    """Exactly the values that a Q4_0 or Q8_0 file holds for fp32 `weight`, computed on its own device."""
    x = weight.reshape(-1, 32)
    peak = x.gather(1, x.abs().argmax(1, keepdim=True))
    if kind == "Q4_0":
        scale = peak / -8
        q = (x * inverse(scale) + 8.5).trunc().clamp(0, 15) - 8
    else:
        scale = peak.abs() / torch.full_like(peak, 127)  # A GPU would multiply by a number's reciprocal.
        q = x * inverse(scale)
        q = q.trunc() + (2 * q.frac()).trunc()  # Halves round away from zero.
    return (q * scale.half().float()).view(weight.shape)

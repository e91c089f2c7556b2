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
# The search for scales passes over its weights many times. On a CPU, this many stay in the cache.
_CPU_WEIGHTS_AT_ONCE = 2**17
_GPU_WEIGHTS_AT_ONCE = 2**24
_MOST_TRUST = 0.9
_DAMPING = 1e-4  # of the mean diagonal, so that the Hessian can always be factored


@dataclass(frozen=True)
class HessianFactor:
    """How rounding errors in one matrix's columns reach its output, given the inputs that it sees.

    Columns are rounded in `order`, and `carry[j, k]` of the error in the k-th is made up for in the j-th
    (GPTQ, Frantar et al. 2022, in the one-factorization form of Chee et al. 2023). `importance` is the
    cost of the error that remains in each column.
    """

    order: Tensor  # [columns]
    carry: Tensor  # [columns, columns]
    importance: Tensor  # [columns]

    @classmethod
    def of(
        cls, products: Tensor, tokens: int, *, floor: float = 0.05, even: float = 0
    ) -> "HessianFactor | None":
        """From XᵀX of `tokens` inputs. Each column's power gains `floor` of the median and `even` of the mean."""
        power = products.diagonal()
        if not (power.isfinite().all() and power.any()):
            return None
        ascending = power.argsort()
        # Correlations from few tokens are mostly noise, and trusting them would harm other text.
        trust = min(_MOST_TRUST, tokens / (tokens + 2 * len(power)))
        hessian = products[ascending[:, None], ascending].mul_(trust / power.mean())
        hessian.diagonal().div_(trust).add_(floor * power.median() / power.mean() + even + _DAMPING)
        factor = torch.linalg.cholesky(hessian)
        del hessian
        roots = factor.diagonal().clone()
        importance = torch.empty_like(roots).scatter_(0, ascending, roots**2)
        return cls(ascending.flip(0), factor.div_(roots).mT.flip(0, 1), importance)


def encode(weight: Tensor, kind: Type, hessian: HessianFactor | None = None) -> np.ndarray:
    """The stored form of fp32 rows. Without `hessian`, all but the K types are llama.cpp's bit for bit."""
    if kind not in LEVELS or (hessian is None and kind not in _K_TYPES):
        return gguf.quantize(weight.cpu().contiguous().numpy(), kind)
    levels = LEVELS[kind]
    at_once = _CPU_WEIGHTS_AT_ONCE if weight.is_cpu else _GPU_WEIGHTS_AT_ONCE
    rows = max(1, at_once // weight.shape[1])
    grid = Grid.concatenated([_fit(part, levels, hessian) for part in weight.split(rows)])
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
    importance = x.square() if levels.low else x.abs() + x.square().mean(0).sqrt()
    return levels.fit(x, importance, levels)


def _round_in_turn(x: Tensor, scales: Tensor, levels: Levels, hessian: HessianFactor) -> Tensor:
    """The levels of `x` [rows, columns], given `scales` [rows, groups]. In the Hessian's order of columns,

    q_j = round((x_j + Σ_{k<j} carry[j, k] error_k) / scale_j), where error_k = x_k - q_k scale_k.
    """
    errors = x.T[hessian.order]  # Each row holds a column's weights until it is rounded, then its errors.
    result = torch.empty(x.T.shape, dtype=torch.int8, device=x.device)
    for start in range(0, len(errors), _COLUMNS_AT_ONCE):
        batch = slice(start, start + _COLUMNS_AT_ONCE)
        columns = hessian.order[batch]
        pending = errors[batch]
        carry = hessian.carry[batch]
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

"""Choosing the weights of one matrix to remove. Matrices are (outputs, inputs); True marks a removed weight."""

import torch
from torch import Tensor

from studio.errors import StudioError

Pattern = tuple[int, int] | None  # keep N of each M
_COLUMNS = 128  # SparseGPT settles this many columns before it updates the rest
_DAMPING = (0.01, 0.1, 1.0)  # shares of the Hessian's mean diagonal, tried in turn


def require_fit(name: str, inputs: int, pattern: Pattern, field: str) -> None:
    if pattern and inputs % pattern[1]:
        raise StudioError(
            f"{name} has {inputs} inputs, which do not divide into groups of {pattern[1]}.",
            "Choose a pattern such as 2:4.",
            field=field,
        )


def _lowest(scores: Tensor, count: int) -> Tensor:
    """Exactly `count` in each row. Ties go to the first, so that every device picks the same."""
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    threshold = scores.kthvalue(count, -1, keepdim=True).values
    below = scores < threshold
    tied = scores == threshold
    return below | (tied & (tied.cumsum(-1, dtype=torch.int32) <= count - below.sum(-1, keepdim=True)))


def select(scores: Tensor, share: float, pattern: Pattern = None, *, by_row: bool = False) -> Tensor:
    """The lowest scores: `share` of the matrix or of each row, or those that the pattern leaves out."""
    if pattern:
        kept, group = pattern
        groups = scores.reshape(-1, group)
        order = groups.argsort(dim=-1, stable=True)[:, : group - kept]
        return torch.zeros_like(groups, dtype=torch.bool).scatter_(1, order, True).view(scores.shape)
    rows = scores if by_row else scores.reshape(1, -1)
    return _lowest(rows, round(share * rows.shape[1])).reshape(scores.shape)


def magnitude(weight: Tensor, share: float, pattern: Pattern = None) -> Tensor:
    return select(weight.float().abs(), share, pattern)


def wanda(weight: Tensor, squares: Tensor, share: float, pattern: Pattern = None) -> Tensor:
    """Sun et al. 2023. `squares` is each input's sum of squares over the calibration tokens."""
    return select(weight.float().abs() * squares.sqrt(), share, pattern, by_row=True)


def inverse_factor(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the damped inverse of XᵀX."""
    mean = hessian.diagonal().mean().clamp(min=1e-12)
    for damping in _DAMPING:
        damped = hessian / mean
        damped.diagonal().add_(damping)
        # Factoring the reversed matrix gives the inverse's factor without forming the inverse.
        lower, failed = torch.linalg.cholesky_ex(damped.flip(0, 1))
        if not failed:
            identity = torch.eye(len(hessian), dtype=hessian.dtype, device=hessian.device)
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    raise StudioError("The model's activations are not finite.", "Check it with `whetstone eval` first.")


def sparsegpt(weight: Tensor, factor: Tensor, share: float, pattern: Pattern = None) -> Tensor:
    """Frantar and Alistarh 2023. Returns the new weight: each column's error is made up by later columns."""
    columns = weight.T.to(factor.dtype).clone(memory_format=torch.contiguous_format)
    group = pattern[1] if pattern else 1
    width = _COLUMNS // group * group
    for start in range(0, len(columns), width):
        end = start + width
        part = columns[start:end]
        local = factor[start:end, start:end]
        diagonal = local.diagonal()[:, None]
        removed = select((part / diagonal).abs(), 0 if pattern else share)
        errors = torch.zeros_like(part)
        for i in range(len(part)):
            if pattern and i % group == 0:
                span = slice(i, i + group)
                removed[span] = select((part[span] / diagonal[span]).abs().T, share, pattern).T
            errors[i] = part[i] * removed[i] / diagonal[i]
            part[i + 1 :].addr_(local[i, i + 1 :], errors[i], alpha=-1)
        part.masked_fill_(removed, 0)
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return columns.T

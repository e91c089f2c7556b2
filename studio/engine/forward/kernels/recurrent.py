"""The steps of layers that carry a state from token to token, in plain torch. Autograd differentiates them.

Each keeps only its inputs, and runs again in the backward pass: its fp32 intermediates are many times their size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from studio.engine.forward.sequences import CHUNK, Levels, Sequences
from studio.engine.model.recomputing import recomputed


class RecurrentOps:
    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, sequences: Sequences, *, silu: bool
    ) -> Tensor:
        """y[t] = bias + Σ weight[:, -1 - lag] * x[t - lag], over the lags that stay within t's sequence.

        x and y are [tokens, width], and weight is [width, taps].
        """
        return recomputed(_convolve, x, weight, bias, sequences.positions, silu)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """y = x / rms(x) * weight * silu(gate), with x, gate and y [tokens, heads, width]."""
        return recomputed(_gated_norm, x, gate, weight, eps)

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, sequences: Sequences
    ) -> Tensor:
        """Gated linear attention. Each head has a state S [key width, value width], which starts a sequence at 0.

            S = exp(g) S
            u = beta (v - Sᵀk)     the delta rule (Yang et al. 2024, "Gated Delta Networks")
            u = v                  without beta: Mamba-2 (Dao and Gu 2024)
            S = S + k uᵀ
            y = Sᵀq

        q and k are [tokens, key heads, key width], v and y [tokens, heads, value width], g and beta [tokens, heads].
        Neighbouring heads share a key head.
        """
        return recomputed(scan_from, None, q, k, v, g, beta, sequences.levels)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, silu: bool) -> Tensor:
    taps = weight.T.flip(0).float().contiguous()
    padded = F.pad(x, (0, 0, len(taps), 0))
    y = x * taps[0]
    for lag in range(1, len(taps)):
        earlier = padded[len(taps) - lag : -lag]
        y = y.addcmul(earlier.where(positions[:, None] >= lag, 0), taps[lag])
    if bias is not None:
        y = y + bias
    return (F.silu(y) if silu else y).to(x.dtype)


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    return (normed * F.silu(gate.float())).to(x.dtype)


def scan_from(
    carried: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, levels: Levels
) -> Tensor:
    """`carried` [sequences, heads, key width, value width], in `levels.order`, has the states at the start, and gets
    those at the end. None stands for zeros."""
    key_heads = k.shape[1]

    def chunked(x: Tensor) -> Tensor:
        """[chunks, key heads, heads in each or 1, CHUNK, width]. Zeros fill a short chunk, and change no state."""
        rows = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, levels.tokens.flatten())
        rows = rows.view(-1, CHUNK, key_heads, x.shape[1] // key_heads, x.shape[2]).permute(0, 2, 3, 1, 4)
        return rows.to(torch.float32, memory_format=torch.contiguous_format)

    with torch.autocast(q.device.type, enabled=False):
        chunked_beta = None if beta is None else chunked(beta[..., None])
        y = _scan_chunks(
            chunked(q),
            chunked(k),
            chunked(v),
            chunked(g[..., None]),
            chunked_beta,
            levels.sizes,
            None if carried is None else carried.unflatten(1, (key_heads, -1)),
        )
    return y.to(v.dtype).permute(0, 3, 1, 2, 4).reshape(-1, *v.shape[1:]).index_select(0, levels.places)


def _scan_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, sizes: list[int], carried: Tensor | None
) -> Tensor:
    """The recurrence, a chunk at a time. Rows are a chunk's tokens, and S is the state before it.

    c = cumsum(g), and c₋ is its last       D[i, j] = exp(c[i] - c[j]) for j ≤ i
    A = beta (K Kᵀ ⊙ D), for j < i          U = (I + A)⁻¹ beta (V - exp(c) K S)
    Y = exp(c) Q S + (Q Kᵀ ⊙ D) U           S' = exp(c₋) S + (exp(c₋ - c) K)ᵀ U
    """
    c = g.cumsum(-2)
    last = c[..., -1:, :]
    decay = (c - c.mT).tril().exp().tril()
    # U = `u` - `erased` S, so that only two products a level have to wait for the state.
    u = v
    erased: list[Tensor] = []
    if beta is not None:
        identity = torch.eye(CHUNK, device=q.device)
        a = (k @ k.mT * decay * beta).tril(-1)
        inverse = torch.linalg.solve_triangular(a, identity, upper=False, unitriangular=True)
        u = (inverse * beta.mT) @ v
        erased = ((inverse * (beta * c.exp()).mT) @ k).split(sizes)
    updates = list(u.split(sizes))
    faded_keys = (k * (last - c).exp()).mT.split(sizes)
    fading = last.exp().split(sizes)

    state = (
        v.new_zeros(sizes[0], *v.shape[1:3], k.shape[-1], v.shape[-1]) if carried is None else carried.clone()
    )
    states = []
    for level, size in enumerate(sizes):
        state = state[:size]
        states.append(state)
        if erased:
            updates[level] = updates[level] - erased[level] @ state
        state = torch.addcmul(faded_keys[level] @ updates[level], state, fading[level])
        if carried is not None:
            carried[:size] = state
    return (q * c.exp()) @ torch.cat(states) + (q @ k.mT * decay) @ torch.cat(updates)

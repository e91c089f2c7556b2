"""The kernels of the chunked scan. `recurrent._scan_chunks` has the forward equations and their names.

With P = Q Kᵀ ⊙ D, R = beta (V - exp(c) K S) and U = (I + A)⁻¹ R, the backward pass of a chunk is

    dU = Pᵀ dY + exp(c₋ - c) K dS'        dR = (I + A)⁻ᵀ dU            dV = beta dR
    dS = exp(c₋) dS' + (exp(c) Q)ᵀ dY - (beta exp(c) K)ᵀ dR
    dP = dY Uᵀ                            dA = -dR Uᵀ

Only the first two lines have to follow a sequence. Without beta, U = R = V and A = 0.
Tensors that are kept by chunk are [chunks, heads, rows, columns].
"""

import triton
import triton.language as tl

from studio.engine.forward import sequences

CHUNK = tl.constexpr(sequences.CHUNK)
_DOUBLINGS = tl.constexpr(sequences.CHUNK.bit_length() - 1)


@triton.jit
def _tokens(bounds: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.load(bounds + chunk) + tl.arange(0, CHUNK)
    return tokens, tokens < tl.load(bounds + chunk + 1)


@triton.jit
def _rows(x: tl.tensor, starts: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + starts[:, None] + columns[None, :], inside[:, None], other=0.0)


@triton.jit
def _store_rows(
    x: tl.tensor, starts: tl.tensor, columns: tl.tensor, inside: tl.tensor, rows: tl.tensor
) -> None:
    tl.store(x + starts[:, None] + columns[None, :], rows, inside[:, None])


@triton.jit
def _matrix(number: tl.tensor, columns: tl.tensor, height: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """The places of some columns of one matrix among many."""
    return (number * height + tl.arange(0, height))[:, None] * width + columns[None, :]


@triton.jit
def _decay(c: tl.tensor) -> tl.tensor:
    order = tl.arange(0, CHUNK)
    return tl.where(order[:, None] >= order[None, :], tl.exp(tl.minimum(c[:, None] - c[None, :], 0.0)), 0.0)


@triton.jit
def invert(
    keys: tl.tensor,
    gates: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    bounds: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_width: tl.constexpr,
) -> None:
    """(I + A)⁻¹ for one chunk and head. Given the inverses X of the diagonal blocks, X - X B X has those of
    blocks twice the size, where B holds the parts of A that join them in pairs."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    tokens, inside = _tokens(bounds, chunk)
    key_rows = (tokens * key_heads + head // (heads // key_heads)) * key_width
    k = _rows(keys, key_rows, tl.arange(0, key_width), inside)
    c = tl.cumsum(tl.load(gates + tokens * heads + head, inside, other=0.0), 0)
    beta = tl.load(betas + tokens * heads + head, inside, other=0.0)
    row = tl.arange(0, CHUNK)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    a = tl.where(row > column, tl.dot(k, tl.trans(k)) * _decay(c) * beta[:, None], 0.0)
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -a, 0.0))
    for doubling in range(1, _DOUBLINGS):
        joining = tl.where((row ^ column) >> doubling == 1, a, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining), inverse)
    tl.store(inverses + _matrix(chunk * heads + head, tl.arange(0, CHUNK), CHUNK, CHUNK), inverse)


@triton.jit
def forward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    bounds: tl.tensor,
    first_chunks: tl.tensor,
    value_stride: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_width: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Follows one sequence, for `span` columns of one head. `out` gets Y, or with `states`, U."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    columns = tl.program_id(2) * span + tl.arange(0, span)
    state = tl.zeros((key_width, span), tl.float32)
    for chunk in range(tl.load(first_chunks + sequence), tl.load(first_chunks + sequence + 1)):
        tokens, inside = _tokens(bounds, chunk)
        key_rows = (tokens * key_heads + head // (heads // key_heads)) * key_width
        rows = (tokens * heads + head) * width
        k = _rows(keys, key_rows, tl.arange(0, key_width), inside)
        u = _rows(values, tokens * value_stride + head * width, columns, inside)
        g = tl.load(gates + tokens * heads + head, inside, other=0.0)
        c = tl.cumsum(g, 0)
        last = tl.sum(g)
        s = state.to(k.dtype)
        if betas is not None:
            beta = tl.load(betas + tokens * heads + head, inside, other=0.0)
            r = beta[:, None] * (u - tl.exp(c)[:, None] * tl.dot(k, s))
            inverse = tl.load(inverses + _matrix(chunk * heads + head, tl.arange(0, CHUNK), CHUNK, CHUNK))
            u = tl.dot(inverse, r.to(k.dtype)).to(k.dtype)
        if states is None:
            q = _rows(queries, key_rows, tl.arange(0, key_width), inside)
            p = tl.dot(q, tl.trans(k)) * _decay(c)
            _store_rows(
                out, rows, columns, inside, tl.exp(c)[:, None] * tl.dot(q, s) + tl.dot(p.to(k.dtype), u)
            )
        else:
            tl.store(states + _matrix(chunk * heads + head, columns, key_width, width), s)
            _store_rows(out, rows, columns, inside, u)
        state = state * tl.exp(last) + tl.dot(tl.trans(k), (u * tl.exp(last - c)[:, None]).to(k.dtype))


@triton.jit
def state_backward(
    queries: tl.tensor,
    keys: tl.tensor,
    gates: tl.tensor,
    betas: tl.tensor,
    inverses: tl.tensor,
    grads: tl.tensor,
    r_grads: tl.tensor,
    state_grads: tl.tensor,
    bounds: tl.tensor,
    first_chunks: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_width: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Follows one sequence backwards, and leaves each chunk's dR and dS'."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    columns = tl.program_id(2) * span + tl.arange(0, span)
    end = tl.load(first_chunks + sequence + 1)
    state_grad = tl.zeros((key_width, span), tl.float32)
    for done in range(end - tl.load(first_chunks + sequence)):
        chunk = end - 1 - done
        tokens, inside = _tokens(bounds, chunk)
        key_rows = (tokens * key_heads + head // (heads // key_heads)) * key_width
        rows = (tokens * heads + head) * width
        q = _rows(queries, key_rows, tl.arange(0, key_width), inside)
        k = _rows(keys, key_rows, tl.arange(0, key_width), inside)
        dy = _rows(grads, rows, columns, inside)
        g = tl.load(gates + tokens * heads + head, inside, other=0.0)
        c = tl.cumsum(g, 0)
        last = tl.sum(g)
        ds = state_grad.to(k.dtype)
        tl.store(state_grads + _matrix(chunk * heads + head, columns, key_width, width), ds)
        p = (tl.dot(q, tl.trans(k)) * _decay(c)).to(k.dtype)
        dr = tl.dot(tl.trans(p), dy) + tl.exp(last - c)[:, None] * tl.dot(k, ds)
        state_grad = state_grad * tl.exp(last) + tl.dot(tl.trans(q), (dy * tl.exp(c)[:, None]).to(k.dtype))
        if betas is not None:
            beta = tl.load(betas + tokens * heads + head, inside, other=0.0)
            inverse = tl.load(inverses + _matrix(chunk * heads + head, tl.arange(0, CHUNK), CHUNK, CHUNK))
            dr = tl.dot(tl.trans(inverse), dr.to(k.dtype))
            state_grad -= tl.dot(tl.trans(k), (dr * (beta * tl.exp(c))[:, None]).to(k.dtype))
        _store_rows(r_grads, rows, columns, inside, dr)


@triton.jit
def chunk_backward(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    betas: tl.tensor,
    updates: tl.tensor,
    states: tl.tensor,
    grads: tl.tensor,
    r_grads: tl.tensor,
    state_grads: tl.tensor,
    q_grads: tl.tensor,
    k_grads: tl.tensor,
    g_grads: tl.tensor,
    beta_grads: tl.tensor,
    bounds: tl.tensor,
    value_stride: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_width: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """dQ, dK, dg and dbeta of one chunk and head. dQ and dK are still to be summed over the heads that share them."""
    chunk = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    tokens, inside = _tokens(bounds, chunk)
    scalars = tokens * heads + head
    key_columns = tl.arange(0, key_width)
    columns = tl.arange(0, width)
    key_rows = (tokens * key_heads + head // (heads // key_heads)) * key_width
    state = _matrix(chunk * heads + head, columns, key_width, width)
    g = tl.load(gates + scalars, inside, other=0.0)
    c = tl.cumsum(g, 0)
    last = tl.sum(g)
    decay = _decay(c)
    q = _rows(queries, key_rows, key_columns, inside)
    k = _rows(keys, key_rows, key_columns, inside)
    u = _rows(updates, scalars * width, columns, inside)
    s = tl.load(states + state)

    # Through Y.
    dy = _rows(grads, scalars * width, columns, inside)
    dqk = tl.dot(dy, tl.trans(u)) * decay
    log_decay_grad = dqk * tl.dot(q, tl.trans(k))
    dq = tl.exp(c)[:, None] * tl.dot(dy, tl.trans(s))
    dc = tl.sum(dq * q, 1)
    _store_rows(q_grads, scalars * key_width, key_columns, inside, dq + tl.dot(dqk.to(k.dtype), k))

    # Through S'.
    ds = tl.load(state_grads + state)
    dk = tl.exp(last - c)[:, None] * tl.dot(u, tl.trans(ds))
    faded = tl.sum(dk * k, 1)
    dc -= faded
    last_grad = tl.sum(faded) + tl.exp(last) * tl.sum(s.to(tl.float32) * ds)
    dk += tl.dot(tl.trans(dqk.to(k.dtype)), q)

    # Through R and A.
    if betas is not None:
        beta = tl.load(betas + scalars, inside, other=0.0)
        dr = _rows(r_grads, scalars * width, columns, inside)
        v = _rows(values, tokens * value_stride + head * width, columns, inside)
        erased = tl.exp(c)[:, None] * tl.dot(dr, tl.trans(s))
        erased_sums = tl.sum(erased * k, 1)
        dk -= beta[:, None] * erased
        dc -= beta * erased_sums
        order = tl.arange(0, CHUNK)
        da = tl.where(order[:, None] > order[None, :], -tl.dot(dr, tl.trans(u)) * decay, 0.0)
        through_a = da * tl.dot(k, tl.trans(k))
        dbeta = tl.sum(dr.to(tl.float32) * v, 1) - erased_sums + tl.sum(through_a, 1)
        tl.store(beta_grads + scalars, dbeta, inside)
        log_decay_grad += beta[:, None] * through_a
        dkk = (beta[:, None] * da).to(k.dtype)
        dk += tl.dot(dkk, k) + tl.dot(tl.trans(dkk), k)
    _store_rows(k_grads, scalars * key_width, key_columns, inside, dk)

    # A token's g is a term of c for itself and for every later token.
    dc += tl.sum(log_decay_grad, 1) - tl.sum(log_decay_grad, 0)
    tl.store(g_grads + scalars, last_grad + tl.sum(dc) - tl.cumsum(dc, 0) + dc, inside)

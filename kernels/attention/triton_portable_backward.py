"""The arithmetic of cpu_backward.cpp, on a GPU. The tiles are free."""

import triton
import triton.language as tl

from bi_compile.kernels.attention.triton_portable import chains, dense_rows, exp_negative, scaled
from bi_compile.kernels.attention.triton_softmax import INF, kept
from bi_compile.kernels.matmul.k_loop import add_product


@triton.jit
def _lines(heads, exists, columns, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(heads[:, None] + columns, exists[:, None] & (columns < DIM), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["L", "S", "H", "threshold"])
def differentiate_portably(  # type: ignore[no-untyped-def]
    of_q, of_k, of_v, of_scores, gradient, lse, projections, q, k, v, mask, summary, seeds, threshold, scale, L, S, H,
    strides, of_summary, of_gradient,
    GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr, FOR_KEYS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program has ROWS queries of one head and passes over the keys, or FOR_KEYS the other way round."""
    tiles = tl.cdiv(S if FOR_KEYS else L, ROWS)
    pair, lanes = (tl.program_id(0) // tiles).to(tl.int64), tl.arange(0, ROWS)
    batch, head, own = pair // H, pair % H, tl.program_id(0) % tiles * ROWS + lanes
    k += batch * strides.k_batch + head // GROUP * strides.k_head
    v += batch * strides.v_batch + head // GROUP * strides.v_head
    gradient += batch * of_gradient[0] + head * of_gradient[1]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums, value_sums = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for block in range(0, L if FOR_KEYS else S, ROWS):
        position, at = (block + lanes, own) if FOR_KEYS else (own, block + lanes)
        rows = dense_rows(q, summary, batch, head, position, L, S, strides, of_summary, CAUSAL)
        place = pair * L + position
        row_lse = tl.load(lse + place, position < L, INF)
        queries, takes_part = rows.q, row_lse != INF
        if tl.max(takes_part & (rows.first <= tl.max(at)) & (rows.end > tl.min(at))):
            keys, values = k + at.to(tl.int64) * strides.k_key, v + at.to(tl.int64) * strides.v_key
            gradients = gradient + position.to(tl.int64) * of_gradient[2]
            products = chains(queries, takes_part, keys, at < S, DIM, DEPTH)
            scores, is_hidden = scaled(products, rows, mask, at, scale)
            is_hidden |= ~takes_part[:, None]
            weights = exp_negative(scores - row_lse[:, None])
            of_weights, keep = chains(gradients, takes_part, values, at < S, VALUE_DIM, DEPTH), 1.0
            if seeds is not None:
                keep = kept(tl.load(seeds + place, takes_part)[:, None], at[None, :], threshold).to(tl.float32)
            of_weights = of_weights * keep - tl.load(projections + place, takes_part)[:, None]
            shares = tl.where(is_hidden, 0.0, weights * of_weights)
            if FOR_KEYS:
                weights = tl.where(is_hidden, 0.0, weights * keep)
                sums = add_product(sums, shares.T, _lines(queries, takes_part, columns, DIM), "fma")
                value_sums = add_product(
                    value_sums, weights.T, _lines(gradients, takes_part, columns, VALUE_DIM), "fma"
                )
            else:  # a key that is not finite spoils the queries that see it through their scores, and no others
                lines = _lines(keys, at < S, columns, DIM)
                sums = add_product(sums, shares, tl.where(tl.abs(lines) < INF, lines, 0.0), "fma")
                if of_scores is not None:
                    inside = (position < L)[:, None] & (at < S)[None, :]
                    tl.store(of_scores + place[:, None] * S + at[None, :], shares + 0.0, inside)

    count = S if FOR_KEYS else L
    lines, exists = ((batch * count + own) * H + head)[:, None], (own < count)[:, None]
    tl.store((of_k if FOR_KEYS else of_q) + lines * DIM + columns, sums * scale + 0.0, exists & (columns < DIM))
    if FOR_KEYS:
        tl.store(of_v + lines * VALUE_DIM + columns, value_sums + 0.0, exists & (columns < VALUE_DIM))

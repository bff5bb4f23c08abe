"""The whole anchored product in one launch, for few outputs and a short K, as in the loop of a chunked scan.

Such a product takes as long as its chain of loads. Here a program reads all its terms at once to find the anchors.
"""

import triton
import triton.language as tl

from bi_compile.kernels.matmul.anchor_search import SCAN, lowest_bit
from bi_compile.kernels.matmul.k_loop import product_from
from bi_compile.kernels.matmul.triton_kernels import with_bias
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

SAFE = tl.constexpr(2.0**56)  # no sum of products of smaller factors overflows


@triton.jit
def _survey(lines, k_stride, exist, K, WORDS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A bit for each term that is not 0, as [lines, WORDS], and each line's end of such terms.

    That is past K for a line with a factor that is not safe.
    """
    k = tl.arange(0, WORDS * SCAN)[None, :]
    terms = tl.load(lines[:, None] + k.to(tl.int64) * k_stride, exist[:, None] & (k < K), 0.0)
    ends = tl.where(tl.abs(terms) < SAFE, tl.where(terms != 0, k + 1, 0), K + 1)
    return tl.sum(((terms != 0).to(tl.int32) << k % SCAN).reshape(lines.shape[0], WORDS, SCAN), 2), tl.max(ends, 1)


@triton.jit(do_not_specialize=["M"])
def multiply_from_anchors(  # type: ignore[no-untyped-def]
    out, a, b, bias, M, N, K, a_batch, a_m, a_k, b_batch, b_k, b_n, bias_batch, bias_m, bias_n,
    WORDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The order repeats after DEPTH terms. One pass serves the outputs whose groups fall alike, up to their last term.

    Unless all factors are known to be safe, the first pass is the plain product. Its NaNs stay as in `realign_outputs`.
    """
    across, down = tl.cdiv(N, COLUMNS), tl.cdiv(M, ROWS)
    batch = (tl.program_id(0) // (across * down)).to(tl.int64)
    m = (tl.program_id(0) // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    a, b = a + batch * a_batch, b + batch * b_batch
    if bias is not None:
        bias += batch * bias_batch
    let_next_start(EARLY)
    wait_for_operands(EARLY)

    anchors, row_ends, is_safe = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS,), tl.int32), K < 0
    is_late = (tl.load(a + m * a_m, m < M, 1.0) == 0)[:, None] | (tl.load(b + n * b_n, n < N, 1.0) == 0)[None, :]
    if tl.max(is_late.to(tl.int32)) > 0:
        of_rows, row_ends = _survey(a + m * a_m, a_k, m < M, K, WORDS)
        of_columns, column_ends = _survey(b + n * b_n, b_k, n < N, K, WORDS)
        both = of_rows[:, None, :] & of_columns[None, :, :]
        anchors = tl.min(tl.where(both == 0, K, tl.arange(0, WORDS)[None, None, :] * SCAN + lowest_bit(both)), 2)
        is_safe = tl.maximum(tl.max(row_ends), tl.max(column_ends)) <= K

    m, n = m[:, None], n[None, :]
    result = with_bias(tl.zeros((ROWS, COLUMNS), tl.float32), bias, bias_m, bias_n, m, n, M, N, False)
    shift, first = result, tl.where(is_safe, tl.min(anchors), 0)
    while first < K:
        active = (anchors < K) & ((anchors - first) % DEPTH == 0)
        end = tl.where(is_safe, tl.max(tl.where(active, row_ends[:, None], 0)), K)
        sums = product_from(a + m * a_m, b + n * b_n, a_k, b_k, m < M, n < N, first, end, None, DEPTH, PRECISION)
        sums += shift
        active |= (first == 0) & (sums != sums)
        result, anchors = tl.where(active, sums, result), tl.where(active, K, anchors)
        first = tl.min(anchors)
    tl.store(out + (batch * M + m) * N + n, result, (m < M) & (n < N))

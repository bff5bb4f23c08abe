"""out[m, n] = bias[m, n] + sum over k of a[m, k] * b[k, n]

Order:    one float32 accumulator per output (float64 for float64), k ascending, over one segment.
Rounding: once, to the output type, after the bias.
Free:     every field of Tile, but for the exceptions that schedule.py states.
"""

import triton
import triton.language as tl

from bi_compile.kernels.matmul.k_loop import add_product, k_loop, load_by_tma, product_in_parts, strided_product
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

GROUP = tl.constexpr(8)  # row tiles that run together, so that they share their columns of b in the L2 cache


@triton.jit
def tile_origin(tile, M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    per_group = GROUP * tl.cdiv(N, COLUMNS)
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(M, ROWS) - first, GROUP)
    return first + tile % per_group % height, tile % per_group // height


@triton.jit
def with_bias(acc, bias, bias_m, bias_n, m, n, M, N, ROW_BIAS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Adding 0 turns -0 into the +0 that a K padded with zeros would give."""
    if bias is None:
        acc += 0.0
    elif ROW_BIAS:
        acc += tl.load(bias + n * bias_n, n < N).to(acc.dtype) + 0.0
    else:
        acc += tl.load(bias + m * bias_m + n * bias_n, (m < M) & (n < N)).to(acc.dtype) + 0.0
    return acc


@triton.jit
def _one_tile(  # type: ignore[no-untyped-def]
    out, a, b, bias, tile, M, N, K, steps, a_m, a_k, b_k, b_n, bias_m, bias_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr, EARLY: tl.constexpr, ROW_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """SWAPPED computes the transpose, which puts a few rows on the tensor core's short side."""
    row_tile, column_tile = tile_origin(tile, M, N, ROWS, COLUMNS)
    let_next_start(EARLY)
    wait_for_operands(EARLY)
    m = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    m, n = (m[None, :], n[:, None]) if SWAPPED else (m[:, None], n[None, :])
    if PRECISION == "thirds" and DEPTH > 32:
        acc = product_in_parts(a + m * a_m, b + n * b_n, a_k, b_k, m < M, n < N, K, steps, DEPTH)
    else:
        acc = strided_product(a + m * a_m, b + n * b_n, a_k, b_k, m < M, n < N, K, steps, DEPTH, PRECISION, SWAPPED)
    acc = with_bias(acc, bias, bias_m, bias_n, m, n, M, N, ROW_BIAS)
    tl.store(out + m * N + n, acc, (m < M) & (n < N))


# `steps` is never a constant: of a loop that runs once, Triton would move the bias into the accumulator.
@triton.jit(do_not_specialize=["M", "steps"])
def pointer_matmul(  # type: ignore[no-untyped-def]
    out, a, b, bias, M, N, K, steps,
    a_batch, a_m, a_k, b_batch, b_k, b_n, bias_batch, bias_m, bias_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr, EARLY: tl.constexpr, ROW_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Batches of any strides."""
    tiles = tl.cdiv(M, ROWS) * tl.cdiv(N, COLUMNS)
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    if bias is not None:
        bias += batch * bias_batch
    _one_tile(
        out + batch * M * N, a + batch * a_batch, b + batch * b_batch, bias, tl.program_id(0) % tiles, M, N, K, steps,
        a_m, a_k, b_k, b_n, bias_m, bias_n, ROWS, COLUMNS, DEPTH, SWAPPED, EARLY, ROW_BIAS, PRECISION,
    )  # fmt: skip


_NUMBERS = "M N K steps a_batch a_m a_k b_batch b_k b_n bias_batch bias_m bias_n"
general_matmul = triton.jit(do_not_specialize=_NUMBERS.split())(pointer_matmul.fn)


@triton.jit(do_not_specialize=["M", "steps"])
def sibling_kernel(  # type: ignore[no-untyped-def]
    out, b, bias, N, out_2, b_2, bias_2, N_2, out_3, b_3, bias_3, N_3, a, M, K, steps, a_m, a_k, b_k, b_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr, EARLY: tl.constexpr, ROW_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One matrix times up to three that have the same strides. Their biases are dense vectors."""
    tile, row_tiles = tl.program_id(0), tl.cdiv(M, ROWS)
    second = row_tiles * tl.cdiv(N, COLUMNS)
    third = second + row_tiles * tl.cdiv(N_2, COLUMNS)
    out = tl.where(tile < second, out, tl.where(tile < third, out_2, out_3))
    b = tl.where(tile < second, b, tl.where(tile < third, b_2, b_3))
    if bias is not None:
        bias = tl.where(tile < second, bias, tl.where(tile < third, bias_2, bias_3))
    N = tl.where(tile < second, N, tl.where(tile < third, N_2, N_3))
    tile -= tl.where(tile < second, 0, tl.where(tile < third, second, third))
    _one_tile(
        out, a, b, bias, tile, M, N, K, steps, a_m, a_k, b_k, b_n, 0, 1,
        ROWS, COLUMNS, DEPTH, SWAPPED, EARLY, ROW_BIAS, PRECISION,
    )  # fmt: skip


@triton.jit(do_not_specialize=["M", "steps"])
def tma_matmul(  # type: ignore[no-untyped-def]
    out, a, b, bias, M, N, steps, bias_m, bias_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr, PERSISTENT: tl.constexpr,
    EARLY: tl.constexpr, ROW_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Aligned matrices, read by the tensor memory accelerator.

    A PERSISTENT program takes many tiles in turn, and stores through the accelerator too.
    """
    tiles = tl.cdiv(M, ROWS) * tl.cdiv(N, COLUMNS)
    wait_for_operands(EARLY)
    finished = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the store overlap the next loads
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row_tile, column_tile = tile_origin(tile, M, N, ROWS, COLUMNS)
        row, column = row_tile * ROWS, column_tile * COLUMNS
        acc = k_loop(
            tl.zeros((ROWS, COLUMNS), tl.float32), steps,
            load_by_tma, (a, row, 0 if A_TRANSPOSED else 1, A_TRANSPOSED), (),
            load_by_tma, (b, column, 1 if B_TRANSPOSED else 0, B_TRANSPOSED), (), PRECISION,
        )  # fmt: skip

        finished += tl.num_programs(0)
        row_tile, column_tile = tile_origin(finished, M, N, ROWS, COLUMNS)
        row, column = row_tile * ROWS, column_tile * COLUMNS
        m = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        n = (column + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
        acc = with_bias(acc, bias, bias_m, bias_n, m, n, M, N, ROW_BIAS)
        if PERSISTENT and COLUMNS > 128:  # half the buffer for the result leaves room for one more stage
            left, right = acc.to(out.dtype).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
            out.store([row, column], left)
            out.store([row, column + COLUMNS // 2], right)
        elif PERSISTENT:
            out.store([row, column], acc.to(out.dtype))
        else:
            tl.store(out + m * N + n, acc, (m < M) & (n < N))


@triton.jit
def _store(out, acc, bias, bias_m, bias_n, row, column, M, N, ROW_BIAS: tl.constexpr):  # type: ignore[no-untyped-def]
    m = (row + tl.arange(0, acc.shape[0])).to(tl.int64)[:, None]
    n = (column + tl.arange(0, acc.shape[1])).to(tl.int64)[None, :]
    tl.store(out + m * N + n, with_bias(acc, bias, bias_m, bias_n, m, n, M, N, ROW_BIAS), (m < M) & (n < N))


@triton.jit(do_not_specialize=["M", "steps"])
def two_part_matmul(  # type: ignore[no-untyped-def]
    out, a, b, b_rest, bias, M, N, steps, bias_m, bias_n,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    EARLY: tl.constexpr, ROW_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`tma_matmul` for COLUMNS that are no power of two. `b` has two thirds of them."""
    REST: tl.constexpr = COLUMNS // 3
    row_tile, column_tile = tile_origin(tl.program_id(0), M, N, ROWS, COLUMNS)
    row, column = row_tile * ROWS, column_tile * COLUMNS
    acc, rest = tl.zeros((ROWS, 2 * REST), tl.float32), tl.zeros((ROWS, REST), tl.float32)
    wait_for_operands(EARLY)
    for step in range(steps):
        left, _ = load_by_tma((a, row, 0 if A_TRANSPOSED else 1, A_TRANSPOSED), (), step)
        right, _ = load_by_tma((b, column, 1 if B_TRANSPOSED else 0, B_TRANSPOSED), (), step)
        last, _ = load_by_tma((b_rest, column + 2 * REST, 1 if B_TRANSPOSED else 0, B_TRANSPOSED), (), step)
        acc, rest = add_product(acc, left, right, PRECISION), add_product(rest, left, last, PRECISION)
    _store(out, acc, bias, bias_m, bias_n, row, column, M, N, ROW_BIAS)
    _store(out, rest, bias, bias_m, bias_n, row, column + 2 * REST, M, N, ROW_BIAS)

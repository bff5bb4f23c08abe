"""The kernels of op.py for any GPU and any layout.

Order:    as op.py states it. A product with decoded weights has the K loop of kernels/matmul/.
Free:     the tile, but a float32 product's is 32 deep, and an 8-bit one's has 64 rows or more and is PART deep.
"""

import triton
import triton.language as tl

from bi_compile.kernels.matmul.k_loop import k_loop, load_strided
from bi_compile.kernels.matmul.triton_kernels import with_bias
from bi_compile.kernels.matmul.triton_routes import chosen_matrix, group_of_tile
from bi_compile.kernels.quantized.triton_loaders import PART, hiding_origin, scales_at, weights_at


@triton.jit
def decode(  # type: ignore[no-untyped-def]
    w, K, SCHEME: tl.constexpr, IN_STEPS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    across, down = tl.cdiv(K, DEPTH), tl.cdiv(w.N, COLUMNS)
    matrix, tile = (tl.program_id(0) // (across * down)).to(tl.int64), tl.program_id(0) % (across * down)
    n, start = tile // across * COLUMNS + tl.arange(0, COLUMNS)[:, None], tile % across * DEPTH
    values = weights_at(w, matrix, n, start, K, SCHEME, DEPTH, w.out.dtype.element_ty if IN_STEPS else tl.float32)
    k = start + tl.arange(0, DEPTH)[None, :]
    tl.store(w.out + (matrix * w.N + n) * K + k, values, (n < w.N) & (k < K))


@triton.jit
def rows_of_tile(tile, routes, slots, M, matrices, ROUTE: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Its matrix, its first row, the end of its rows, and whether there is such a matrix."""
    if ROUTE == "grouped":
        matrix, row, end = group_of_tile(routes, slots, tile, M, matrices, ROWS)
        return tl.minimum(matrix, matrices - 1).to(tl.int64), row, end, (matrix < matrices) & (end > 0)
    elif ROUTE == "gather":
        matrix, exists = chosen_matrix(routes, tile, matrices)
        return matrix.to(tl.int64), tile, tile + 1, exists
    else:
        return tl.cast(0, tl.int64), tile * ROWS, M, tile >= 0


@triton.jit
def finished(acc, second_half, w, m, n, M, exists, ROUTE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Rows past the last group are 0, and those of a matrix that does not exist are NaN."""
    if ROUTE != "":
        acc = tl.where(exists, acc, 0.0 if ROUTE == "grouped" else float("nan"))
    acc = with_bias(acc, w.bias, 0, 1, m, n, M, w.N, True)
    return (acc if second_half is None else acc + second_half).to(w.out.dtype.element_ty)


@triton.jit
def row_scales_at(x_scales, m, part, M, K):  # type: ignore[no-untyped-def]
    part = tl.minimum(part, tl.cdiv(K, PART) - 1)
    return tl.load(x_scales.data + tl.minimum(m, M - 1).to(tl.int64) * x_scales.row + part * x_scales.column)


@triton.jit
def _load_weights(operand, start, _):  # type: ignore[no-untyped-def]
    w, matrix, n, K = operand[0], operand[1], operand[2], operand[3]
    tile = weights_at(w, matrix, n, start, K, operand[4], operand[5], operand[6])
    return hiding_origin(tile.to(operand[6])).T, start + operand[5]


@triton.jit
def _chain(w, x, pointers, matrix, n, start, end, K, SCHEME: tl.constexpr, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Over k from `start` to `end`, which is K or a whole number of steps further."""
    DEPTH: tl.constexpr = pointers.shape[1]
    acc, start = tl.zeros((pointers.shape[0], n.shape[0]), tl.float32), tl.cast(start, tl.int32)
    return k_loop(
        acc, tl.cdiv(end - start, DEPTH), load_strided, x, (pointers + start.to(tl.int64) * x[2], K - start),
        _load_weights, (w, matrix, n[:, None], K, SCHEME, DEPTH, pointers.dtype.element_ty), start, PRECISION,
    )  # fmt: skip


@triton.jit
def _in_8_bits(  # type: ignore[no-untyped-def]
    w, x, cursor, x_scales, matrix, m, n, M, K, steps, SCHEME: tl.constexpr, HAS_BLOCKS: tl.constexpr
):
    k = tl.arange(0, PART)[:, None]
    codes = w.codes.data + matrix * w.codes.matrix + n.to(tl.int64) * w.codes.row + k
    acc = tl.zeros((m.shape[0], n.shape[1]), tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32)
    for step in range(steps):
        a, cursor = load_strided(x, cursor, step)
        b = tl.load(codes + step * PART, (n < w.N) & (k < K - step * PART), 0.0)
        if acc.dtype == tl.int32:
            acc = tl.dot(a, b, acc, out_dtype=tl.int32)
        elif HAS_BLOCKS:
            own = tl.min(n) if SCHEME.height % n.shape[1] == 0 else n
            factors = row_scales_at(x_scales, m, step, M, K) * scales_at(w, matrix, own, step * PART, K, SCHEME)
            acc = tl.fma(tl.dot(a, b), factors, acc)
        else:
            acc += tl.dot(a, b)
    if not HAS_BLOCKS:
        acc = acc.to(tl.float32) * row_scales_at(x_scales, m, 0, M, K) * scales_at(w, matrix, n, 0, K, SCHEME)
    return acc


@triton.jit(do_not_specialize=["M", "matrices"])
def multiply(  # type: ignore[no-untyped-def]
    w, x, x_scales, routes, M, K, matrices,
    HALF: tl.constexpr, SCHEME: tl.constexpr, HAS_BLOCKS: tl.constexpr, ROUTE: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    tile, column = tl.program_id(0) // tl.cdiv(w.N, COLUMNS), tl.program_id(0) % tl.cdiv(w.N, COLUMNS) * COLUMNS
    matrix, row, end, exists = rows_of_tile(tile, routes, tl.arange(0, SLOTS), M, matrices, ROUTE, ROWS)
    m, n = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None], column + tl.arange(0, COLUMNS)
    k, depth = tl.arange(0, DEPTH)[None, :], tl.where(exists, K, 0)
    rows, pointers = (m < end, k, x.column), x.data + m * x.row + k.to(tl.int64) * x.column
    if x_scales is None:
        acc = _chain(w, rows, pointers, matrix, n, 0, depth if HALF is None else HALF, K, SCHEME, PRECISION)
    else:
        steps = tl.cdiv(depth, PART)
        acc = _in_8_bits(w, rows, (pointers, depth), x_scales, matrix, m, n[None, :], M, K, steps, SCHEME, HAS_BLOCKS)
    rest = None if HALF is None else _chain(w, rows, pointers, matrix, n, HALF, K, K, SCHEME, PRECISION)
    result = finished(acc, rest, w, m, n[None, :], M, exists, ROUTE)
    tl.store(w.out + m * w.N + n[None, :], result, (m < end) & (n < w.N)[None, :])

"""The loop over K of every product on a GPU, and the two usual ways to load its operands.

A loader is called as `load(operand, cursor, step)`. It returns that step's tile, and the cursor for the next step.
"""

import triton
import triton.language as tl

from bi_compile.kernels.matmul.thirds import six_products


@triton.jit
def add_product(acc, a, b, PRECISION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Triton's "ieee" product of float32 tiles is a chain of fused multiply-adds, as `require_chains` confirms."""
    if PRECISION == "thirds":
        return six_products(a, b) + acc
    elif PRECISION != "fma":
        return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    elif b.shape[0] == 1:
        a, b = tl.broadcast(a.to(tl.float32), b.to(tl.float32))
        return tl.fma(a, b, acc)
    else:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="ieee")


@triton.jit
def k_loop(  # type: ignore[no-untyped-def]
    acc, steps, load_a: tl.constexpr, a, a_cursor, load_b: tl.constexpr, b, b_cursor,
    PRECISION: tl.constexpr, SWAPPED: tl.constexpr = False,
):  # fmt: skip
    """acc + a @ b, or if SWAPPED acc + b @ a. One accumulator for each output, k ascending, never split."""
    for step in range(steps):
        a_tile, a_cursor = load_a(a, a_cursor, step)
        b_tile, b_cursor = load_b(b, b_cursor, step)
        acc = add_product(acc, b_tile, a_tile, PRECISION) if SWAPPED else add_product(acc, a_tile, b_tile, PRECISION)
    return acc


@triton.jit
def load_strided(operand, cursor, _):  # type: ignore[no-untyped-def]
    exists, k, k_stride = operand
    pointers, remaining = cursor
    tile = tl.load(pointers, exists & (k < remaining), 0.0)
    return tile, (pointers + k.numel * tl.cast(k_stride, tl.int64), remaining - k.numel)


@triton.jit
def strided_product(  # type: ignore[no-untyped-def]
    a, b, a_k, b_k, rows, columns, K, steps, DEPTH: tl.constexpr, PRECISION: tl.constexpr, SWAPPED: tl.constexpr = False
):
    """`a` points at rows and `b` at columns, of which the masks `rows` and `columns` say which exist."""
    dtype: tl.constexpr = tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32
    k = tl.arange(0, DEPTH)
    if SWAPPED:
        k_in_a, k_in_b, acc = k[:, None], k[None, :], tl.zeros((b.shape[0], a.shape[1]), dtype)
    else:
        k_in_a, k_in_b, acc = k[None, :], k[:, None], tl.zeros((a.shape[0], b.shape[1]), dtype)
    a, b = a + k_in_a.to(tl.int64) * a_k, b + k_in_b.to(tl.int64) * b_k
    remaining = K  # a variable, even where K is a constant
    return k_loop(
        acc, steps, load_strided, (rows, k_in_a, a_k), (a, remaining),
        load_strided, (columns, k_in_b, b_k), (b, remaining), PRECISION, SWAPPED,
    )  # fmt: skip


@triton.jit
def added_in_order(acc, parts):  # type: ignore[no-untyped-def]
    """Along the last axis of `parts`."""
    HALF: tl.constexpr = parts.shape[2] // 2
    if HALF == 1:
        first, second = parts.split()
        return acc + first + second
    else:
        first, second = parts.reshape(acc.shape[0], acc.shape[1], 2, HALF).permute(0, 1, 3, 2).split()
        return added_in_order(added_in_order(acc, first), second)


@triton.jit
def product_in_parts(a, b, a_k, b_k, rows, columns, K, steps, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """`strided_product` in bf16x6, which sums each 32 terms from 0 and only then adds them to the accumulator.

    So each warp takes 32 of a step's terms, and their sums are added in order. The tiles are loaded whole, since
    Triton 3.8 would lay out a tile of parts so that its rows collide in shared memory.
    """
    k_in_a, k_in_b, remaining = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None], K
    a_cursor, b_cursor = (a + k_in_a.to(tl.int64) * a_k, remaining), (b + k_in_b.to(tl.int64) * b_k, remaining)
    acc = tl.zeros((rows.shape[0], columns.shape[1]), tl.float32)
    for step in range(steps):
        a_tile, a_cursor = load_strided((rows, k_in_a, a_k), a_cursor, step)
        b_tile, b_cursor = load_strided((columns, k_in_b, b_k), b_cursor, step)
        a_parts = a_tile.reshape(acc.shape[0], DEPTH // 32, 32).permute(1, 0, 2)
        acc = added_in_order(acc, six_products(a_parts, b_tile.reshape(DEPTH // 32, 32, acc.shape[1])).permute(1, 2, 0))
    return acc


@triton.jit
def _chain_from(  # type: ignore[no-untyped-def]
    a, b, a_k, b_k, rows, columns, first, depth, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):
    a, b = a + tl.cast(first, tl.int64) * a_k, b + tl.cast(first, tl.int64) * b_k
    return strided_product(a, b, a_k, b_k, rows, columns, depth, tl.cdiv(depth, DEPTH), DEPTH, PRECISION) + 0.0


@triton.jit
def product_from(  # type: ignore[no-untyped-def]
    a, b, a_k, b_k, rows, columns, first, K, SEGMENT: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):
    """`strided_product` over k from `first` to K, in segments that start there. SEGMENT is None if one is enough."""
    if SEGMENT is None:
        acc = _chain_from(a, b, a_k, b_k, rows, columns, first, K - first, DEPTH, PRECISION)
    else:
        total = tl.zeros((a.shape[0], b.shape[1]), tl.float64)
        for start in range(first, K, SEGMENT):
            depth = tl.minimum(K - start, SEGMENT)
            total += _chain_from(a, b, a_k, b_k, rows, columns, start, depth, DEPTH, PRECISION).to(tl.float64)
        acc = total.to(tl.float32)
    return acc


@triton.jit
def load_by_tma(operand, cursor, step):  # type: ignore[no-untyped-def]
    """`operand` is a descriptor, the first line, the descriptor's axis of K, and whether to transpose the tile."""
    descriptor, line = operand[0], operand[1]
    k = step * descriptor.block_shape[operand[2]]
    tile = descriptor.load([line, k] if operand[2] == 1 else [k, line])
    return tile.T if operand[3] else tile, cursor

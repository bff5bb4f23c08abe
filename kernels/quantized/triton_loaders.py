"""Reads a tile of any quantized weight. The scales' loaders serve the Gluon kernels too."""

from collections import namedtuple

import triton
import triton.language as tl

from bi_compile.kernels.quantized import weight

# The kernels' forms of a layer and of a format. A Grid is a tensor of up to three dimensions, with its strides.
Grid = namedtuple("Grid", "data matrix row column")
Operand = namedtuple("Operand", "out bias N codes scales zeros table outer offset")
Scheme = namedtuple("Scheme", "bits levels middle is_high_first flip has_shifts is_tiled height group")

PART = tl.constexpr(weight.PART)
NESTED_GROUP = tl.constexpr(weight.NESTED_GROUP)
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _cell(grid, matrix, row, column):  # type: ignore[no-untyped-def]
    return grid.data + tl.cast(matrix, tl.int64) * grid.matrix + (row * grid.row + column * grid.column)


@triton.jit
def scales_at(w, matrix, n, k, K, SCHEME: tl.constexpr):  # type: ignore[no-untyped-def]
    """In float32. Places outside the weight repeat its edge."""
    row, column = tl.minimum(n, w.N - 1) // SCHEME.height, tl.minimum(k, K - 1) // SCHEME.group
    scale = tl.load(_cell(w.scales, matrix, row, column))
    if w.table is not None:
        outer = tl.load(w.outer + (row * tl.cdiv(K, SCHEME.group) + column) // NESTED_GROUP)
        scale = tl.load(w.table + scale.to(tl.int32)) * outer + tl.load(w.offset)
    elif scale.dtype == tl.uint8:
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def zeros_at(w, matrix, n, k, K, SCHEME: tl.constexpr):  # type: ignore[no-untyped-def]
    """The zero points or the shifts, in float32."""
    row, column = tl.minimum(n, w.N - 1) // SCHEME.height, tl.minimum(k, K - 1) // SCHEME.group
    if w.zeros.data.dtype.element_ty == tl.int32:
        COUNT: tl.constexpr = 32 // SCHEME.bits
        word = tl.load(_cell(w.zeros, matrix, row // COUNT, column))
        zero = (word >> row % COUNT * SCHEME.bits & (1 << SCHEME.bits) - 1) - (1 << SCHEME.bits - 1)
    else:
        zero = tl.load(_cell(w.zeros, matrix, row, column))
    return zero.to(tl.float32)


@triton.jit
def tiled_word(n, word, K):  # type: ignore[no-untyped-def]
    """Where a row's words lie: eight rows take turns, with 16 words each."""
    return (n // 8 * (K // PART) + word // 16).to(tl.int64) * 128 + n % 8 * 16 + word % 16


@triton.jit
def _codes(w, matrix, n, start, K, SCHEME: tl.constexpr, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    codes = w.codes.data + matrix * w.codes.matrix
    if SCHEME.is_tiled:  # a word has two pairs of each of two runs of 16 terms, and a pair lies 16 bits apart
        own = tl.arange(0, DEPTH // 8)[None, :]
        k = start + own // 4 * 32
        place = tiled_word(n, k // PART * 16 + own % 4 * 4 + k % PART // 32, K)
        words = tl.load(codes.to(tl.pointer_type(tl.int32)) + place, (n < w.N) & (k < K), 0)
        pairs = words.reshape(n.shape[0] * DEPTH // 32, 1, 4) >> 4 * tl.arange(0, 4)[None, :, None]
        return tl.join(pairs & 15, pairs >> 16 & 15).reshape(n.shape[0], DEPTH)
    else:
        place = start * SCHEME.bits // 8 + tl.arange(0, DEPTH * SCHEME.bits // 8)[None, :]
        tile = tl.load(codes + n.to(tl.int64) * w.codes.row + place, (n < w.N) & (place < K * SCHEME.bits // 8), 0.0)
        if SCHEME.bits == 4:
            low, high = tile.to(tl.int32) & 15, tile.to(tl.int32) >> 4
            tile = (tl.join(high, low) if SCHEME.is_high_first else tl.join(low, high)).reshape(n.shape[0], DEPTH)
        return tile


@triton.jit
def level_of(codes, SCHEME: tl.constexpr):  # type: ignore[no-untyped-def]
    """For a few codes."""
    levels = codes * 0.0
    for code in tl.static_range(16):
        levels = tl.where(codes == code, SCHEME.levels[code], levels)
    return levels


@triton.constexpr_function
def span_of(group, depth):  # type: ignore[no-untyped-def]
    """The longest aligned run of terms that is sure to have one scale."""
    return min(group & -group, depth)


@triton.jit
def weights_at(  # type: ignore[no-untyped-def]
    w, matrix, n, start, K, SCHEME: tl.constexpr, DEPTH: tl.constexpr, STEPS_IN: tl.constexpr
):
    """[n, start : start + DEPTH] in float32, before its last rounding. Those of 4 bits are rounded in each step."""
    SPAN: tl.constexpr = span_of(SCHEME.group, DEPTH)
    STEP: tl.constexpr = STEPS_IN if SCHEME.bits == 4 else tl.float32
    codes, k = _codes(w, matrix, n, start, K, SCHEME, DEPTH), start + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]
    if SCHEME.levels is None:
        values = (codes ^ SCHEME.flip if SCHEME.flip else codes).to(tl.float32) - SCHEME.middle
    else:
        table = level_of(tl.arange(0, 16), SCHEME).to(STEP).to(tl.float32)
        values = tl.gather(table, codes.reshape(codes.numel), 0)
    values = values.reshape(n.shape[0], DEPTH // SPAN, SPAN)
    if w.zeros is not None and not SCHEME.has_shifts:
        values -= zeros_at(w, matrix, n, k, K, SCHEME)[:, :, None]
    values *= scales_at(w, matrix, n, k, K, SCHEME).to(STEP).to(tl.float32)[:, :, None]
    if w.zeros is not None and SCHEME.has_shifts:
        shifts = zeros_at(w, matrix, n, k, K, SCHEME).to(STEP).to(tl.float32)
        values = values.to(STEP).to(tl.float32) + shifts[:, :, None]
    return values.reshape(n.shape[0], DEPTH)


@triton.jit
def hiding_origin(tile):  # type: ignore[no-untyped-def]
    """Triton would regroup a product's terms to suit the narrow load behind this tile."""
    if not IS_INTERPRETED:
        tile = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 32 // tile.dtype.primitive_bitwidth
        )
    return tile

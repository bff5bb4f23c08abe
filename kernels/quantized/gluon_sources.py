"""Brings the operands of gluon_stream.py into shared memory.

The tensor memory accelerator copies a stage at one instruction. Without it, each thread copies pieces of some lines.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bi_compile.kernels.quantized.triton_loaders import PART, tiled_word
from bi_compile.kernels.runtime.gluon import blocks, load_block, load_lines, reinterpret

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
MOST_HELD = gl.constexpr(32)  # scales that a thread works out at one time

# `offsets` are those of the first step, and `stride` leads to the next. A line is read at `places`, which move on by
# `leap`, up to its place in `ends`. `parts` is the memory of `stages` once more, with an entry for each part.
Source = namedtuple("Source", "start offsets stride places leap ends stages parts")
# `descriptor` has the dimensions [pieces of K, groups of lines, halves, lines in a group, terms in a piece].
Blocks = namedtuple("Blocks", "descriptor group stages parts")


@gluon.jit
def weight_line(line, HALF: gl.constexpr):  # type: ignore[no-untyped-def]
    """Its column in the tile, and its first k. Lines that are eight apart lie in the same threads."""
    if HALF is None:
        return line, line * 0
    else:
        return line // 16 * 8 + line % 8, line // 8 % 2 * HALF


@gluon.jit
def _grid(LINES: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Each thread copies 16 bytes at a time."""
    OWN: gl.constexpr = 128 // DTYPE.primitive_bitwidth
    ACROSS: gl.constexpr = min(WIDTH // OWN, 32)
    DOWN: gl.constexpr = min(LINES * ACROSS // 32, gl.num_warps())
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, OWN], [32 // ACROSS, ACROSS], [DOWN, gl.num_warps() // DOWN], [1, 0])
    lines, places = gl.arange(0, LINES, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    return lines[:, None], places[None, :]


@gluon.jit
def _source(  # type: ignore[no-untyped-def]
    start, offsets, stride, places, exists, first, K: gl.constexpr, HALF: gl.constexpr, LEAP: gl.constexpr,
    PARTS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = start.dtype.element_ty
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    WIDTH: gl.constexpr = offsets.shape[1] // PARTS
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS)
    stages = gl.allocate_shared_memory(DTYPE, [STAGES, offsets.shape[0], PARTS * WIDTH], LAYOUT)
    parts = reinterpret(stages, DTYPE, [STAGES * PARTS, offsets.shape[0], WIDTH], LAYOUT)
    ends = gl.where(exists, gl.minimum(K - first, K if HALF is None or LEAP == 2 else HALF) // (PART // WIDTH), 0)
    offsets = gl.max_contiguous(gl.multiple_of(offsets, [1, 128 // BITS]), [1, 16])
    ends = gl.multiple_of(ends, [128 // BITS] * 2)
    return Source(gl.multiple_of(start, 16), offsets, LEAP * stride, places, LEAP * PARTS * WIDTH, ends, stages, parts)


@gluon.jit
def weight_source(  # type: ignore[no-untyped-def]
    w, matrix, column, K: gl.constexpr, HALF: gl.constexpr, LEAP: gl.constexpr, SCHEME: gl.constexpr,
    DTYPE: gl.constexpr, LINES: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    TERMS: gl.constexpr = DTYPE.primitive_bitwidth // SCHEME.bits
    lines, places = _grid(LINES, PARTS * PART // TERMS, DTYPE)
    n, first = weight_line(lines, HALF)
    if SCHEME.is_tiled:
        offsets, stride = tiled_word(n, first // TERMS + places, K).to(gl.int32), 8 * places.shape[1]
    else:
        offsets, stride = n * (K // TERMS) + first // TERMS + places, places.shape[1]
    start = (w.codes.data + matrix * w.codes.matrix).to(gl.pointer_type(DTYPE)) + column.to(gl.int64) * (K // TERMS)
    return _source(start, offsets, stride, places, n < w.N - column, first, K, HALF, LEAP, PARTS, STAGES)


@gluon.jit
def row_source(  # type: ignore[no-untyped-def]
    x, row, end, K: gl.constexpr, HALF: gl.constexpr, LEAP: gl.constexpr,
    LINES: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    lines, places = _grid(LINES, PARTS * PART, x.dtype.element_ty)
    m, first = (lines, lines * 0) if HALF is None else (lines // 2, lines % 2 * HALF)
    start, offsets = x + row.to(gl.int64) * K, m * K + first + places
    return _source(start, offsets, PARTS * PART, places, m < end - row, first, K, HALF, LEAP, PARTS, STAGES)


@gluon.jit
def block_source(  # type: ignore[no-untyped-def]
    descriptor, first, DTYPE: gl.constexpr, LINES: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr
):
    """From the column or the row `first` on."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    SIZE: gl.constexpr = descriptor.block_type.nbytes // (LINES * PARTS)
    stages = blocks(STAGES, descriptor)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(SIZE, 128), BITS)
    parts = reinterpret(stages, DTYPE, [STAGES * PARTS, LINES, SIZE * 8 // BITS], LAYOUT)
    return Blocks(descriptor, (first // descriptor.block_shape[3]).to(gl.int32), stages, parts)


@gluon.jit
def fetch(source, filled, step, stage, STEPS: gl.constexpr):  # type: ignore[no-untyped-def]
    """What lies past a line's end becomes 0. `filled` has a barrier for each stage of Blocks, and is else None."""
    if filled is None:
        pointers = source.start + step * source.stride + source.offsets
        wanted = step * source.leap + source.places < source.ends
        load_lines(source.stages.index(stage), pointers, wanted, cache_modifier=".cg")
    else:
        corner = [step * source.descriptor.block_shape[0], source.group, 0, 0, 0]
        load_block(source.descriptor, corner, filled.index(stage), source.stages.index(stage), step < STEPS)


@gluon.constexpr_function
def _parts_at_once(parts, most):  # type: ignore[no-untyped-def]
    return min(1 << (parts - 1).bit_length(), max(most, 1))


@gluon.jit
def staged(  # type: ignore[no-untyped-def]
    value_at: gl.constexpr, operands, PARTS: gl.constexpr, LINES: gl.constexpr, SPAN: gl.constexpr, DTYPE: gl.constexpr
):
    """value_at(line, k, *operands) for each SPAN terms, as [PARTS or more, LINES, PART / SPAN]."""
    GROUPS: gl.constexpr = PART // SPAN
    COUNT: gl.constexpr = _parts_at_once(PARTS, MOST_HELD * 32 * gl.num_warps() // (LINES * GROUPS))
    PIECES: gl.constexpr = (PARTS + COUNT - 1) // COUNT
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, GROUPS], [4, 8, 1], [1, gl.num_warps(), 1], [2, 0, 1])
    room = gl.allocate_shared_memory(DTYPE, [PIECES, COUNT * LINES, GROUPS], PLAIN)
    part = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    line = gl.arange(0, LINES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    group = gl.arange(0, GROUPS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    for piece in gl.static_range(PIECES):
        values = value_at(line, (piece * COUNT + part) * PART + group * SPAN, *operands)
        room.index(piece).store(values.to(DTYPE).reshape([COUNT * LINES, GROUPS]))
    return reinterpret(room, DTYPE, [PIECES * COUNT, LINES, GROUPS], PLAIN)

"""`multiply` with the same arithmetic, for up to three layers and few rows, scheduled by hand.

A program copies its columns' codes into shared memory some steps ahead, and works out all their scales at its start.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from bi_compile.kernels.quantized.gluon_loaders import counting_from, decoded, new_table
from bi_compile.kernels.quantized.triton_kernels import finished, row_scales_at, rows_of_tile
from bi_compile.kernels.quantized.triton_loaders import PART, scales_at, span_of, tiled_word, zeros_at
from bi_compile.kernels.runtime.gluon import thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

TALL = gl.constexpr(64)  # the columns of one of Hopper's instructions
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))

# The offsets are those of the first step. `parts` is the memory of `stages` once more, with an entry for each part.
Source = namedtuple("Source", "start offsets exists places stages parts")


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
def _source(start, offsets, exists, places, PARTS: gl.constexpr, STAGES: gl.constexpr):  # type: ignore[no-untyped-def]
    DTYPE: gl.constexpr = start.dtype.element_ty
    WIDTH: gl.constexpr = offsets.shape[1] // PARTS
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * DTYPE.primitive_bitwidth // 8, 128), DTYPE.primitive_bitwidth)
    stages = gl.allocate_shared_memory(DTYPE, [STAGES, offsets.shape[0], PARTS * WIDTH], LAYOUT)
    parts = stages._reinterpret(DTYPE, [STAGES * PARTS, offsets.shape[0], WIDTH], LAYOUT)
    return Source(start, offsets, exists, places, stages, parts)


@gluon.jit
def _fetch(source, step, stage, K: gl.constexpr, SPACING: gl.constexpr = 1):  # type: ignore[no-untyped-def]
    WIDTH: gl.constexpr = source.stages.shape[2]
    LENGTH: gl.constexpr = K * source.parts.shape[2] // PART
    wanted = source.exists & (step * WIDTH + (source.places if LENGTH % WIDTH else 0) < LENGTH)
    pointers = source.start + step * (WIDTH * SPACING) + source.offsets
    async_copy.async_copy_global_to_shared(source.stages.index(stage), pointers, wanted, cache_modifier=".cg")


@gluon.jit
def _weight_source(  # type: ignore[no-untyped-def]
    w, matrix, column, K: gl.constexpr, SCHEME: gl.constexpr, AS_WORDS: gl.constexpr,
    COLUMNS: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = gl.int32 if AS_WORDS else w.codes.data.dtype.element_ty
    TERMS: gl.constexpr = DTYPE.primitive_bitwidth // SCHEME.bits
    n, places = _grid(COLUMNS, PARTS * PART // TERMS, DTYPE)
    offsets = tiled_word(n, places, K).to(gl.int32) if SCHEME.is_tiled else n * (K // TERMS) + places
    start = (w.codes.data + matrix * w.codes.matrix).to(gl.pointer_type(DTYPE)) + column.to(gl.int64) * (K // TERMS)
    offsets = gl.max_contiguous(gl.multiple_of(offsets, [1, 128 // DTYPE.primitive_bitwidth]), [1, 16])
    return _source(gl.multiple_of(start, 16), offsets, n < w.N - column, places, PARTS, STAGES)


@gluon.constexpr_function
def _pieces(parts, lines, warps):  # type: ignore[no-untyped-def]
    """How many parts' scales are worked out at one time, and in how many such pieces."""
    count = min(1 << (parts - 1).bit_length(), max(32 * 32 * warps // lines, 1))
    return count, -(-parts // count)


@gluon.jit
def _staged(  # type: ignore[no-untyped-def]
    value_at: gl.constexpr, operands, first, PARTS: gl.constexpr, LINES: gl.constexpr, SPAN: gl.constexpr, DTYPE: gl.constexpr
):
    """value_at(operands, line, k) in shared memory, as [PARTS, LINES, PART / SPAN]."""
    GROUPS: gl.constexpr = PART // SPAN
    COUNT: gl.constexpr = _pieces(PARTS, LINES * GROUPS, gl.num_warps())[0]
    PIECES: gl.constexpr = _pieces(PARTS, LINES * GROUPS, gl.num_warps())[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, GROUPS], [4, 8, 1], [1, gl.num_warps(), 1], [2, 0, 1])
    room = gl.allocate_shared_memory(DTYPE, [PIECES, COUNT * LINES, GROUPS], PLAIN)
    part = gl.arange(0, COUNT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    line = gl.arange(0, LINES, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    group = gl.arange(0, GROUPS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    for piece in gl.static_range(PIECES):
        values = value_at(operands, first + line, (piece * COUNT + part) * PART + group * SPAN)
        room.index(piece).store(values.to(DTYPE).reshape([COUNT * LINES, GROUPS]))
    return room._reinterpret(DTYPE, [PIECES * COUNT, LINES, GROUPS], PLAIN)


@gluon.jit
def _scale(operands, n, k):  # type: ignore[no-untyped-def]
    return scales_at(operands[0], operands[1], n, k, operands[2], operands[3])


@gluon.jit
def _zero(operands, n, k):  # type: ignore[no-untyped-def]
    """In the form that `decoded` takes."""
    zero = zeros_at(operands[0], operands[1], n, k, operands[2], operands[3])
    if operands[3].bits == 4 and not operands[3].is_tiled:
        zero = -(zero + (counting_from(operands[4]) + operands[3].middle))
    return zero


@gluon.jit
def _both_scales(operands, m, k):  # type: ignore[no-untyped-def]
    return row_scales_at(operands[0], m, k // PART, operands[1], operands[3][2]) * _scale(operands[3], operands[2], k)


@gluon.jit
def _as_tall(weights, OPERAND: gl.constexpr):  # type: ignore[no-untyped-def]
    """Of half an instruction's columns, each warp has eight, and eight more that are 0."""
    if weights.shape[0] < TALL:
        weights = gl.join(weights, gl.full(weights.shape, 0, weights.dtype, weights.type.layout))
        weights = weights.reshape([4, 8, PART, 2]).permute(0, 3, 1, 2).reshape([TALL, PART])
    return gl.convert_layout(weights, OPERAND)


@gluon.constexpr_function
def _half_of_8_bits():  # type: ignore[no-untyped-def]
    registers, lanes = [[0, 1], [0, 2], [0, 16], [0, 32], [0, 64]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [TALL.value // 2, PART.value])


@gluon.jit
def _step_in_8_bits(acc, weights, rows, factors, step, stage, PARTS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Each part has sums of its own, so the tensor cores need not wait for the additions."""
    sums = ()
    for part in gl.static_range(PARTS):
        left, right = weights.index(stage * PARTS + part), rows.index(stage * PARTS + part).permute((1, 0))
        if left.shape[0] < TALL:
            left = _as_tall(left.load(_half_of_8_bits()), gl.DotOperandLayout(0, acc.type.layout, 4))
        sums += (hopper.warpgroup_mma(left, right, gl.zeros_like(acc), use_acc=False, is_async=True),)
    for part in gl.static_range(PARTS):
        own = hopper.warpgroup_mma_wait(PARTS - 1 - part, [sums[part]])
        if factors is None:
            acc += own
        else:
            line = factors.index(step * PARTS + part).permute((1, 0))
            acc = gl.fma(own, line.load(acc.type.layout), acc)
    return acc


@gluon.jit
def _fragments(weights, rows, scales, zeros, step, stage, zero, table, SCHEME: gl.constexpr, CODES: gl.constexpr, SUMS: gl.constexpr, SCALED: gl.constexpr, SWAP: gl.constexpr, K: gl.constexpr):
    STAGES: gl.constexpr = rows.stages.shape[0]
    PARTS: gl.constexpr = rows.parts.shape[0] // STAGES
    async_copy.wait_group(STAGES - 1)
    thread_barrier()
    held = ()
    for part in gl.static_range(PARTS):
        place, scaled = stage * PARTS + part, step * PARTS + part if SCALED > 1 else 0
        own_zeros = None if zeros is None else zeros.index(scaled)
        left = decoded(weights.parts.index(place), scales.index(scaled), own_zeros, SCHEME, CODES, rows.parts.dtype, 16 if SWAP else 8, zero, table)
        if SWAP:
            held += ((gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2)), rows.parts.index(place).permute((1, 0)).load(gl.DotOperandLayout(1, SUMS, 2))),)
        else:
            held += ((rows.parts.index(place).load(gl.DotOperandLayout(0, SUMS, 2)), gl.convert_layout(left.permute(1, 0), gl.DotOperandLayout(1, SUMS, 2))),)
    thread_barrier()
    _fetch(weights, step + STAGES, stage, K, 8 if SCHEME.is_tiled else 1)
    _fetch(rows, step + STAGES, stage, K)
    async_copy.commit_group()
    return held


@gluon.jit(do_not_specialize=["M", "matrices", "settled"])
def stream(  # type: ignore[no-untyped-def]
    w, second, third, x, x_scales, routes, M, matrices, settled,
    K: gl.constexpr, SCHEME: gl.constexpr, HAS_BLOCKS: gl.constexpr, ROUTE: gl.constexpr, SLOTS: gl.constexpr,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, PARTS: gl.constexpr, STAGES: gl.constexpr, IS_TALL: gl.constexpr,
    EARLY: gl.constexpr, SWAP: gl.constexpr, LUT: gl.constexpr, AHEAD: gl.constexpr,
):  # fmt: skip
    """If IS_TALL, the weights are the left operand of Hopper's instruction, and else the right one of Ampere's.

    If `settled`, no kernel that is still running writes to a weight. It is then read while those kernels end.
    """
    DTYPE: gl.constexpr = x.data.dtype.element_ty
    CODES: gl.constexpr = w.codes.data.dtype.element_ty
    STEPS: gl.constexpr = (K + PARTS * PART - 1) // (PARTS * PART)
    WARPS: gl.constexpr = gl.num_warps()
    PER_WARP: gl.constexpr = 16 if SWAP or (IS_TALL and COLUMNS >= TALL) else 8
    let_next_start(EARLY)
    tile, w = gl.program_id(1), w  # which gives its constants the types that they have in the branch
    for later in gl.static_range(2):
        if tile >= gl.cdiv(w.N, COLUMNS):
            tile -= gl.cdiv(w.N, COLUMNS)
            w = third if later else second
    if settled == 0:
        wait_for_operands(EARLY)
    slots = gl.arange(0, SLOTS, gl.BlockedLayout([(SLOTS + 31) // 32], [32], [WARPS], [0]))
    matrix, row, end, exists = rows_of_tile(gl.program_id(0), routes, slots, M, matrices, ROUTE, ROWS)
    if row >= end:
        return

    column = tile * COLUMNS
    weights = _weight_source(w, matrix, column, K, SCHEME, x_scales is None, COLUMNS, PARTS, STAGES)
    SPACING: gl.constexpr = 8 if SCHEME.is_tiled else 1
    for early in gl.static_range(STAGES):
        _fetch(weights, early, early, K, SPACING)
    if x_scales is None:
        SCALED: gl.constexpr = STEPS * PARTS if SCHEME.group < K else 1
        SPAN: gl.constexpr = span_of(SCHEME.group, PART)
        HELD: gl.constexpr = DTYPE if SCHEME.bits == 4 else gl.float32
        scales = _staged(_scale, (w, matrix, K, SCHEME), column, SCALED, COLUMNS, SPAN, HELD)
        zeros = None if w.zeros is None else _staged(_zero, (w, matrix, K, SCHEME, DTYPE), column, SCALED, COLUMNS, SPAN, HELD)

    table = new_table(SCHEME, DTYPE) if LUT else None
    wait_for_operands(EARLY)
    lines, places = _grid(ROWS, PARTS * PART, DTYPE)
    rows = _source(x.data + row.to(gl.int64) * K, lines * K + places, lines < end - row, places, PARTS, STAGES)
    for early in gl.static_range(STAGES):
        _fetch(rows, early, early, K)
        async_copy.commit_group()

    if IS_TALL:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, ROWS, 256 // DTYPE.primitive_bitwidth])
        HIGH: gl.constexpr = max(COLUMNS, TALL)
        own = gl.arange(0, HIGH, gl.SliceLayout(1, SUMS))[:, None]
        n = column + own if COLUMNS >= TALL else gl.where(own % 16 < 8, column + own // 16 * 8 + own % 8, w.N)
        m = (row + gl.arange(0, ROWS, gl.SliceLayout(0, SUMS))[None, :]).to(gl.int64)
        acc = gl.full((HIGH, ROWS), 0, gl.int32 if DTYPE == gl.int8 else gl.float32, SUMS)
    elif SWAP:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
        n = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, SUMS))[:, None]
        m = (row + gl.arange(0, ROWS, gl.SliceLayout(0, SUMS))[None, :]).to(gl.int64)
        acc = gl.full((COLUMNS, ROWS), 0, gl.float32, SUMS)
    else:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, WARPS], [16, 8])
        n = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))[None, :]
        m = (row + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))[:, None]).to(gl.int64)
        acc = gl.full((ROWS, COLUMNS), 0, gl.float32, SUMS)
    if x_scales is not None and not HAS_BLOCKS:
        of_rows, of_columns = row_scales_at(x_scales, m, 0, M, K), scales_at(w, matrix, n, 0, K, SCHEME)
    factors = _staged(_both_scales, (x_scales, M, column, (w, matrix, K, SCHEME)), row, STEPS * PARTS, ROWS, PART, gl.float32) if HAS_BLOCKS else None

    if AHEAD:
        held = _fragments(weights, rows, scales, zeros, 0, 0, M >> 31, table, SCHEME, CODES, SUMS, SCALED, SWAP, K)
        stage = 1
        for step in range(1, STEPS):
            for part in gl.static_range(PARTS):
                acc = ampere.mma_v2(held[part][0], held[part][1], acc)
            held = _fragments(weights, rows, scales, zeros, step, stage, M >> 31, table, SCHEME, CODES, SUMS, SCALED, SWAP, K)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        for part2 in gl.static_range(PARTS):
            acc = ampere.mma_v2(held[part2][0], held[part2][1], acc)
    stage = 0
    for step in range(0 if AHEAD else STEPS):
        async_copy.wait_group(STAGES - 1)
        thread_barrier()
        if x_scales is not None:
            acc = _step_in_8_bits(acc, weights.parts, rows.parts, factors, step, stage, PARTS)
        else:
            pending = hopper.warpgroup_mma_init(acc) if IS_TALL else acc
            for part in gl.static_range(PARTS):
                place, scaled = stage * PARTS + part, step * PARTS + part if SCALED > 1 else 0
                own_zeros = None if zeros is None else zeros.index(scaled)
                left = decoded(weights.parts.index(place), scales.index(scaled), own_zeros, SCHEME, CODES, DTYPE, PER_WARP, M >> 31, table)
                if IS_TALL:
                    left = _as_tall(left, gl.DotOperandLayout(0, SUMS, 2))
                    pending = hopper.warpgroup_mma(left, rows.parts.index(place).permute((1, 0)), pending, is_async=True)
                elif SWAP:
                    right = rows.parts.index(place).permute((1, 0)).load(gl.DotOperandLayout(1, SUMS, 2))
                    pending = ampere.mma_v2(gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2)), right, pending)
                else:
                    right = gl.convert_layout(left.permute(1, 0), gl.DotOperandLayout(1, SUMS, 2))
                    pending = ampere.mma_v2(rows.parts.index(place).load(gl.DotOperandLayout(0, SUMS, 2)), right, pending)
            acc = hopper.warpgroup_mma_wait(0, [pending]) if IS_TALL else pending
        thread_barrier()
        _fetch(weights, step + STAGES, stage, K, SPACING)
        _fetch(rows, step + STAGES, stage, K)
        async_copy.commit_group()
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    async_copy.wait_group(0)
    total = acc.to(gl.float32) * of_rows * of_columns if x_scales is not None and not HAS_BLOCKS else acc
    gl.store(w.out + m * w.N + n, finished(total, w, m, n, M, exists, ROUTE), (m < end) & (n < w.N))

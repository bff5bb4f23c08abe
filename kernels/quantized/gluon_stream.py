"""`multiply` with the same arithmetic, for up to three layers and few rows, scheduled by hand.

The weights stand on the long side of the tensor cores' instruction. A program copies its columns' codes into shared
memory some steps ahead, and works out all their scales at its start.

With few rows, the halves of K run side by side: each column and each row is then two lines, with one half each. Of the
four sums that a column and a row so get, the two of different halves are dropped. With many rows, they run in turn.
With rows in 8 bits, each part has a sum of its own. The two lines of a column or a row then take alternate steps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from bi_compile.kernels.quantized.gluon_decoders import decoded, held_zero, new_table
from bi_compile.kernels.quantized.gluon_sources import (
    block_source,
    fetch,
    row_source,
    staged,
    weight_line,
    weight_source,
)
from bi_compile.kernels.quantized.triton_kernels import finished, row_scales_at, rows_of_tile
from bi_compile.kernels.quantized.triton_loaders import PART, scales_at, span_of, zeros_at
from bi_compile.kernels.runtime.gluon import thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands


@gluon.jit
def _scale(line, k, w, matrix, column, K: gl.constexpr, HALF: gl.constexpr, SCHEME: gl.constexpr):  # type: ignore[no-untyped-def]
    n, start = weight_line(line, HALF)
    return scales_at(w, matrix, column + n, start + k, K, SCHEME)


@gluon.jit
def _zero(  # type: ignore[no-untyped-def]
    line, k, w, matrix, column, K: gl.constexpr, HALF: gl.constexpr, SCHEME: gl.constexpr, DTYPE: gl.constexpr
):
    n, start = weight_line(line, HALF)
    return held_zero(zeros_at(w, matrix, column + n, start + k, K, SCHEME), SCHEME, DTYPE)


@gluon.jit
def _both_scales(line, k, w, matrix, column, x_scales, row, M, K: gl.constexpr, SCHEME: gl.constexpr):  # type: ignore[no-untyped-def]
    """The zeros past K must not meet an infinity."""
    both = row_scales_at(x_scales, row + line, k // PART, M, K) * scales_at(w, matrix, column, k, K, SCHEME)
    return gl.where(k < K, both, 0.0)


@gluon.jit
def _with_part(acc, own, factors, part):  # type: ignore[no-untyped-def]
    if factors is None:
        return acc + own
    else:
        return gl.fma(own, factors.index(part).permute((1, 0)).load(acc.type.layout), acc)


@gluon.jit
def _step_in_8_bits(acc, blank, weights, rows, factors, step, stage, PARTS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Each part has sums of its own, so the tensor cores need not wait for the additions."""
    LINES: gl.constexpr = blank.shape[0] // acc.shape[0]
    sums, later = (), ()  # type: tuple, tuple
    for part in gl.static_range(PARTS):
        left, right = weights.index(stage * PARTS + part), rows.index(stage * PARTS + part).permute((1, 0))
        sums += (hopper.warpgroup_mma(left, right, blank, use_acc=False, is_async=True),)
    for part in gl.static_range(PARTS):
        own = hopper.warpgroup_mma_wait(PARTS - 1 - part, [sums[part]])
        if LINES == 2:
            own, second = _halves(own)
            later += (second,)
        acc = _with_part(acc, own, factors, step * LINES * PARTS + part)
    for part in gl.static_range(len(later)):
        acc = _with_part(acc, later[part], factors, (2 * step + 1) * PARTS + part)
    return acc


@gluon.jit
def _decoding_step(  # type: ignore[no-untyped-def]
    acc, weights, rows, scales, zeros, table, step, stage,
    PARTS: gl.constexpr, SCHEME: gl.constexpr, CODES: gl.constexpr, IS_TALL: gl.constexpr,
):  # fmt: skip
    SUMS: gl.constexpr = acc.type.layout
    pending = hopper.warpgroup_mma_init(acc) if IS_TALL else acc
    for part in gl.static_range(PARTS):
        place, scaled = stage * PARTS + part, step * PARTS + part if scales.shape[0] > 1 else 0
        own_zeros = None if zeros is None else zeros.index(scaled)
        left = decoded(weights.index(place), scales.index(scaled), own_zeros, table, SCHEME, CODES, rows.dtype)
        left, right = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2)), rows.index(place).permute((1, 0))
        if IS_TALL:
            pending = hopper.warpgroup_mma(left, right, pending, is_async=True)
        else:
            pending = ampere.mma_v2(left, right.load(gl.DotOperandLayout(1, SUMS, 2)), pending)
    return pending


@gluon.jit
def _refill(weights, rows, filled, step, stage, STEPS: gl.constexpr):  # type: ignore[no-untyped-def]
    if filled is not None:
        SIZE: gl.constexpr = weights.descriptor.block_type.nbytes + rows.descriptor.block_type.nbytes
        mbarrier.expect(filled.index(stage), SIZE, step < STEPS)
    fetch(weights, filled, step, stage, STEPS)
    fetch(rows, filled, step, stage, STEPS)
    if filled is None:
        async_copy.commit_group()


@gluon.jit
def _halves(acc):  # type: ignore[no-untyped-def]
    """[columns, rows] of each. A thread holds all four sums of a column and a row."""
    COLUMNS: gl.constexpr = acc.shape[0] // 2
    ROWS: gl.constexpr = acc.shape[1] // 2
    sums = acc.reshape([COLUMNS // 8, 2, 8, ROWS, 2]).permute(0, 2, 3, 1, 4).reshape([COLUMNS, ROWS, 2, 2])
    of_first_rows, of_second_rows = sums.split()
    return of_first_rows.split()[0], of_second_rows.split()[1]


@gluon.jit
def _places(sums, row, column):  # type: ignore[no-untyped-def]
    m = row + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    return m.to(gl.int64), column + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None]


@gluon.jit(do_not_specialize=["M", "matrices", "settled"])
def stream(  # type: ignore[no-untyped-def]
    w, second, third, codes, second_codes, third_codes, x, x_blocks, x_scales, routes, M, matrices, settled,
    K: gl.constexpr, HALF: gl.constexpr, TURN: gl.constexpr, SCHEME: gl.constexpr, HAS_BLOCKS: gl.constexpr,
    ROUTE: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, PARTS: gl.constexpr,
    STAGES: gl.constexpr, IS_TALL: gl.constexpr, LAGS: gl.constexpr, EARLY: gl.constexpr,
):  # fmt: skip
    """`x` is contiguous. ROWS and COLUMNS count lines. If IS_TALL, the instruction is Hopper's, and else Ampere's.

    `codes` and `x_blocks` are the descriptors of Blocks, or None.
    HALF is where a second line begins. TURN is the first half's steps, if the halves run in turn.
    If it LAGS, a stage is refilled one step later, while the tensor cores finish that step.
    If `settled`, no kernel that is still running writes to a weight. It is then read while those kernels end.
    """
    DTYPE: gl.constexpr = x.dtype.element_ty
    LINES: gl.constexpr = 1 if HALF is None else 2
    LEAP: gl.constexpr = 1 if x_scales is None else LINES  # the steps' lengths by which a line moves on
    STEPS: gl.constexpr = ((K if LEAP == LINES else HALF) + LEAP * PARTS * PART - 1) // (LEAP * PARTS * PART)
    let_next_start(EARLY)
    tile, w = gl.program_id(1), w  # which gives its constants the types that they have in the branch
    for later in gl.static_range(2):
        if tile >= gl.cdiv(w.N, COLUMNS // LINES):
            tile -= gl.cdiv(w.N, COLUMNS // LINES)
            w = third if later else second
            if codes is not None:
                codes = third_codes if later else second_codes
    if settled == 0:
        wait_for_operands(EARLY)
    slots = gl.arange(0, SLOTS, gl.BlockedLayout([(SLOTS + 31) // 32], [32], [gl.num_warps()], [0]))
    matrix, row, end, exists = rows_of_tile(gl.program_id(0), routes, slots, M, matrices, ROUTE, ROWS // LINES)
    if row >= end:
        return

    column = tile * (COLUMNS // LINES)
    CODES: gl.constexpr = w.codes.data.dtype.element_ty
    READ: gl.constexpr = gl.int32 if x_scales is None else CODES
    if codes is None:
        weights, filled = weight_source(w, matrix, column, K, HALF, LEAP, SCHEME, READ, COLUMNS, PARTS, STAGES), None
    else:
        filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
        for early in gl.static_range(STAGES):
            mbarrier.init(filled.index(early), 1)
        for early in gl.static_range(min(STAGES - LAGS, STEPS)):
            mbarrier.expect(filled.index(early), codes.block_type.nbytes + x_blocks.block_type.nbytes)
        hopper.fence_async_shared()
        weights = block_source(codes, matrix * w.N + column, READ, COLUMNS, PARTS, STAGES)
    for early in gl.static_range(STAGES - LAGS):
        fetch(weights, filled, early, early, STEPS)
    if x_scales is None:
        SCALED: gl.constexpr = STEPS * PARTS if SCHEME.group < K else 1
        SPAN: gl.constexpr = span_of(SCHEME.group, PART)
        HELD: gl.constexpr = DTYPE if SCHEME.bits == 4 else gl.float32
        scales = staged(_scale, (w, matrix, column, K, HALF, SCHEME), SCALED, COLUMNS, SPAN, HELD)
        zeros = (
            None
            if w.zeros is None
            else staged(_zero, (w, matrix, column, K, HALF, SCHEME, DTYPE), SCALED, COLUMNS, SPAN, HELD)
        )
        table = None if SCHEME.levels is None else new_table(SCHEME, DTYPE)

    wait_for_operands(EARLY)
    if codes is None:
        rows = row_source(x, row, end, K, HALF, LEAP, ROWS, PARTS, STAGES)
    else:
        rows = block_source(x_blocks, row, DTYPE, ROWS, PARTS, STAGES)
    for early in gl.static_range(STAGES - LAGS):
        fetch(rows, filled, early, early, STEPS)
        if codes is None:
            async_copy.commit_group()
    if IS_TALL:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout(
            [3, 0], [gl.num_warps(), 1], [16, ROWS, 256 // DTYPE.primitive_bitwidth]
        )
    else:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])  # type: ignore[no-redef]
    blank = gl.full((COLUMNS, ROWS), 0, gl.int32 if gl.int8 == DTYPE else gl.float32, SUMS)
    acc, stage = _halves(blank)[0] if LEAP == 2 else blank, 0
    m, n = _places(acc, row, column)
    if x_scales is not None and not HAS_BLOCKS:
        of_rows, of_columns = row_scales_at(x_scales, m, 0, M, K), scales_at(w, matrix, n, 0, K, SCHEME)
    ALL: gl.constexpr = STEPS * LEAP * PARTS
    factors = (
        staged(_both_scales, (w, matrix, column, x_scales, row, M, K, SCHEME), ALL, ROWS // LEAP, PART, gl.float32)
        if HAS_BLOCKS
        else None
    )
    if codes is not None:
        thread_barrier()  # or Triton would put one for the scales into the loop

    for turn in gl.static_range(2 if TURN else 1):
        if turn:
            earlier, acc = acc, gl.zeros_like(acc)
        for step in range(turn * TURN, STEPS if turn or not TURN else TURN):
            if filled is None:
                async_copy.wait_group(STAGES - 1 - LAGS)
                thread_barrier()
            else:
                mbarrier.wait(filled.index(stage), step // STAGES % 2)
            if x_scales is None:
                pending = _decoding_step(
                    acc, weights.parts, rows.parts, scales, zeros, table, step, stage,
                    PARTS, SCHEME, CODES, IS_TALL,
                )  # fmt: skip
                if LAGS:
                    if codes is not None:
                        thread_barrier()
                    _refill(weights, rows, filled, step + STAGES - 1, gl.where(stage == 0, STAGES, stage) - 1, STEPS)
                acc = hopper.warpgroup_mma_wait(0, [pending]) if IS_TALL else pending
            else:
                acc = _step_in_8_bits(acc, blank, weights.parts, rows.parts, factors, step, stage, PARTS)
            if not LAGS:
                thread_barrier()
                _refill(weights, rows, filled, step + STAGES, stage, STEPS)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    if codes is None:
        async_copy.wait_group(0)
    first, rest = (earlier, acc) if TURN else (acc, None) if LEAP == LINES else _halves(acc)
    if x_scales is not None and not HAS_BLOCKS:
        first = first.to(gl.float32) * of_rows * of_columns
    m, n = _places(first, row, column)
    gl.store(w.out + m * w.N + n, finished(first, rest, w, m, n, M, exists, ROUTE), (m < end) & (n < w.N))

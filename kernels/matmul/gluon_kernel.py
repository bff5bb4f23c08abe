"""`sibling_kernel` for up to 32 rows with the same arithmetic, scheduled by hand for Hopper.

K is never split, so a narrow product waits for one chain of tensor core instructions. Here that chain runs from shared
memory without a pause, and the weights stand on the instruction's long side.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from bi_compile.kernels.matmul import schedule
from bi_compile.kernels.matmul.triton_kernels import with_bias
from bi_compile.kernels.runtime.gluon import load_block, reinterpret, thread_barrier
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

PART = gl.constexpr(schedule.PART)
TALL = gl.constexpr(schedule.TALL)
VIEWS_MAY_GROW = gl.constexpr(schedule.VIEWS_MAY_GROW)

Ring = namedtuple("Ring", "weights rows filled a b column steps")  # the first three have an entry for each stage


@gluon.jit
def _parts(stages):  # type: ignore[no-untyped-def]
    SHAPE: gl.constexpr = [stages.shape[0] * stages.shape[1], stages.shape[2], PART]
    return reinterpret(stages, stages.dtype, SHAPE, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _tall_part(stages, stage, PLACE: gl.constexpr):  # type: ignore[no-untyped-def]
    """TALL lines, from the start of a part. One of half as many reads on into the next."""
    parts = _parts(stages)
    if stages.shape[2] == TALL:
        part = parts.index(stage * stages.shape[1] + PLACE)
    elif VIEWS_MAY_GROW:
        part = reinterpret(parts.index(stage * stages.shape[1] + PLACE), parts.dtype, [TALL, PART], parts.layout)
    else:
        PAIRS: gl.constexpr = parts.shape[0] // 2 - 1
        pairs = reinterpret(parts.slice(PLACE % 2, 2 * PAIRS), parts.dtype, [PAIRS, TALL, PART], parts.layout)
        part = pairs.index(stage * (stages.shape[1] // 2) + PLACE // 2)
    return part


@gluon.jit
def _copy(ring, source, stages, origin, step, wanted):  # type: ignore[no-untyped-def]
    stage, corner = step % ring.filled.shape[0], [step * source.block_shape[0], origin, 0]
    load_block(source, corner, ring.filled.index(stage), stages.index(stage), wanted)


@gluon.jit
def _fetch_b(ring, step, wanted):  # type: ignore[no-untyped-def]
    SIZE: gl.constexpr = ring.a.block_type.nbytes + ring.b.block_type.nbytes
    mbarrier.expect(ring.filled.index(step % ring.filled.shape[0]), SIZE, wanted & (step < ring.steps))
    _copy(ring, ring.b, ring.weights, ring.column, step, wanted & (step < ring.steps))


@gluon.jit
def _fetch_a(ring, step, wanted):  # type: ignore[no-untyped-def]
    _copy(ring, ring.a, ring.rows, 0, step, wanted & (step < ring.steps))


@gluon.jit
def _refill(ring, step, wanted):  # type: ignore[no-untyped-def]
    thread_barrier()
    _fetch_b(ring, step, wanted)
    _fetch_a(ring, step, wanted)


@gluon.jit
def _tall_chain(zeros, ring):  # type: ignore[no-untyped-def]
    STAGES: gl.constexpr = ring.rows.shape[0]
    PARTS: gl.constexpr = ring.rows.shape[1]
    acc = hopper.warpgroup_mma_init(zeros)
    for step in range(ring.steps):
        mbarrier.wait(ring.filled.index(step % STAGES), step // STAGES % 2)
        for part in gl.static_range(PARTS):
            left = _tall_part(ring.weights, step % STAGES, part)
            right = _parts(ring.rows).index(step % STAGES * PARTS + part)
            acc = hopper.warpgroup_mma(left, right.permute((1, 0)), acc, is_async=True)
            if part == 0:  # the stage of the step before is free once only this part is pending
                hopper.warpgroup_mma_wait(1, [zeros])
                _refill(ring, step + STAGES - 1, step > 0)
    return hopper.warpgroup_mma_wait(0, [acc])


@gluon.jit
def _chain(acc, ring):  # type: ignore[no-untyped-def]
    """With Ampere's instruction, which takes 16 columns for each warp."""
    STAGES: gl.constexpr = ring.rows.shape[0]
    PARTS: gl.constexpr = ring.rows.shape[1]
    for step in range(ring.steps):
        mbarrier.wait(ring.filled.index(step % STAGES), step // STAGES % 2)
        for part in gl.static_range(PARTS):
            place = step % STAGES * PARTS + part
            left = _parts(ring.weights).index(place).load(gl.DotOperandLayout(0, acc.type.layout, 2))
            right = _parts(ring.rows).index(place).permute((1, 0)).load(gl.DotOperandLayout(1, acc.type.layout, 2))
            acc = ampere.mma_v2(left, right, acc)
        _refill(ring, step + STAGES, True)
    return acc


@gluon.jit(do_not_specialize=["N", "N_2", "N_3", "M", "steps", "settled"])
def stream_siblings(  # type: ignore[no-untyped-def]
    out, b, bias, N, out_2, b_2, bias_2, N_2, out_3, b_3, bias_3, N_3, a, M, steps, settled,
    STAGES: gl.constexpr, IS_TALL: gl.constexpr,
):  # fmt: skip
    """`a` and each `b` are descriptors of [K / PART, lines, PART]. If IS_TALL, the instruction is Hopper's.

    If `settled`, no kernel that is still running writes to a `b`. It is then read while those kernels end.
    """
    PARTS: gl.constexpr = a.block_shape[0]
    ROWS: gl.constexpr = a.block_shape[1]
    COLUMNS: gl.constexpr = b.block_shape[1]
    if IS_TALL:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    else:
        SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [2, gl.num_warps() // 2], [16, 8])  # type: ignore[no-redef]
    let_next_start(True)
    tile = gl.program_id(0)
    for later in gl.static_range(2):
        if tile >= gl.cdiv(N, COLUMNS):
            tile -= gl.cdiv(N, COLUMNS)
            out, b, N = (out_3, b_3, N_3) if later else (out_2, b_2, N_2)
            if bias is not None:
                bias = bias_3 if later else bias_2

    SPARE: gl.constexpr = int(IS_TALL and COLUMNS < TALL)  # a stage, into which the last part may read on
    weights = gl.allocate_shared_memory(a.dtype, [STAGES + SPARE, PARTS, COLUMNS, PART], b.layout)
    rows = gl.allocate_shared_memory(a.dtype, [STAGES, PARTS, ROWS, PART], a.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), 1)
    hopper.fence_async_shared()
    ring = Ring(weights, rows, barriers, a, b, tile * COLUMNS, steps)
    for stage in gl.static_range(STAGES):
        _fetch_b(ring, stage, settled != 0)
    wait_for_operands(True)
    for stage in gl.static_range(STAGES):
        _fetch_b(ring, stage, settled == 0)
        _fetch_a(ring, stage, steps > 0)

    zeros = gl.zeros((TALL if IS_TALL else COLUMNS, ROWS), gl.float32, SUMS)
    acc = _tall_chain(zeros, ring) if IS_TALL else _chain(zeros, ring)
    own = gl.arange(0, acc.shape[0], gl.SliceLayout(1, SUMS))[:, None]
    m, n = gl.arange(0, ROWS, gl.SliceLayout(0, SUMS))[None, :].to(gl.int64), ring.column + own
    acc = with_bias(acc, bias, 0, 1, m, n, M, N, True)
    gl.store(out + m * N + n, acc.to(out.dtype.element_ty), (m < M) & (n < N) & (own < COLUMNS))

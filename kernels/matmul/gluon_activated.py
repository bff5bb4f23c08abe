"""`tma_matmul` with the same arithmetic, and then an activation, scheduled by hand for Hopper.

Two warp groups fetch the operands, multiply them, and leave each rounded tile in shared memory. The other warps
work out its activation while the tensor cores are on the next tile. With two matrices, a tile has a half from each.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from bi_compile.kernels.matmul.gluon_table import looked_up, usual_entries
from bi_compile.kernels.matmul.triton_kernels import tile_origin, with_bias
from bi_compile.kernels.runtime.gluon import (
    Ring,
    await_full,
    load_block,
    new_ring,
    reinterpret,
    release,
    thread_barrier,
)
from bi_compile.kernels.runtime.launch import wait_for_operands

PIECE = gl.constexpr(64)  # columns, which fill one line of shared memory. A tile lies there piece after piece

Work = namedtuple("Work", "tiles M N steps")
Buffers = namedtuple("Buffers", "a b result operand_ring result_ring")


@gluon.jit
def _corner(work, buffers, tile, MATRICES: gl.constexpr):  # type: ignore[no-untyped-def]
    ROWS: gl.constexpr = buffers.result.shape[0]
    COLUMNS: gl.constexpr = buffers.result.shape[1] // MATRICES
    row_tile, column_tile = tile_origin(tile, work.M, work.N, ROWS, COLUMNS)
    return row_tile * ROWS, column_tile * COLUMNS


@gluon.jit
def _fetch(buffers, a, matrices, corner, step, count, wanted):  # type: ignore[no-untyped-def]
    """`count` is the number of this step among all of the program's."""
    COUNT: gl.constexpr = len(matrices)
    SHAPE: gl.constexpr = [buffers.b.shape[0] * COUNT, buffers.b.shape[1] // COUNT, buffers.b.shape[2]]
    shares, stage = reinterpret(buffers.b, a.dtype, SHAPE, buffers.b.layout), count % buffers.a.shape[0]
    full, k = buffers.operand_ring.full.index(stage), step * a.block_shape[1]
    mbarrier.expect(full, a.block_type.nbytes + COUNT * matrices[0].block_type.nbytes, wanted)
    load_block(a, [corner[0], k], full, buffers.a.index(stage), wanted)
    for place in gl.static_range(COUNT):
        load_block(matrices[place], [corner[1], k], full, shares.index(stage * COUNT + place), wanted)


@gluon.jit
def _refill(work, buffers, a, matrices, tiles, step, count, wanted):  # type: ignore[no-untyped-def]
    """The stage of `step`. `tiles` has the corners of this tile and the next, and whether there is a next."""
    corner, later, has_later = tiles
    step, count = step + buffers.a.shape[0], count + step + buffers.a.shape[0]
    is_own = step < work.steps
    corner = gl.where(is_own, corner[0], later[0]), gl.where(is_own, corner[1], later[1])
    thread_barrier()
    step = gl.where(is_own, step, step - work.steps)
    _fetch(buffers, a, matrices, corner, step, count, wanted & (is_own | has_later))


@gluon.jit
def _multiply(work, buffers, a, matrices, bias, bias_2, WIDTH: gl.constexpr):  # type: ignore[no-untyped-def]
    """WIDTH is that of an instruction. A tile has no fewer steps than there are stages."""
    MATRICES: gl.constexpr = len(matrices)
    COLUMNS: gl.constexpr = buffers.result.shape[1] // MATRICES
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, WIDTH, 16])
    own = gl.arange(0, buffers.result.shape[1], gl.SliceLayout(0, SUMS))[None, :]
    nothing = gl.full((8,), 0, gl.float32, gl.SliceLayout(0, SUMS))  # a wait needs an operand
    STAGES: gl.constexpr = buffers.a.shape[0]
    later, count = _corner(work, buffers, gl.program_id(0), MATRICES), 0
    for first in gl.static_range(STAGES):
        _fetch(buffers, a, matrices, later, first, first, True)
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        corner, has_later = later, tile + gl.num_programs(0) < work.tiles
        later = _corner(work, buffers, gl.where(has_later, tile + gl.num_programs(0), tile), MATRICES)
        pending = hopper.warpgroup_mma_init(gl.full(buffers.result.shape, 0, gl.float32, SUMS))
        for step in range(work.steps):
            stage = await_full(buffers.operand_ring, count + step)
            right = buffers.b.index(stage).permute((1, 0))
            pending = hopper.warpgroup_mma(buffers.a.index(stage), right, pending, is_async=True)
            hopper.warpgroup_mma_wait(1, [nothing])
            _refill(work, buffers, a, matrices, (corner, later, has_later), step - 1, count, step > 0)
        sums = hopper.warpgroup_mma_wait(0, [pending])
        _refill(work, buffers, a, matrices, (corner, later, has_later), work.steps - 1, count, True)
        count += work.steps
        n = corner[1] + own % COLUMNS
        result = with_bias(sums, bias, 0, 1, 0, n, work.M, work.N, True)
        if bias_2 is not None:
            result = gl.where(own < COLUMNS, result, with_bias(sums, bias_2, 0, 1, 0, n, work.M, work.N, True))
        result = result.to(buffers.result.dtype)
        mbarrier.wait(buffers.result_ring.free.index(0), tile // gl.num_programs(0) % 2 ^ 1)
        buffers.result.store(result)
        thread_barrier()
        mbarrier.arrive(buffers.result_ring.full.index(0))


@gluon.jit
def _activate(  # type: ignore[no-untyped-def]
    work, buffers, out, table, MATRICES: gl.constexpr, ACTIVATION: gl.constexpr, KEY: gl.constexpr, HEIGHT: gl.constexpr
):
    """HEIGHT rows of a piece at a time."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    PER_PIECE: gl.constexpr = buffers.result.shape[0] // HEIGHT
    PARTS: gl.constexpr = buffers.result.shape[1] // MATRICES // PIECE * PER_PIECE
    parts = reinterpret(buffers.result, buffers.result.dtype, [MATRICES * PARTS, HEIGHT, PIECE], buffers.result.layout)
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, PIECE, gl.SliceLayout(0, LAYOUT))[None, :]
    usual = None if table is None or MATRICES == 2 else usual_entries(table)  # two have half as many to look up
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile, MATRICES)
        await_full(buffers.result_ring, tile // gl.num_programs(0))
        for part in range(PARTS):
            m, n = row + part % PER_PIECE * HEIGHT + rows, column + part // PER_PIECE * PIECE + columns
            operands = ()  # type: tuple
            for place in gl.static_range(MATRICES):
                operands += (parts.index(place * PARTS + part).load(LAYOUT).to(gl.float32),)
            if table is not None:
                operands += (looked_up(parts.index(KEY * PARTS + part).load(LAYOUT), table, usual).to(gl.float32),)
            x = ACTIVATION(*operands)
            gl.store(out + m.to(gl.int64) * work.N + n, x.to(out.dtype.element_ty), (m < work.M) & (n < work.N))
        release(buffers.result_ring, 0)


@gluon.jit(do_not_specialize=["M", "steps"])
def multiply_and_activate(  # type: ignore[no-untyped-def]
    out, table, a, b, b_2, bias, bias_2, M, N, steps,
    STAGES: gl.constexpr, ACTIVATION: gl.constexpr, KEY: gl.constexpr, HEIGHT: gl.constexpr,
):  # fmt: skip
    """`a` and each `b` are descriptors of [M, K] and [N, K].

    ACTIVATION takes the products and, if there is a `table`, its entry for the product KEY. Four warps then suffice for
    it. Otherwise it takes eight, and four warp groups cannot start with the registers for the widest instruction.
    """
    MATRICES: gl.constexpr = 1 if b_2 is None else 2
    ROWS: gl.constexpr = a.block_shape[0]
    COLUMNS: gl.constexpr = MATRICES * b.block_shape[0]
    left = gl.allocate_shared_memory(a.dtype, [STAGES, ROWS, a.block_shape[1]], a.layout)
    right = gl.allocate_shared_memory(a.dtype, [STAGES, COLUMNS, a.block_shape[1]], b.layout)
    result = gl.allocate_shared_memory(a.dtype, [ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16))
    buffers = Buffers(left, right, result, Ring(*new_ring(STAGES, 1)), Ring(*new_ring(1, 1)))
    hopper.fence_async_shared()
    work = Work(gl.cdiv(M, ROWS) * gl.cdiv(N, b.block_shape[0]), M, N, steps)
    wait_for_operands(True)
    WIDTH: gl.constexpr = COLUMNS // 2 if table is None else COLUMNS
    gl.warp_specialize(
        [
            (_multiply, (work, buffers, a, (b, b_2)[:MATRICES], bias, bias_2, WIDTH)),
            (_activate, (work, buffers, out, table, MATRICES, ACTIVATION, KEY, HEIGHT)),
        ],
        [8 if table is None else 4],
        [72 if table is None else 136],
    )

"""`tma_matmul` with the same arithmetic, and then an activation, scheduled by hand for Hopper.

One warp fetches the operands. Two warp groups multiply them, and leave each rounded tile in shared memory. Two more
work out its activation while the tensor cores are on the next tile.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from bi_compile.kernels.matmul.triton_kernels import tile_origin, with_bias
from bi_compile.kernels.runtime.gluon import (
    Ring,
    await_full,
    claim,
    load_block,
    multiply_in_turn,
    new_ring,
    reinterpret,
    release,
    thread_barrier,
)
from bi_compile.kernels.runtime.launch import wait_for_operands

PIECE = gl.constexpr(64)  # columns, which fill one line of shared memory. A tile lies there piece after piece
HEIGHT = gl.constexpr(64)  # of the part of a piece that is activated at one time

Work = namedtuple("Work", "tiles M N steps")
Buffers = namedtuple("Buffers", "a b result operand_ring result_ring")


@gluon.jit
def _corner(work, buffers, tile):  # type: ignore[no-untyped-def]
    ROWS: gl.constexpr = buffers.result.shape[0]
    COLUMNS: gl.constexpr = buffers.result.shape[1]
    row_tile, column_tile = tile_origin(tile, work.M, work.N, ROWS, COLUMNS)
    return row_tile * ROWS, column_tile * COLUMNS


@gluon.jit
def _fetch(work, buffers, a, b):  # type: ignore[no-untyped-def]
    count = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile)
        for step in range(work.steps):
            stage, full = claim(buffers.operand_ring, count, a.block_type.nbytes + b.block_type.nbytes)
            load_block(a, [row, step * a.block_shape[1]], full, buffers.a.index(stage))
            load_block(b, [column, step * a.block_shape[1]], full, buffers.b.index(stage))
            count += 1


@gluon.jit
def _multiply(work, buffers, bias):  # type: ignore[no-untyped-def]
    COLUMNS: gl.constexpr = buffers.result.shape[1]
    # An instruction of all 256 columns needs more registers than five warp groups can start with.
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, 128, 16])
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        sums, count = gl.full(buffers.result.shape, 0, gl.float32, SUMS), tile // gl.num_programs(0) * work.steps
        sums = multiply_in_turn(sums, buffers.a, buffers.b, buffers.operand_ring, count, work.steps)
        n = _corner(work, buffers, tile)[1] + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))[None, :]
        result = with_bias(sums, bias, 0, 1, 0, n, work.M, work.N, True).to(buffers.result.dtype)
        mbarrier.wait(buffers.result_ring.free.index(0), tile // gl.num_programs(0) % 2 ^ 1)
        buffers.result.store(result)
        thread_barrier()
        mbarrier.arrive(buffers.result_ring.full.index(0))


@gluon.jit
def _activate(work, buffers, out, gate, ACTIVATION: gl.constexpr):  # type: ignore[no-untyped-def]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    PER_PIECE: gl.constexpr = buffers.result.shape[0] // HEIGHT
    PARTS: gl.constexpr = buffers.result.shape[1] // PIECE * PER_PIECE
    parts = reinterpret(buffers.result, buffers.result.dtype, [PARTS, HEIGHT, PIECE], buffers.result.layout)
    rows = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, PIECE, gl.SliceLayout(0, LAYOUT))[None, :]
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile)
        await_full(buffers.result_ring, tile // gl.num_programs(0))
        for part in range(PARTS):
            m, n = row + part % PER_PIECE * HEIGHT + rows, column + part // PER_PIECE * PIECE + columns
            places, inside = m.to(gl.int64) * work.N + n, (m < work.M) & (n < work.N)
            x = parts.index(part).load(LAYOUT).to(gl.float32)
            x = ACTIVATION(x) if gate is None else ACTIVATION(gl.load(gate + places, inside).to(gl.float32), x)
            gl.store(out + places, x.to(out.dtype.element_ty), inside)
        release(buffers.result_ring, 0)


@gluon.jit(do_not_specialize=["M", "steps"])
def multiply_and_activate(  # type: ignore[no-untyped-def]
    out, gate, a, b, bias, M, N, steps, STAGES: gl.constexpr, ACTIVATION: gl.constexpr
):
    """`a` and `b` are descriptors of [M, K] and [N, K]. ACTIVATION takes `gate`, if there is one, and the product."""
    ROWS: gl.constexpr = a.block_shape[0]
    COLUMNS: gl.constexpr = b.block_shape[0]
    left = gl.allocate_shared_memory(a.dtype, [STAGES, ROWS, a.block_shape[1]], a.layout)
    right = gl.allocate_shared_memory(a.dtype, [STAGES, COLUMNS, a.block_shape[1]], b.layout)
    result = gl.allocate_shared_memory(a.dtype, [ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16))
    buffers = Buffers(left, right, result, Ring(*new_ring(STAGES, 1)), Ring(*new_ring(1, 1)))
    hopper.fence_async_shared()
    work = Work(gl.cdiv(M, ROWS) * gl.cdiv(N, COLUMNS), M, N, steps)
    wait_for_operands(True)
    gl.warp_specialize(
        [
            (_multiply, (work, buffers, bias)),
            (_activate, (work, buffers, out, gate, ACTIVATION)),
            (_fetch, (work, buffers, a, b)),
        ],
        [8, 1],
        [56, 24],
    )

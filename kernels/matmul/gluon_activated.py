"""`tma_matmul` with the same arithmetic, and then an activation, scheduled by hand for Hopper.

One warp fetches the operands. Two warp groups multiply them, and leave each rounded tile in shared memory. Other warps
work out its activation while the tensor cores are on the next tile. With two matrices, a tile has a half from each.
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
from bi_compile.kernels.runtime.launch import let_next_start, wait_for_operands

PIECE = gl.constexpr(64)  # columns, which fill one line of shared memory. A tile lies there piece after piece
ENTRIES = gl.constexpr(512)  # of a table, that one program works out

Work = namedtuple("Work", "tiles M N steps")
Buffers = namedtuple("Buffers", "a b result operand_ring result_ring")


@gluon.jit
def tabulate(table, FUNCTION: gl.constexpr):  # type: ignore[no-untyped-def]
    """Its result for each value of bfloat16."""
    let_next_start(True)
    bits = gl.program_id(0) * ENTRIES + gl.arange(0, ENTRIES, gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))
    results = FUNCTION((bits << 16).to(gl.float32, bitcast=True))
    wait_for_operands(True)
    gl.store(table + bits, results.to(gl.bfloat16))


@gluon.jit
def _corner(work, buffers, tile, MATRICES: gl.constexpr):  # type: ignore[no-untyped-def]
    ROWS: gl.constexpr = buffers.result.shape[0]
    COLUMNS: gl.constexpr = buffers.result.shape[1] // MATRICES
    row_tile, column_tile = tile_origin(tile, work.M, work.N, ROWS, COLUMNS)
    return row_tile * ROWS, column_tile * COLUMNS


@gluon.jit
def _fetch(work, buffers, a, matrices):  # type: ignore[no-untyped-def]
    COUNT: gl.constexpr = len(matrices)
    SHAPE: gl.constexpr = [buffers.b.shape[0] * COUNT, buffers.b.shape[1] // COUNT, buffers.b.shape[2]]
    shares, count = reinterpret(buffers.b, a.dtype, SHAPE, buffers.b.layout), 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile, COUNT)
        for step in range(work.steps):
            stage, full = claim(
                buffers.operand_ring, count, a.block_type.nbytes + COUNT * matrices[0].block_type.nbytes
            )
            load_block(a, [row, step * a.block_shape[1]], full, buffers.a.index(stage))
            for place in gl.static_range(COUNT):
                load_block(
                    matrices[place], [column, step * a.block_shape[1]], full, shares.index(stage * COUNT + place)
                )
            count += 1


@gluon.jit
def _multiply(work, buffers, bias, bias_2, MATRICES: gl.constexpr, WIDTH: gl.constexpr):  # type: ignore[no-untyped-def]
    """WIDTH is that of an instruction."""
    COLUMNS: gl.constexpr = buffers.result.shape[1] // MATRICES
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, WIDTH, 16])
    own = gl.arange(0, buffers.result.shape[1], gl.SliceLayout(0, SUMS))[None, :]
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        sums, count = gl.full(buffers.result.shape, 0, gl.float32, SUMS), tile // gl.num_programs(0) * work.steps
        sums = multiply_in_turn(sums, buffers.a, buffers.b, buffers.operand_ring, count, work.steps)
        n = _corner(work, buffers, tile, MATRICES)[1] + own % COLUMNS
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
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile, MATRICES)
        await_full(buffers.result_ring, tile // gl.num_programs(0))
        for part in range(PARTS):
            m, n = row + part % PER_PIECE * HEIGHT + rows, column + part // PER_PIECE * PIECE + columns
            operands = ()  # type: tuple
            for place in gl.static_range(MATRICES):
                operands += (parts.index(place * PARTS + part).load(LAYOUT).to(gl.float32),)
            if table is not None:
                entries = (operands[KEY].to(gl.uint32, bitcast=True) >> 16).to(gl.int32)
                operands += (gl.load(table + entries).to(gl.float32),)
            x = ACTIVATION(*operands)
            gl.store(out + m.to(gl.int64) * work.N + n, x.to(out.dtype.element_ty), (m < work.M) & (n < work.N))
        release(buffers.result_ring, 0)


@gluon.jit(do_not_specialize=["M", "steps"])
def multiply_and_activate(  # type: ignore[no-untyped-def]
    out, table, a, b, b_2, bias, bias_2, M, N, steps,
    STAGES: gl.constexpr, ACTIVATION: gl.constexpr, KEY: gl.constexpr, HEIGHT: gl.constexpr,
):  # fmt: skip
    """`a` and each `b` are descriptors of [M, K] and [N, K].

    ACTIVATION takes the products and, if there is a `table`, its entry for the product KEY. Two warps then suffice for
    it. Otherwise it takes eight, and five warp groups cannot start with the registers for the widest instruction.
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
    gl.warp_specialize(
        [
            (_multiply, (work, buffers, bias, bias_2, MATRICES, COLUMNS // 2 if table is None else COLUMNS)),
            (_activate, (work, buffers, out, table, MATRICES, ACTIVATION, KEY, HEIGHT)),
            (_fetch, (work, buffers, a, (b, b_2)[:MATRICES])),
        ],
        [8 if table is None else 2, 1],
        [56 if table is None else 136, 24 if table is None else 136],
    )

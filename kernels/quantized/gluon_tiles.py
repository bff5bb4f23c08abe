"""`multiply` in 8 bits with the same arithmetic, for many rows, scheduled by hand for Hopper.

One warp fetches the operands. Two warp groups take 64 rows each, and one adds up a part while the other multiplies.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from bi_compile.kernels.matmul.triton_kernels import tile_origin
from bi_compile.kernels.quantized.triton_kernels import finished, row_scales_at
from bi_compile.kernels.quantized.triton_loaders import PART, scales_at
from bi_compile.kernels.runtime.gluon import Ring, await_full, blocks, claim, load_block, new_ring, release, store_block
from bi_compile.kernels.runtime.launch import wait_for_operands

ROWS = gl.constexpr(64)  # of each warp group
PIECE = gl.constexpr(128)  # columns that are multiplied at one time. A tile has one piece or two

Work = namedtuple("Work", "tiles M N K")
Buffers = namedtuple("Buffers", "a b results ring")


@gluon.jit
def _corner(work, buffers, tile):  # type: ignore[no-untyped-def]
    COLUMNS: gl.constexpr = 2 * buffers.b.shape[0] // buffers.a.shape[0] * PIECE
    row_tile, column_tile = tile_origin(tile, work.M, work.N, 2 * ROWS, COLUMNS)
    return row_tile * 2 * ROWS, column_tile * COLUMNS


@gluon.jit
def _fetch(work, buffers, a, b):  # type: ignore[no-untyped-def]
    PIECES: gl.constexpr = 2 * buffers.b.shape[0] // buffers.a.shape[0]
    count = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile)
        for k in range(0, work.K, PART):
            stage, full = claim(buffers.ring, count, 2 * a.block_type.nbytes + PIECES * b.block_type.nbytes)
            for half in gl.static_range(2):
                load_block(a, [row + half * ROWS, k], full, buffers.a.index(2 * stage + half))
            for piece in gl.static_range(PIECES):
                room = buffers.b.index(PIECES * stage + piece)
                load_block(b, [column + piece * PIECE, k], full, room)
            count += 1


@gluon.jit
def _block_scales(work, w, x_scales, m, column, k, SCHEME: gl.constexpr):  # type: ignore[no-untyped-def]
    of_rows = row_scales_at(x_scales, m, k // PART, work.M, work.K)
    return of_rows, scales_at(w, 0, column, k, work.K, SCHEME), scales_at(w, 0, column + PIECE, k, work.K, SCHEME)


@gluon.jit
def _multiply(  # type: ignore[no-untyped-def]
    work, buffers, out, w, x_scales, SCHEME: gl.constexpr, HAS_BLOCKS: gl.constexpr, HALF: gl.constexpr
):
    PIECES: gl.constexpr = 2 * buffers.b.shape[0] // buffers.a.shape[0]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECE, 32])
    zeros, count = gl.full((ROWS, PIECE), 0, gl.int32 if buffers.a.dtype == gl.int8 else gl.float32, SUMS), 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        row, column = _corner(work, buffers, tile)
        m = row + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))[:, None]
        totals, following = (zeros,) * PIECES, _block_scales(work, w, x_scales, m, column, 0, SCHEME)
        for k in range(0, work.K, PART):
            scales = following
            if HAS_BLOCKS:
                following = _block_scales(work, w, x_scales, m, column, k + PART, SCHEME)
            added = ()
            for piece in gl.static_range(PIECES):
                stage = await_full(buffers.ring, count)  # for each piece, so that no compiler holds the sums of both
                a, b = buffers.a.index(2 * stage + HALF), buffers.b.index(PIECES * stage + piece).permute((1, 0))
                sums = hopper.warpgroup_mma_wait(0, [hopper.warpgroup_mma(a, b, zeros, use_acc=False, is_async=True)])
                if piece == PIECES - 1:
                    release(buffers.ring, count)
                sums = (
                    gl.fma(sums, scales[0] * scales[1 + piece], totals[piece]) if HAS_BLOCKS else totals[piece] + sums
                )
                added += (hopper.warpgroup_mma_wait(0, [sums]),)  # type: ignore[assignment]
            totals, count = added, count + 1
        for piece in gl.static_range(PIECES):
            n, total = column + piece * PIECE + gl.arange(0, PIECE, gl.SliceLayout(0, SUMS))[None, :], totals[piece]
            if not HAS_BLOCKS:
                total = total.to(gl.float32) * following[0] * scales_at(w, 0, n, 0, work.K, SCHEME)
            result = finished(total, None, w, m, n, work.M, True, "")
            store_block(out, [row + HALF * ROWS, column + piece * PIECE], buffers.results.index(HALF), result)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["M"])
def multiply_tiles(  # type: ignore[no-untyped-def]
    out, a, b, w, x_scales, M, K,
    SCHEME: gl.constexpr, HAS_BLOCKS: gl.constexpr, PIECES: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """`out`, `a` and `b` are descriptors of [M, N], [M, K] and [N, K]."""
    buffers = Buffers(blocks(2 * STAGES, a), blocks(PIECES * STAGES, b), blocks(2, out), Ring(*new_ring(STAGES, 2)))
    hopper.fence_async_shared()
    work = Work(gl.cdiv(M, 2 * ROWS) * gl.cdiv(w.N, PIECES * PIECE), M, w.N, K)
    wait_for_operands(True)
    gl.warp_specialize(
        [
            (_multiply, (work, buffers, out, w, x_scales, SCHEME, HAS_BLOCKS, 0)),
            (_multiply, (work, buffers, out, w, x_scales, SCHEME, HAS_BLOCKS, 1)),
            (_fetch, (work, buffers, a, b)),
        ],
        [4, 1],
        [240, 24],
    )

"""`convolve` with the same arithmetic, for 16-bit images and steps of 1, scheduled by hand for Hopper.

A tile's rows are a box of samples and positions. For each tap, the tensor memory accelerator reads that box a little
further on, with zeros for the padding. So no address is computed, and the kernel runs as a matrix product does.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from bi_compile.kernels.runtime.gluon import (
    Ring,
    as_matrix,
    blocks,
    claim,
    load_block,
    multiply_in_turn,
    new_ring,
    store_block,
)
from bi_compile.kernels.runtime.launch import wait_for_operands

Work = namedtuple("Work", "tiles d_boxes h_boxes w_boxes outputs tap_steps")
Buffers = namedtuple("Buffers", "x weight result ring")


@gluon.jit
def _corner(work, buffers, tile):  # type: ignore[no-untyped-def]
    SIDES: gl.constexpr = buffers.result.shape
    box, column = tile // gl.cdiv(work.outputs, SIDES[4]), tile % gl.cdiv(work.outputs, SIDES[4])
    row, w = box // work.w_boxes, box % work.w_boxes
    plane, h = row // work.h_boxes, row % work.h_boxes
    sample, d = plane // work.d_boxes, plane % work.d_boxes
    return sample * SIDES[0], d * SIDES[1], h * SIDES[2], w * SIDES[3], column * SIDES[4]


@gluon.jit
def _fetch(work, buffers, x, weight, GEOMETRY: gl.constexpr, TAPS: gl.constexpr):  # type: ignore[no-untyped-def]
    count = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        sample, front, top, left, column = _corner(work, buffers, tile)
        for tap in range(TAPS[0] * TAPS[1] * TAPS[2]):
            d = front + tap // (TAPS[2] * TAPS[1]) * GEOMETRY[6] - GEOMETRY[3]
            h = top + tap // TAPS[2] % TAPS[1] * GEOMETRY[7] - GEOMETRY[4]
            w = left + tap % TAPS[2] * GEOMETRY[8] - GEOMETRY[5]
            for channel in range(0, work.tap_steps * x.block_shape[4], x.block_shape[4]):
                stage, full = claim(buffers.ring, count, x.block_type.nbytes + weight.block_type.nbytes)
                load_block(x, [sample, d, h, w, channel], full, buffers.x.index(stage))
                load_block(weight, [column, tap, channel], full, buffers.weight.index(stage))
                count += 1


@gluon.jit
def _multiply(work, buffers, out, bias, steps):  # type: ignore[no-untyped-def]
    SHAPE: gl.constexpr = as_matrix(buffers.result).shape
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, SHAPE[1], 16])
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        corner, count = _corner(work, buffers, tile), tile // gl.num_programs(0) * steps
        acc = multiply_in_turn(
            gl.full(SHAPE, 0, gl.float32, SUMS), buffers.x, buffers.weight, buffers.ring, count, steps
        )
        if bias is not None:
            n = corner[4] + gl.arange(0, SHAPE[1], gl.SliceLayout(0, SUMS))[None, :]
            acc += gl.load(bias + n, n < work.outputs).to(gl.float32)
        store_block(out, corner, buffers.result, acc + 0.0)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=Work._fields)
def convolve_boxes(  # type: ignore[no-untyped-def]
    out, x, weight, bias, tiles, d_boxes, h_boxes, w_boxes, outputs, tap_steps,
    GEOMETRY: gl.constexpr, TAPS: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """`out` and `x` are descriptors of [B, D, H, W, channels], and `weight` is one of [outputs, taps, channels]."""
    buffers = Buffers(blocks(STAGES, x), blocks(STAGES, weight), blocks(1, out).index(0), Ring(*new_ring(STAGES, 1)))
    hopper.fence_async_shared()
    work, steps = Work(tiles, d_boxes, h_boxes, w_boxes, outputs, tap_steps), TAPS[0] * TAPS[1] * TAPS[2] * tap_steps
    wait_for_operands(True)
    gl.warp_specialize(
        [(_multiply, (work, buffers, out, bias, steps)), (_fetch, (work, buffers, x, weight, GEOMETRY, TAPS))],
        [1],
        [40],
    )

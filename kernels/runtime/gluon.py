"""What the hand-scheduled kernels and their launches share."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Each under its name of today, or that of Triton 3.6.
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
send_block = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
load_lines = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

Ring = namedtuple("Ring", "full free")  # the barriers of buffers that are used in turn


def descriptor(x: Tensor, shape: Sequence[int], strides: Any, block: list[int]) -> TensorDescriptor:
    """Of 8- or 16-bit memory that begins where `x` does."""
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.int8 if x.itemsize == 1 else gl.int16)
    return TensorDescriptor(x, shape, strides, block, layout)


@gluon.constexpr_function
def _stacked(count, shape):  # type: ignore[no-untyped-def]
    return [count, *shape]


@gluon.jit
def blocks(COUNT: gl.constexpr, source):  # type: ignore[no-untyped-def]
    """Shared memory for some blocks of a descriptor."""
    return gl.allocate_shared_memory(source.dtype, _stacked(COUNT, source.block_shape), source.layout)


@gluon.jit
def as_matrix(block):  # type: ignore[no-untyped-def]
    WIDTH: gl.constexpr = block.shape[len(block.shape) - 1]
    return block.reshape([block.numel // WIDTH, WIDTH])


@gluon.jit
def pair_of(first, second, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Two float32 values, rounded to 16 bits, in one register."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ROUND, "=r,f,f", [first, second], gl.int32, True, 1)


@gluon.jit
def unpaired(pairs, DTYPE: gl.constexpr):  # type: ignore[no-untyped-def]
    """With a new last dimension."""
    halves = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    return gl.join(*halves).to(DTYPE, bitcast=True)


@gluon.jit
def store_block(result, corner, room, matrix):  # type: ignore[no-untyped-def]
    """Through `room`, once the block before has left it."""
    tma.store_wait(0)
    thread_barrier()
    as_matrix(room).store(matrix.to(result.dtype))
    hopper.fence_async_shared()
    thread_barrier()
    send_block(result, corner, room)


@gluon.jit
def new_ring(COUNT: gl.constexpr, READERS: gl.constexpr):  # type: ignore[no-untyped-def]
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(COUNT):
        mbarrier.init(full.index(place), 1)
        mbarrier.init(free.index(place), READERS)
    return full, free


@gluon.jit
def await_free(ring, step):  # type: ignore[no-untyped-def]
    mbarrier.wait(ring.free.index(step % ring.free.shape[0]), step // ring.free.shape[0] % 2 ^ 1)
    return step % ring.free.shape[0]


@gluon.jit
def claim(ring, step, SIZE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Waits until a buffer is free. Returns its place, and the barrier to which SIZE bytes will report."""
    place = await_free(ring, step)
    mbarrier.expect(ring.full.index(place), SIZE)
    return place, ring.full.index(place)


@gluon.jit
def await_full(ring, step):  # type: ignore[no-untyped-def]
    mbarrier.wait(ring.full.index(step % ring.full.shape[0]), step // ring.full.shape[0] % 2)
    return step % ring.full.shape[0]


@gluon.jit
def release(ring, step, wanted=True):  # type: ignore[no-untyped-def]
    thread_barrier()  # one thread arrives for all
    mbarrier.arrive(ring.free.index(step % ring.free.shape[0]), pred=wanted)


@gluon.jit
def multiply_in_turn(acc, left, right, ring, count, steps):  # type: ignore[no-untyped-def]
    """Adds the products of a ring's next `steps` blocks, of which the right ones are transposed. Each is released."""
    nothing = gl.full((8,), 0, gl.float32, gl.SliceLayout(0, acc.type.layout))  # a wait needs an operand
    pending = hopper.warpgroup_mma_init(acc)
    for step in range(steps):
        stage = await_full(ring, count + step)
        a, b = as_matrix(left.index(stage)), as_matrix(right.index(stage))
        pending = hopper.warpgroup_mma(a, b.permute((1, 0)), pending, is_async=True)
        hopper.warpgroup_mma_wait(1, [nothing])
        release(ring, count + step - 1, step > 0)
    acc = hopper.warpgroup_mma_wait(0, [pending])
    release(ring, count + steps - 1)
    return acc

"""What the hand-scheduled kernels and their launches share."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
Ring = namedtuple("Ring", "full free")  # the barriers of buffers that are used in turn


def descriptor(x: Tensor, shape: Sequence[int], strides: Any, block: list[int]) -> TensorDescriptor:
    """Of 16-bit memory that begins where `x` does."""
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16 if x.dtype == torch.bfloat16 else gl.float16)
    return TensorDescriptor(x, shape, strides, block, layout)


@gluon.jit
def new_ring(COUNT: gl.constexpr, READERS: gl.constexpr):  # type: ignore[no-untyped-def]
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for place in gl.static_range(COUNT):
        mbarrier.init(full.index(place), 1)
        mbarrier.init(free.index(place), READERS)
    return full, free


@gluon.jit
def claim(ring, step, SIZE: gl.constexpr):  # type: ignore[no-untyped-def]
    """Waits until a buffer is free. Returns its place, and the barrier to which SIZE bytes will report."""
    place = step % ring.free.shape[0]
    mbarrier.wait(ring.free.index(place), step // ring.free.shape[0] % 2 ^ 1)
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

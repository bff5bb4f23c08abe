"""What the hand-scheduled kernels and their launches share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


def descriptor(x: Tensor, shape: Sequence[int], strides: Any, block: list[int]) -> TensorDescriptor:
    """Of 16-bit memory that begins where `x` does."""
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16 if x.dtype == torch.bfloat16 else gl.float16)
    return TensorDescriptor(x, shape, strides, block, layout)

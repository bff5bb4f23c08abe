"""What the launches of the hand-scheduled kernels share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def descriptor(x: Tensor, shape: Sequence[int], strides: Any, block: list[int]) -> TensorDescriptor:
    """Of 16-bit memory that begins where `x` does."""
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.bfloat16 if x.dtype == torch.bfloat16 else gl.float16)
    return TensorDescriptor(x, shape, strides, block, layout)

"""Calls into the C++ kernels."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime import build

DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.int32: 5}
_TENSOR = struct.Struct("Q9q")  # struct Tensor in storage.h
_MISSING = [((1,) * (4 - rank), (0,) * (4 - rank)) for rank in range(5)]  # its sizes and strides before a tensor's own


def call(source: str, tensors: Sequence[Tensor | None], *settings: Any) -> None:
    """Runs the function `run` of kernels/`source`.cpp. `settings` are ctypes values."""
    run = build.load(source).run
    run.restype = ctypes.c_bool
    if not run(b"".join(map(_describe, tensors)), ctypes.c_int64(torch.get_num_threads()), *settings):
        raise MemoryError(f"bi_compile's {source} kernel could not allocate its working memory")


def _describe(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return bytes(_TENSOR.size)
    if not tensor.is_cpu:
        raise NotImplementedError(f"bi_compile has kernels for CPU and CUDA tensors, not for {tensor.device.type}")
    ones, zeros = _MISSING[tensor.ndim]
    return _TENSOR.pack(tensor.data_ptr(), DTYPES[tensor.dtype], *ones, *tensor.shape, *zeros, *tensor.stride())

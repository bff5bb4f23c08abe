"""Calls into the C++ kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bi_compile.kernels.cpu import build
from bi_compile.kernels.mask_summary import MASKED

DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4}
_TENSOR = struct.Struct("Q9q")  # struct Tensor in storage.h
_EXTRA_ARGUMENTS: dict[str, list[type]] = {"matmul": [], "attention": [ctypes.c_bool, ctypes.c_double, ctypes.c_double]}


def matmul_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    _call("matmul", (out, a, b, bias))


def attention_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> None:
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    _call("attention", (out, q, k, v, mask), causal, scale, MASKED)


def _call(name: str, tensors: Sequence[Tensor | None], *extra: float) -> None:
    if not _function(name)(b"".join(map(_describe, tensors)), torch.get_num_threads(), *extra):
        raise MemoryError(f"bi_compile's {name} kernel could not allocate its working memory")


@functools.cache
def _function(name: str) -> Callable[..., bool]:
    function = getattr(build.load(name), name)
    function.argtypes = [ctypes.c_char_p, ctypes.c_int64, *_EXTRA_ARGUMENTS[name]]
    function.restype = ctypes.c_bool
    return function


def _describe(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return bytes(_TENSOR.size)
    if not tensor.is_cpu:
        raise NotImplementedError(f"bi_compile has kernels for CPU and CUDA tensors, not for {tensor.device.type}")
    missing = 4 - tensor.ndim
    shape, strides = (1,) * missing + tuple(tensor.shape), (0,) * missing + tensor.stride()
    return _TENSOR.pack(tensor.data_ptr(), DTYPES[tensor.dtype], *shape, *strides)

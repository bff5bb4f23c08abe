"""Calls into the C++ kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.attention_call import Call, Upstream
from bi_compile.kernels.cpu import build
from bi_compile.kernels.mask_summary import MASKED

DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.int32: 5}
_TENSOR = struct.Struct("Q9q")  # struct Tensor in storage.h
_SETTINGS = [ctypes.c_bool, ctypes.c_double, ctypes.c_double, ctypes.c_uint32]
_EXTRA_ARGUMENTS: dict[str, list[Any]] = {"matmul": [], "attention": _SETTINGS, "attention_backward": _SETTINGS}


def matmul_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    _call("matmul", (out, a, b, bias))


def attention_into(out: Tensor, log_totals: Tensor | None, call: Call) -> None:
    _attend("attention", call, out, log_totals)


def attention_gradients_into(gradients: list[Tensor], of_scores: Tensor | None, upstream: Upstream, call: Call) -> None:
    _attend("attention_backward", call, *gradients, of_scores, *upstream)


def _attend(name: str, call: Call, *others: Tensor | None) -> None:
    mask = None if call.mask is None else call.mask.expand(*call.q.shape[:3], call.k.shape[2])
    _call(name, (call.q, call.k, call.v, mask, call.seeds, *others), call.causal, call.scale, MASKED, call.threshold)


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

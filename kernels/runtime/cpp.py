"""Calls into the C++ kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime import binding, build

DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 4, torch.int32: 5}
_TENSOR = struct.Struct("Q9q")  # struct Tensor in storage.h
_MISSING = [((1,) * (4 - rank), (0,) * (4 - rank)) for rank in range(5)]  # its sizes and strides before a tensor's own


def call(source: str, tensors: binding.Tensors, *settings: Any) -> None:
    """Runs the function `run` of kernels/`source`.cpp. `settings` are ctypes values."""
    bind = functools.partial(_bind, checked(build.load(source)), [*map(_layout, tensors)], settings)
    binding.launch(bind, torch.get_num_threads(), tensors)


def checked(library: ctypes.CDLL) -> Callable[..., Any]:
    """Its function `run`, which returns whether it had the memory that it needs."""
    run = library.run
    if run.restype is not ctypes.c_bool:
        run.errcheck, run.restype = _raise_unless_run, ctypes.c_bool
    return run


def _raise_unless_run(has_run: Any, *_: object) -> Any:
    if not has_run:
        raise MemoryError("A CPU kernel of bi_compile could not allocate its working memory.")


def _bind(run: Any, layouts: Sequence[Any], settings: Any, threads: int, *addresses: int) -> list[binding.Start]:
    tensors = b"".join([_TENSOR.pack(address, *layout) for address, layout in zip(addresses, layouts, strict=True)])
    return [functools.partial(run, tensors, ctypes.c_int64(threads), *settings)]


def _layout(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return (0,) * 9
    if not tensor.is_cpu:
        raise NotImplementedError(f"bi_compile has kernels for CPU and CUDA tensors, not for {tensor.device.type}")
    ones, zeros = _MISSING[tensor.ndim]
    return DTYPES[tensor.dtype], *ones, *tensor.shape, *zeros, *tensor.stride()

"""Calls into the C++ kernels."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from bi_compile.kernels.runtime import binding, build

FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
DTYPES = {dtype: code for code, dtype in enumerate((*FLOATS, torch.bool, torch.int32, torch.int64, torch.uint8))}
_TENSOR, _LAYOUT = struct.Struct("Q72s"), struct.Struct("9q")  # struct Tensor in storage.h, and all but its address
_MISSING = [((1,) * (4 - rank), (0,) * (4 - rank)) for rank in range(5)]  # its sizes and strides before a tensor's own


def call(source: str, tensors: binding.Tensors, *settings: Any, generated: str = "") -> None:
    """Runs the function `run` of kernels/`source`.cpp. `settings` are ctypes values.

    The first tensor chooses the library.
    """
    layouts, first = [*map(_layout, tensors)], cast(Tensor, tensors[0])
    bind = functools.partial(_bind, checked(library(source, first.dtype, generated)), layouts, settings)
    binding.launch(bind, torch.get_num_threads(), tensors)


def library(source: str, dtype: torch.dtype, generated: str = "") -> ctypes.CDLL:
    """Each can also read and write float32."""
    return build.load(source, generated=generated, built_for=_built_for(source, dtype))


@functools.cache
def _built_for(source: str, dtype: torch.dtype) -> int:
    """Attention is compiled anew for each dtype. In the others, which meet several in a model, a dtype adds little."""
    is_alone = dtype == torch.float64 or source.startswith("attention/")
    return sum(1 << DTYPES[each] for each in ([dtype] if is_alone else set(FLOATS) - {torch.float64}))


def checked(loaded: ctypes.CDLL) -> Callable[..., Any]:
    """Its function `run`, which returns whether it had the memory that it needs."""
    run = loaded.run
    if run.restype is not ctypes.c_bool:
        run.errcheck, run.restype = _raise_unless_run, ctypes.c_bool
    return run


def _raise_unless_run(has_run: Any, *_: object) -> Any:
    if not has_run:
        raise MemoryError("A CPU kernel of bi_compile could not allocate its working memory.")


def _bind(run: Any, layouts: Sequence[bytes], settings: Any, threads: int, *addresses: int) -> list[binding.Start]:
    tensors = b"".join(map(_TENSOR.pack, addresses, layouts))
    return [functools.partial(run, tensors, ctypes.c_int64(threads), *settings)]


def _layout(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return bytes(_LAYOUT.size)
    if not tensor.is_cpu:
        raise NotImplementedError(f"bi_compile has kernels for CPU and CUDA tensors, not for {tensor.device.type}")
    ones, zeros = _MISSING[tensor.ndim]
    return _LAYOUT.pack(DTYPES[tensor.dtype], *ones, *tensor.shape, *zeros, *tensor.stride())

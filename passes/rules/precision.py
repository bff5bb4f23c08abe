"""The precision in which rules compute."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor

from bi_compile.kernels.runtime.library import accumulator_type

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def rules_for(portable: bool) -> Iterator[None]:
    token = _portable.set(portable)
    try:
        yield
    finally:
        _portable.reset(token)


def imitates_a_cpu(x: Tensor) -> bool:
    return x.is_cuda and _portable.get()


def widened(x: Tensor) -> Tensor:
    return x.to(accumulator_type(x.dtype))


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def uses_tf32(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.float32 and tf32_allowed()

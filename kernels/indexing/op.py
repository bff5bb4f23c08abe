"""Indices that are out of range raise, as in eager PyTorch. Inductor wraps a negative one, and aborts on a CPU."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import INDICES, typed
from bi_compile.kernels.runtime.library import define, like_first


class OutOfRange(IndexError, RuntimeError):
    """ATen raises either, by operator."""


@define("(Tensor values, Tensor bad, str reason) -> Tensor", like_first)
def refuse(values: Tensor, bad: Tensor, reason: str) -> Tensor:
    """A copy of `values`, so that whatever reads them waits for the check."""
    if bad.any():
        raise OutOfRange(f"{reason}: {values[bad][0].item()}")
    return values.clone()


def in_range(operator: str, index: Tensor, size: int, from_end: bool = False) -> Tensor:
    """`index`, to be used on a dimension of `size`. It may be negative only `from_end`.

    A GPU is not waited for. The kernel that uses the index asserts, once a negative one is beyond wrapping.
    """
    typed("the index", index, INDICES)
    if index.is_cpu:
        return refuse(index, (index < (-size if from_end else 0)) | (index >= size), f"{operator}: index out of range")
    return index if from_end else torch.where(index < 0, index - size, index)

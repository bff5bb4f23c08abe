"""The second level of a long product. One float32 chain would stop growing once its terms fall below its last bit."""

from collections.abc import Callable

import torch
from torch import Tensor

# How many terms form one chain, by the operands' item size. Each is a multiple of every tile's depth.
SEGMENT = {2: 2**18, 4: 2**14, 8: 2**62}


def segment_of(a: Tensor) -> int | None:
    """The length of a segment, or None if the rows of `a` fit in one."""
    length = SEGMENT[a.itemsize]
    return length if a.shape[-1] > length else None


def add_segments(
    multiply_into: Callable[[Tensor, Tensor, Tensor], None], out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None
) -> None:
    """Conversions and single additions are correctly rounded, so PyTorch's own kernels have one result for them."""
    length, chain = SEGMENT[a.itemsize], torch.empty_like(out, dtype=torch.float32)
    total = torch.zeros_like(out, dtype=torch.float64)
    for left, right in zip(a.split(length, -1), b.split(length, -2), strict=True):
        multiply_into(chain, left, right)
        total += chain
    chain.copy_(total)
    out.copy_(chain if bias is None else chain.add_(bias))

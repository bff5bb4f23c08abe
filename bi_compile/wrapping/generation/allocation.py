"""Gives a small cache the same addresses in each call, so that the CUDA graphs of one call serve the next."""

import itertools

import torch
from torch import Tensor

from bi_compile.kernels.runtime.replay import aligned

SMALL_CACHE = 2**30  # bytes


def allocate_like(likes: list[Tensor], device: torch.device) -> list[Tensor]:
    """PyTorch's allocator hands one large block back as it was, where it would deal many small ones out anew.

    Each tensor has a storage of its own, since a graph that writes to two views of one would copy them. A large cache
    is not one block, which whatever came to lie in it would keep from being used again.
    """
    starts = [0, *itertools.accumulate(aligned(x.nbytes) for x in likes)]
    if starts[-1] > SMALL_CACHE:
        return [torch.empty_like(x, device=device) for x in likes]
    block = torch.empty(starts[-1], dtype=torch.uint8, device=device).untyped_storage()
    return [
        x.new_empty(0, device=device).set_(block[start : start + x.nbytes], 0, x.shape, x.stride())
        for x, start in zip(likes, starts, strict=False)
    ]

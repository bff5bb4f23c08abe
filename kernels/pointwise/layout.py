"""Brings the tensors of a program to the fewest dimensions over which a kernel can loop."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    sizes: tuple[int, ...]  # never empty. The last is that of a row
    strides: tuple[tuple[int, ...], ...]  # for each tensor; 0 where it is broadcast


def broadcast_strides(x: Tensor, rank: int) -> list[int]:
    own = (stride if size != 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return [*[0] * (rank - x.ndim), *own]


def collapsed(shape: Sequence[int], strides: Sequence[Sequence[int]], dims: Sequence[int]) -> Layout:
    """Over `dims`, outermost first. Neighbours that every tensor crosses at one pace become one dimension."""
    sizes: list[int] = []
    paces: list[list[int]] = []
    for dim in (dim for dim in dims if shape[dim] != 1):
        size, here = shape[dim], [each[dim] for each in strides]
        if paces and paces[-1] == [pace * size for pace in here]:
            size *= sizes.pop()
            paces.pop()
        sizes.append(size)
        paces.append(here)
    return Layout(tuple(sizes or [1]), tuple(zip(*(paces or [[0] * len(strides)]), strict=True)))


def of_rows(outer: Layout, inner: Layout) -> Layout:
    return Layout(outer.sizes + inner.sizes, tuple(a + b for a, b in zip(outer.strides, inner.strides, strict=True)))

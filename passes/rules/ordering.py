"""Sorting and selection. Of equal values, the one with the lowest index comes first."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import FLOATS, require
from bi_compile.kernels.selection.op import LONG_ROW, top_k
from bi_compile.passes.nodes import size_hint
from bi_compile.passes.registry import rewrites

aten = torch.ops.aten


@rewrites(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return NotImplemented if stable else aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _sorted_numbers(x: Tensor, dim: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    require(x.dtype != torch.bool, "a dtype other than bool")
    return sort(x, dim, descending)


@rewrites(aten.topk.default)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    dense = torch.contiguous_format  # `contiguous` would guard on whether there is one row
    if largest and x.dtype in FLOATS and x.ndim and size_hint(x.shape[dim]) >= LONG_ROW:
        if dim in (-1, x.ndim - 1):
            return top_k(x, k)
        values, indices = (each.movedim(-1, dim) for each in top_k(x.movedim(dim, -1), k))
        return values.clone(memory_format=dense), indices.clone(memory_format=dense)
    values, indices = _sorted_numbers(x, dim, largest)
    if x.ndim == 0:
        return values, indices
    return values.narrow(dim, 0, k).clone(memory_format=dense), indices.narrow(dim, 0, k).clone(memory_format=dense)


@rewrites(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = _sorted_numbers(x, dim)
    require((k >= 1) & (k <= (x.shape[dim] if x.ndim else 1)), "k from 1 to the size of the dimension")
    return _at(values, indices, torch.full_like(indices, k - 1), dim, keepdim)


@rewrites(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """NaNs are sorted last, and the first of them is the result."""
    numbers, size = (x == x).sum(dim, keepdim=True), x.shape[dim] if x.ndim else 1
    return _at(*_sorted_numbers(x, dim), torch.where(numbers < size, numbers, (size - 1) // 2), dim, keepdim)


@rewrites(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _at(*_sorted_numbers(x, dim), ((x == x).sum(dim, keepdim=True) - 1).clamp(min=0) // 2, dim, keepdim)


@rewrites(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lowest of the commonest values, at its last index, as on a CPU."""
    values, indices = sort(x, dim)
    if x.ndim == 0:
        return values, indices
    places = torch.ones_like(indices).cumsum(dim)
    starts = torch.where(values != values.roll(1, dim), places, 1)
    return _at(values, indices, (places - starts.cummax(dim).values).argmax(dim, keepdim=True), dim, keepdim)


def _at(values: Tensor, indices: Tensor, rank: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    if values.ndim == 0:
        return values, indices
    values, indices = (each.gather(dim, rank.narrow(dim, 0, 1)) for each in (values, indices))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))

"""Sorting and selection. Of equal values, the one with the lowest index comes first."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.runtime.checks import require
from bi_compile.passes.registry import rewrites

aten = torch.ops.aten
GROUP, LONG_ROW = 8, 1024  # elements


@rewrites(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return NotImplemented if stable else aten.sort.stable(x, stable=True, dim=dim, descending=descending)


def _sorted_numbers(x: Tensor, dim: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    require(x.dtype != torch.bool, "a dtype other than bool")
    return sort(x, dim, descending)


@rewrites(aten.topk.default)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    has_groups = x.is_cpu and x.ndim and largest and x.is_floating_point()
    if has_groups and guard_or_false((x.shape[dim] >= LONG_ROW) & (x.shape[dim] >= 4 * GROUP * k)):
        return _top_of_groups(x.movedim(dim, -1), k, dim)
    values, indices = _sorted_numbers(x, dim, largest)
    if x.ndim == 0:
        return values, indices
    dense = torch.contiguous_format  # `contiguous` would guard on whether there is one row
    return values.narrow(dim, 0, k).clone(memory_format=dense), indices.narrow(dim, 0, k).clone(memory_format=dense)


def _top_of_groups(x: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    """Only k groups are sorted. Their maxima are k elements that come before all those of any other group."""
    groups = aten.constant_pad_nd(x, [0, -x.shape[-1] % GROUP], -math.inf).unflatten(-1, (-1, GROUP))
    best = sort(topk(groups.amax(-1), k)[1])[0][..., None]
    values, places = sort(groups.gather(-2, best.expand(*best.shape[:-1], GROUP)).flatten(-2), -1, True)
    indices = best[..., 0].gather(-1, places[..., :k] // GROUP) * GROUP + places[..., :k] % GROUP
    values, indices = (each.movedim(-1, dim) for each in (values[..., :k], indices))
    return values.clone(memory_format=torch.contiguous_format), indices.clone(memory_format=torch.contiguous_format)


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

"""Sums into chosen places. Each place is one exact sum of its old value and its terms, whatever the others get."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bi_compile.kernels.exact_sum import exact_scatter_sum
from bi_compile.passes.rules.reductions import widened
from bi_compile.passes.table import intercepts, rewrites

aten = torch.ops.aten


def _places(x: Tensor) -> Tensor:
    """Each element's number. Indexing this as the operator indexes `x` tells where each term goes."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _added(x: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    old = widened(x).flatten()
    terms = torch.cat([old, terms.to(x.device, old.dtype).expand(places.shape).flatten()])
    total = exact_scatter_sum(terms, torch.cat([_places(old), places.flatten()]), old)
    return aten.copy(torch.empty_like(x), total.view(x.shape))


@rewrites(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if not accumulate or not x.is_floating_point():
        return NotImplemented
    if all(index is None or index.dtype in (torch.bool, torch.uint8) for index in indices):  # no place comes twice
        return aten.index_put(x, indices, aten.index(x, indices) + values)
    return _added(x, aten.index(_places(x), indices), values)


@rewrites(aten._unsafe_masked_index_put_accumulate.default)
def masked_index_put(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    inside = [None if i is None else i.clamp(-size, size - 1) for i, size in zip(indices, x.shape, strict=False)]
    return index_put(x, inside, torch.where(mask, values, 0), accumulate=True)


@rewrites(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return aten.index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).view(x.shape)


@rewrites(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return _added(x, _places(x).index_select(dim, index), source if alpha == 1 else widened(source) * alpha)


@rewrites(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    if index.numel() == 0:
        return x.clone()
    used = source[tuple(slice(size) for size in index.shape)] if source.ndim else source
    return _added(x, _places(x).gather(dim, index), used)


@rewrites(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not x.is_floating_point() or reduce not in ("sum", "mean"):
        return NotImplemented
    counts = torch.zeros_like(x, dtype=torch.long).scatter_add(dim, index, torch.ones_like(index, dtype=torch.long))
    total = scatter_add(widened(x if include_self else torch.where(counts > 0, 0, x)), dim, index, source)
    return (total / (counts + include_self).clamp(min=1) if reduce == "mean" else total).to(x.dtype)


@rewrites(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return scatter_add(x, dim, index, source) if reduce == "add" else NotImplemented


@intercepts(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Modes 0, 1 and 2 are sum, mean and max. The other results serve only PyTorch's own backward."""
    count = offsets.shape[0] - int(include_last_offset)
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0], device=indices.device), right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % weight.shape[0], count, bags)  # a spare bag, which is dropped
    rows = widened(torch.embedding(weight, indices, -1, scale_grad_by_freq, sparse))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    reduce, places = ("sum", "mean", "amax")[mode], bags[:, None].expand(rows.shape)
    result = rows.new_zeros(count + 1, rows.shape[1]).scatter_reduce(0, places, rows, reduce, include_self=False)
    return result[:count].to(weight.dtype, copy=True), *(offsets.new_empty(0) for _ in range(3))

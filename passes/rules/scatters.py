"""Sums into chosen places. Each place is one exact sum of its old value and its terms, whatever the others get."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from bi_compile.kernels.indexing.op import in_range, refuse
from bi_compile.kernels.reduce.op import exact_scatter_sum, needs_limbs
from bi_compile.kernels.reduce.rows_op import NARROW_FLOATS, add_rows
from bi_compile.kernels.runtime.checks import INDICES, alike, floats, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.kernels.runtime.private.core import canonicalize_dim, decompositions
from bi_compile.passes.nodes import size_hint
from bi_compile.passes.registry import intercepts, rewrites
from bi_compile.passes.rules.precision import widened

aten = torch.ops.aten
MASKS = (torch.bool, torch.uint8)
LEAST_COLUMNS = {"cpu": 8, "cuda": 128}  # for `add_rows`, whose vectors or threads run along a row


def _places(x: Tensor) -> Tensor:
    """Each element's number. Indexing this as the operator indexes `x` tells where each term goes."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim] if x.ndim else 1


def _added(x: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    terms = terms.to(x.device, accumulator_type(x.dtype)).expand(places.shape)
    total = _rows_added(x.reshape(x.numel(), 1), places.flatten(), terms.reshape(places.numel(), 1))
    return aten.copy(torch.empty_like(x), total.view(x.shape))


def _rows_added(x: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """For a matrix `x`, and wide `terms` with one row for each of `rows`.

    All ways give the same bits. The last spares a large `x`, such as the logits or an embedding table, from
    accumulators for rows that get nothing.
    """
    if guard_or_false(terms.numel() == 0):
        return x + 0.0
    has_kernel = x.dtype in NARROW_FLOATS and size_hint(x.shape[1]) >= LEAST_COLUMNS.get(x.device.type, math.inf)
    if has_kernel and (x.is_cpu or not needs_limbs(rows.shape[0] + 1)):
        return add_rows(x, rows, terms)
    if size_hint(x.shape[0]) <= 8 * size_hint(rows.shape[0]):
        return _row_sums(widened(x), rows, terms).to(x.dtype)
    touched = rows.sort().values
    slots = torch.searchsorted(touched, rows)
    return aten.index_put(x + 0.0, [rows], _row_sums(widened(x[touched]), slots, terms)[slots].to(x.dtype))


def _row_sums(old: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    rows = rows.clamp(-old.shape[0] - 1, old.shape[0])  # so that one that is out of range stays so
    places = torch.cat([_places(old), rows[:, None] * old.shape[1] + torch.arange(old.shape[1], device=old.device)])
    return exact_scatter_sum(torch.cat([old, terms]).flatten(), places.flatten(), old.flatten()).view(old.shape)


@rewrites(aten.embedding_dense_backward.default)
def embedding_backward(gradient: Tensor, ids: Tensor, count: int, padding_idx: int, scale_grad_by_freq: bool) -> Tensor:
    if gradient.is_cuda:  # the CPU's kernel takes integers too
        floats(gradient)
    typed("indices", ids, INDICES)
    ids, size = ids.flatten().long(), gradient.shape[-1]
    terms = widened(gradient).reshape(ids.shape[0], size)
    if scale_grad_by_freq:
        terms = terms / ids.new_zeros(count).scatter_add(0, ids, torch.ones_like(ids))[ids, None]
    terms = torch.where((ids == padding_idx)[:, None], 0, terms)
    return _rows_added(gradient.new_zeros(size).expand(count, size), ids, terms)


@rewrites(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
def replication_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    alike(gradient, x)
    total = widened(gradient)
    for dim, before in zip((-1, -2, -3), padding[::2], strict=False):
        sources = (torch.arange(total.shape[dim], device=x.device) - before).clamp(0, x.shape[dim] - 1)
        total = total.new_zeros(*total.shape[:dim], *x.shape[dim:]).index_add(dim, sources, total)
    return total.to(x.dtype)


@rewrites(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if not accumulate or not x.is_floating_point():
        return NotImplemented
    alike(x, values if values.ndim else values.to(x.device))
    if all(index is None or index.dtype in MASKS for index in indices):  # no place comes twice
        return aten.index_put(x, indices, aten.index(x, indices) + values)
    return _added(x, aten.index(_places(x), _inside(x, indices)), values)


@rewrites(aten._index_put_impl.default)
def index_put_in_eager(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, _: bool = False) -> Tensor:
    """What eager's backward formulas call."""
    return index_put(x, indices, values, accumulate)


def _inside(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    checked, dim = [], 0
    for index in indices:
        if index is None or index.dtype in MASKS:
            checked.append(index)
        else:
            checked.append(in_range("index_put", index, x.shape[dim], from_end=True))
        dim += index.ndim if index is not None and index.dtype in MASKS else 1
    return checked


@rewrites(aten._unsafe_masked_index_put_accumulate.default)
def masked_index_put(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    inside = [None if i is None else i.clamp(-size, size - 1) for i, size in zip(indices, x.shape, strict=False)]
    return index_put(x, inside, torch.where(mask, values, 0), accumulate=True)


@rewrites(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    alike(x, source)
    same_device(x, index)
    typed("index", index, [torch.long])
    require(index.numel() == source.numel(), "as many elements in the index as in the source")
    index = in_range("put", index, x.numel(), from_end=True)
    return aten.index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).view(x.shape)


@rewrites(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    alike(x, source)
    same_device(x, index)
    dim = canonicalize_dim(x.ndim, dim)
    require(index.ndim <= 1 and index.numel() == _size(source, dim), "a vector of one index for each slice of source")
    if x.ndim and source.ndim:
        shaped("source", source, *x.shape[:dim], source.shape[dim], *x.shape[dim + 1 :])
    index = in_range("index_add", index, _size(x, dim))
    if not x.is_floating_point():
        return decompositions.index_add(x, dim, index, source, alpha=bool(alpha) if x.dtype == torch.bool else alpha)
    terms = widened(source) if alpha == 1 else widened(source) * alpha
    if not (x.ndim and source.ndim):
        return _added(x, _places(x).index_select(dim, index), terms)
    slices = x.movedim(dim, 0)
    old, new = (each.reshape(each.shape[0], math.prod(slices.shape[1:])) for each in (slices, terms.movedim(dim, 0)))
    total = _rows_added(old, index.flatten().long(), new)
    total = total.view(slices.shape).movedim(0, dim)
    lies_alike = statically_known_true(sym_eq(total.stride(), x.stride()))
    return total if lies_alike else aten.copy(torch.empty_like(x), total)


@rewrites(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return _scattered(x, dim, _checked("scatter_add", x, dim, index, source), source)


def _checked(operator: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The index of a scatter."""
    alike(x, source)
    same_device(x, index)
    if index.numel() == 0:
        return index.long()
    require(max(x.ndim, 1) == max(index.ndim, 1) == max(source.ndim, 1), "tensors of one rank")
    for axis, size in enumerate(index.shape):
        require(size <= _size(source, axis), "an index no larger than the source")
    return in_range(operator, index, _size(x, dim))


def _scattered(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if index.numel() == 0:
        return x.clone()
    used = source[tuple(slice(size) for size in index.shape or [1])] if source.ndim else source
    used = used.reshape(index.shape)
    if x.ndim and statically_known_true(sym_eq(index.shape, x.narrow(dim, 0, 1).shape)):
        hit = x.gather(dim, index)  # one term for each line, as in the gradient of a chosen token's logit
        return aten.copy(
            torch.empty_like(x), torch.where(_one_hot(x, dim, index), _added(hit, _places(hit), used), x + 0.0)
        )
    return _added(x, _places(x).gather(dim, index), used)


def _one_hot(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Unlike a scatter, it is fused into its readers, and needs no buffer of the size of `x`."""
    return index == torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


@rewrites(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    """PyTorch's own decomposition, behind eager's checks. It ignores the class -1, which `in_range` never gives."""
    floats(x, weight)
    same_device(x, target)
    typed("target", target, (torch.long, torch.uint8))
    dim, counted = min(1, x.ndim - 1), target.long() != ignored
    shaped("target", target.squeeze() if x.ndim == 1 else target, *x.shape[:dim], *x.shape[dim + 1 :])
    if weight is not None:
        shaped("weight", weight, x.shape[dim])
    classes = in_range("nll_loss", torch.where(counted, target.long(), 0), x.shape[dim])
    return decompositions.nll_loss2d_forward(x, torch.where(counted, classes, -1), weight, reduction, -1)


@rewrites(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """Reductions 0, 1 and 2 are none, mean and sum."""
    alike(gradient, x, weight, total_weight if reduction == 1 else None)
    same_device(x, target, total_weight)
    typed("target", target, (torch.long, torch.uint8))
    dim, counted = min(1, x.ndim - 1), target != ignored
    terms = gradient / total_weight if reduction == 1 else gradient
    terms = terms if weight is None else terms * weight[torch.where(counted, target, 0).long()]
    terms, target = (
        each.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for each in (torch.where(counted, -terms, 0), target)
    )
    return torch.where(_one_hot(x, dim, target), terms, 0)


@rewrites(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not x.is_floating_point() or reduce not in ("sum", "mean"):
        return NotImplemented
    index = _checked("scatter_reduce", x, dim, index, source)
    counts = torch.zeros_like(x, dtype=torch.long).scatter_add(dim, index, torch.ones_like(index, dtype=torch.long))
    total = _scattered(widened(x if include_self else torch.where(counts > 0, 0, x)), dim, index, source)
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
    floats(weight, per_sample_weights)
    same_device(weight, indices, offsets)
    require(not offsets.is_floating_point() and offsets.ndim == 1, "a vector of integers as offsets")
    if per_sample_weights is not None:
        require(mode == 0, "per_sample_weights only with a sum")
        shaped("per_sample_weights", per_sample_weights, *indices.shape)
    if offsets.is_cpu:
        late = (torch.arange(offsets.shape[0], device=offsets.device) == 0) & (offsets != 0)
        bad = late | (offsets < torch.cat([offsets[:1], offsets[:-1]])) | (offsets > indices.shape[0])
        offsets = refuse(offsets, bad, "embedding_bag: offsets must rise from 0 and stay within the indices")
    indices, count = in_range("embedding_bag", indices, weight.shape[0]), offsets.shape[0] - int(include_last_offset)
    bags = torch.searchsorted(offsets.long(), torch.arange(indices.shape[0], device=indices.device), right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % weight.shape[0], count, bags)  # a spare bag, which is dropped
    rows = widened(torch.embedding(weight, indices, -1, scale_grad_by_freq, sparse))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    reduce, places = ("sum", "mean", "amax")[mode], bags[:, None].expand(rows.shape)
    result = rows.new_zeros(count + 1, rows.shape[1]).scatter_reduce(0, places, rows, reduce, include_self=False)
    return result[:count].to(weight.dtype, copy=True), *(offsets.new_empty(0) for _ in range(3))

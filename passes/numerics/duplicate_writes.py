"""Decides which of several writes to one place stays. Inductor leaves that to its threads."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from bi_compile.kernels.runtime.library import define, like_first
from bi_compile.passes.inductor.inlining import inline_before
from bi_compile.passes.nodes import arguments, named, set_arguments, size_hint, value

aten, prims = torch.ops.aten, torch.ops.prims
MASKS = (torch.bool, torch.uint8)
PLACES_PER_WRITE = 32  # above this, sorting the writes is cheaper than a table of all places


def let_the_last_write_win(graph: Graph) -> None:
    """Before: x[index] = values. After: the same, but all writes to a place carry the last one's value."""
    for node in list(graph.nodes):
        if node.target is aten.scatter.src:
            x, dim, index, values = arguments(node, "self", "dim", "index", "src")
            if _is_several(index) and _is_several(values) and _may_repeat(index, dim, value(x).shape[dim]):
                set_arguments(node, src=inline_before(node, functools.partial(_scattered, dim), x, index, values))
        elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
            x, indices, values, accumulate = arguments(node, "self", "indices", "values", "accumulate")
            given = {dim: index for dim, index in enumerate(indices) if index is not None}
            lists = {dim: each for dim, each in given.items() if _is_several(each) and value(each).dtype not in MASKS}
            if accumulate or not lists or not _is_several(values):
                continue
            if any(value(index).dtype in MASKS for index in given.values()):
                node.target, node.args, node.kwargs = put_beside_masks, (x, indices, values), {}
            elif _may_collide(value(x).shape, lists):
                last = inline_before(node, functools.partial(_put, [*given]), x, values, *given.values())
                set_arguments(node, values=last)


@define("(Tensor x, Tensor?[] indices, Tensor values) -> Tensor", like_first, tags=(torch.Tag.cudagraph_unsafe,))
def put_beside_masks(x: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    """A mask that holds one True is broadcast, and so tells no writes apart. Only the data say whether it does."""
    return aten.index_put_(x.clone(), *_for_index_put(x, indices, values)[1:])


def _for_index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    is_list = [index is not None and index.numel() > 1 and index.dtype not in MASKS for index in indices]
    if accumulate or values.numel() <= 1 or not any(is_list) or x.numel() == 0:
        return x, indices, values, accumulate
    places: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in MASKS:
            places.append(index)
        elif index.shape == x.shape[len(places) :][: index.ndim]:
            places += index.nonzero().unbind(1)
        else:
            raise IndexError(f"A mask of shape {[*index.shape]} does not fit a tensor of shape {[*x.shape]}")
    given = {dim: index for dim, index in enumerate(places) if index is not None}
    return x, places, _put([*given], x, values.to(x.device), *given.values()), False


def _for_scatter(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    is_several = index.numel() > 1 and index.shape[dim] > 1 and index.ndim == values.ndim and x.numel() > 0
    return x, dim, index, _scattered(dim, x, index % x.shape[dim], values) if is_several else values


def _for_index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    is_several = index.ndim == 1 and len(index) > 1 and values.shape[dim] == len(index) and x.numel() > 0
    return x, dim, index, _put([dim % x.ndim], x, values, index) if is_several else values


# For real tensors: the arguments with which the stock kernel lets the last write win.
LAST_WRITES: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: _for_index_put,
    aten._unsafe_index_put.default: _for_index_put,
    aten._index_put_impl.default: _for_index_put,
    aten.scatter.src: _for_scatter,
    aten.index_copy.default: _for_index_copy,
}


def _scattered(dim: int, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    shape = [*index.shape]
    shape[dim] = 1
    lines = torch.arange(math.prod(shape), device=x.device).view(shape)
    turns = _last_turns((lines * x.shape[dim] + index).flatten(), lines.numel() * x.shape[dim])
    return values[tuple(map(slice, index.shape))].flatten()[turns].view(index.shape)


def _put(dims: list[int], x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    places = x.new_zeros((), dtype=torch.long)
    for dim, index in zip(dims, indices, strict=True):
        places = places * x.shape[dim] + index.to(x.device, torch.long) % x.shape[dim]
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # indices that lie apart put their dimensions first
    others = [size for dim, size in enumerate(x.shape) if dim not in dims]
    shape = [*others[:start], *places.shape, *others[start:]]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    turns = _last_turns(places.flatten(), math.prod(x.shape[dim] for dim in dims))
    return values.flatten(start, start + places.ndim - 1).index_select(start, turns).view(shape)


def _last_turns(places: Tensor, count: int) -> Tensor:
    """For each of `places`, which are below `count`, the position of the last one that equals it."""
    if size_hint(count) > PLACES_PER_WRITE * size_hint(places.shape[0]):
        ordered, turns = places.sort(stable=True)
        return turns[torch.searchsorted(ordered, places, right=True) - 1]
    turns = torch.arange(places.shape[0], device=places.device)
    return turns.new_zeros(count).scatter_reduce(0, places, turns, "amax")[places]


def _is_several(node: Node) -> bool:
    return isinstance(value(node), Tensor) and not statically_known_true(value(node).numel() <= 1)


def _may_collide(shape: Sequence[int], lists: dict[int, Node]) -> bool:
    flat = all(value(index).ndim == 1 for index in lists.values())
    return not flat or all(_may_repeat(index, 0, shape[dim]) for dim, index in lists.items())


def _may_repeat(index: Node, dim: int, size: int) -> bool:
    """A run of positions that is longer than `size` may reach a place from both ends."""
    count = value(index).shape[dim]
    if statically_known_true(count <= 1) or _is_order(index, dim):
        return False
    return not (_is_run(index) and guard_or_false(count <= size))


def _is_run(index: Any) -> bool:
    """Consecutive positions, as in a KV cache."""
    if index.target is aten.add.Tensor and named(index).alpha == 1 and named(index).self is not named(index).other:
        runs = [each for each in index.all_input_nodes if _is_several(each)]
        return len(runs) == 1 and value(index).ndim == 1 and _is_run(runs[0])
    if index.target is aten.clone.default or (index.target is aten.slice.Tensor and named(index).step == 1):
        return _is_run(index.args[0])
    return index.target is prims.iota.default and index.kwargs["step"] == 1


def _is_order(index: Any, dim: int) -> bool:
    """The indices of a sort along `dim`, as in a router."""
    if index.target in (aten.slice.Tensor, aten.clone.default):
        return _is_order(index.args[0], dim)
    if index.target is not operator.getitem or index.args[0].target is not aten.sort.stable:
        return False
    sort, result = index.args
    return result == 1 and (named(sort).dim - dim) % value(index).ndim == 0

"""Settles which of several writes to one place stays. Inductor leaves that to its threads."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.passes.inductor.inlining import inline_before
from bi_compile.passes.nodes import value

aten, prims = torch.ops.aten, torch.ops.prims


def let_the_last_write_win(graph: Graph) -> None:
    """Before: x[index] = values. After: the same, but all writes to a place carry the last one's value."""
    for node in list(graph.nodes):
        if node.target is aten.scatter.src:
            x, dim, index, values = node.args
            if value(index).ndim and _may_differ(values) and _may_repeat(index, dim):
                node.update_arg(3, inline_before(node, functools.partial(_scattered, dim), x, index, values))
        elif node.target in (aten.index_put.default, aten._unsafe_index_put.default):
            x, indices, values, *accumulate = node.args
            given = {dim: index for dim, index in enumerate(indices) if index is not None}
            adds = any(accumulate) or node.kwargs.get("accumulate")
            if not adds and _may_differ(values) and _may_collide(list(given.values())):
                node.update_arg(2, inline_before(node, functools.partial(_put, [*given]), x, values, *given.values()))


def _scattered(dim: int, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return values.gather(dim, _last_turns(x.shape, dim, index))


def _put(dims: list[int], x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    places = x.new_zeros((), dtype=torch.long)
    for dim, index in zip(dims, indices, strict=True):
        places = places * x.shape[dim] + index.to(x.device) % x.shape[dim]
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # indices that lie apart put their dimensions first
    others = [size for dim, size in enumerate(x.shape) if dim not in dims]
    shape = [*others[:start], *places.shape, *others[start:]]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    turns = _last_turns([math.prod(x.shape[dim] for dim in dims)], 0, places.flatten())
    return values.flatten(start, start + places.ndim - 1).index_select(start, turns).view(shape)


def _last_turns(shape: Sequence[int], dim: int, places: Tensor) -> Tensor:
    """For each of `places`, the position along `dim` of the last one that equals it."""
    turns = torch.arange(places.shape[dim], device=places.device).expand_as(places.movedim(dim, -1)).movedim(-1, dim)
    return turns.new_zeros(shape).scatter_reduce(dim, places.long(), turns, "amax").gather(dim, places)


def _may_differ(values: Node) -> bool:
    return not statically_known_true(value(values).numel() <= 1)


def _may_collide(indices: list[Node]) -> bool:
    """A mask names no place twice."""
    if any(index.dtype in (torch.bool, torch.uint8) for index in value(indices)):
        return False
    lists = [index for index in indices if _may_differ(index)]
    return any(value(index).ndim > 1 for index in lists) or (bool(lists) and all(_may_repeat(i, 0) for i in lists))


def _may_repeat(index: Any, dim: int) -> bool:
    """False for a run of positions, as in a KV cache, and for the order from a sort, as in a router."""
    shape, source = value(index).shape, next(iter(index.args), index)
    if statically_known_true(shape[dim] <= 1) or (index.target is prims.iota.default and index.kwargs["step"] == 1):
        return False
    if index.target is operator.getitem and source.target is aten.sort.stable:
        return (source.kwargs.get("dim", -1) - dim) % len(shape) != 0
    if index.target is aten.add.Tensor and not index.kwargs:
        runs = [each for each in index.all_input_nodes if isinstance(value(each), Tensor) and _may_differ(each)]
        single = len(runs) == 1 and index.args[0] is not index.args[1] and value(runs[0]).ndim == len(shape)
        return not single or _may_repeat(runs[0], dim)
    return index.target not in (aten.slice.Tensor, aten.clone.default) or _may_repeat(source, dim)

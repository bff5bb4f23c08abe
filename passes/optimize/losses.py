"""Spares the gradient of a loss two passes over the logits."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.pointwise.op import realize
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.passes.nodes import call_before, calls, named, set_arguments, value

aten, prims = torch.ops.aten, torch.ops.prims
convert = prims.convert_element_type.default


def sum_one_hot_rows(graph: Graph) -> None:
    """Before: the sum of `where(index == arange(n), term, 0)` along n. After: that of the term, if it has a place."""
    for node in calls(graph, exact_sum):
        x, (dim, *other_dims), mean, _ = node.args
        chosen = x.args[0] if x.target is convert else x
        if mean or other_dims or chosen.target is not aten.where.self:
            continue
        hit, term, zero = chosen.args
        if hit.target is not aten.eq.Tensor or zero.target is not aten.scalar_tensor.default or zero.args[0] != 0:
            continue
        index, places = hit.args
        length = _length_counted(places, dim - value(x).ndim)
        if length is not None and all(_is_flat(each, x, dim) for each in (index, term)) and _is_long(index):
            hit.replace_input_with(index, call_before(hit, realize, index))  # or each logit works out its label's place
            bounds = call_before(node, aten.ge.Scalar, index, 0), call_before(node, aten.lt.Scalar, index, length)
            single = call_before(
                node, aten.where.self, call_before(node, aten.logical_and.default, *bounds), term, zero
            )
            set_arguments(node, x=call_before(node, convert, single, value(x).dtype))


def _length_counted(places: Node, dim: int) -> Any:
    """If it is 0, 1, 2 and so on along that dimension, which counts from the end."""
    source: Any = places.args[0] if places.target in (aten.view.default, aten.reshape.default) else places
    if source.target is not prims.iota.default or not _is_long(source) or value(places).ndim < -dim:
        return None
    given, size = named(source), value(places).shape[dim]
    counts = (given.start, given.step) == (0, 1) and statically_known_true(size == value(source).numel())
    return given.length if counts else None


def _is_flat(operand: Node, x: Node, dim: int) -> bool:
    return value(operand).ndim == value(x).ndim and statically_known_true(value(operand).shape[dim] == 1)


def _is_long(node: Node) -> bool:
    return value(node).dtype == torch.int64

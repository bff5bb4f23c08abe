"""Spares the kernels that Inductor generates some work, and changes no bit."""

import operator
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from bi_compile.kernels.pointwise.op import realize
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.passes.inductor.inlining import inline_before
from bi_compile.passes.nodes import (
    arguments,
    call_before,
    calls,
    identity,
    is_contiguous,
    named,
    set_arguments,
    size_hint,
    tensors,
    value,
)
from bi_compile.passes.optimize.decode_steps import is_decode_step

aten = torch.ops.aten
_COSTLY = {aten.sin, aten.cos, aten.sqrt, aten.rsqrt, aten.reciprocal, aten.div, aten.exp, aten.log, aten.pow}
_CONVERT, _STORE = torch.ops.prims.convert_element_type.default, torch.ops.prims.inductor_force_stride_order.default
_FOR_ANY_STRIDES = aten.reshape.default, aten.permute.default  # views
_LARGE = 2**20  # elements, from which on a kernel takes longer than its launch
_LONG_ROW, _PIECE = 8192, 128


def mark_sums_of_squares(graph: Graph) -> None:
    for node in calls(graph, exact_sum):
        terms = named(node).x
        product = terms.target is aten.mul.Tensor and named(terms).self is named(terms).other
        if product or (terms.target is aten.pow.Tensor_Scalar and named(terms).exponent == 2):
            set_arguments(node, terms="squares")


def realize_costly_broadcasts(graph: Graph) -> None:
    """Inductor would work out a rotary cosine for each head, and a BatchNorm's root for each pixel.

    All layers read one stored copy. What comes from a sum is left alone, since it is fused with that sum.
    """
    if _reads_storage(graph):
        return
    costly: set[Node] = set()
    summed: set[Node] = set()
    stored: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if node.target in (exact_sum, aten.amax.default):
            summed.add(node)
        elif tensors(node) and (_is_elementwise(node) or _moves_values(node)):
            for operand in [each for each in node.all_input_nodes if each in costly and each not in summed]:
                if isinstance(value(operand), Tensor) and _size(node) >= max(_LARGE, 8 * _size(operand)):
                    if (key := identity(operand)) not in stored:
                        stored[key] = inline_before(node, _stored, operand)
                    node.replace_input_with(operand, stored[key])
            if summed.intersection(node.all_input_nodes):
                summed.add(node)
            if costly.intersection(node.all_input_nodes) or getattr(node.target, "overloadpacket", None) in _COSTLY:
                costly.add(node)


def _stored(x: Tensor) -> Tensor:
    """Inductor would give a rotary table the order of its angles, which are transposed."""
    return _STORE(realize(x), x.stride()) if is_contiguous(x) else realize(x)


def realize_factors_of_rotated_norms(graph: Graph) -> None:
    """A norm and the `rotate_half` behind it are then one kernel. Inductor would store the rows between, in float32."""
    halves = (node.args[0] for node in calls(graph, aten.neg.default) if value(node).is_cuda)
    rotated = {node for node in halves if node.target is aten.slice.Tensor}
    for node in reversed(graph.nodes):
        for operand in node.all_input_nodes if node in rotated else ():
            if operand.target is aten.rsqrt.default:
                node.replace_input_with(operand, call_before(node, realize, operand))
            elif operand.target in (aten.mul.Tensor, aten.permute.default, _CONVERT):
                rotated.add(operand)


def spread_long_extremes(graph: Graph) -> None:
    """In decode, the scale of a quantized MLP row would leave its whole activation to one or two programs."""
    for node in calls(graph, aten.amax.default, aten.amin.default) if is_decode_step(graph) else ():
        x, dims = arguments(node, "self", "dim")
        *rows, length = value(x).shape or [1]
        is_long = isinstance(length, int) and length > _LONG_ROW and length % _PIECE == 0
        if is_long and [*dims] in ([-1], [len(rows)]):
            pieces = call_before(node, aten.unfold.default, x, len(rows), _PIECE, _PIECE)
            set_arguments(node, self=call_before(node, node.target, pieces, [-1]))


def reuse_realized_inputs(graph: Graph) -> None:
    """The input of a convolution or a group norm is stored anyway. Other readers would have a second copy stored."""
    order = {node: place for place, node in enumerate(graph.nodes)}
    for copy in [] if _reads_storage(graph) else calls(graph, _STORE):
        source = copy.args[0]
        if is_only_read(source):
            for reader in [each for each in source.users if order[each] > order[copy] and each.target is not _STORE]:
                reader.replace_input_with(source, copy)


def is_only_read(source: Node) -> bool:
    """Then a stored copy can stand in for it. Inductor does not know that the two share memory, and might write one."""
    return _computes(source) and all(user.target is _STORE or _only_reads(user) for user in source.users)


def _computes(node: Node) -> bool:
    """Whether Inductor writes the loop, and the result has memory of its own."""
    return _is_elementwise(node) or node.target in (_CONVERT, aten.cat.default)


def _only_reads(node: Node) -> bool:
    return all(map(_only_reads, node.users)) if node.target in _FOR_ANY_STRIDES else _computes(node)


def _reads_storage(graph: Graph) -> bool:
    """Then a copy of a tensor cannot stand in for it."""
    return any("as_strided" in str(node.target) for node in graph.nodes)


def _is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _moves_values(node: Node) -> bool:
    return _is_view(node) or node.target is _CONVERT


def _is_view(node: Node) -> bool:
    """Or a list of views, or one of those."""
    return (
        _is_view(node.all_input_nodes[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)
    )


def _size(node: Node) -> int:
    return max(size_hint(x.numel()) for x in tensors(node))

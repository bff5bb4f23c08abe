"""Passes that save launches or work, and change no bit."""

import operator
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.exact_sum import exact_sum
from bi_compile.kernels.matmul import matmul, matmuls
from bi_compile.passes.inductor.lowerings import stored
from bi_compile.passes.nodes import call_before, identity, usual_size, value

aten = torch.ops.aten
_COSTLY = {aten.sin, aten.cos, aten.sqrt, aten.rsqrt, aten.reciprocal, aten.div, aten.exp, aten.log, aten.pow}
_LARGE = 2**20  # elements, from which on a kernel takes longer than its launch


def group_sibling_products(graph: Graph) -> None:
    """Before: x @ q, x @ k and x @ v. After: one operator for all, which needs no copy of the weights."""
    families: dict[Hashable, list[Node]] = {}
    for node in [node for node in graph.nodes if node.target is matmul]:
        a, b, bias, dtype, tf32 = node.args
        rows = value(a)
        fits = rows.is_cuda and rows.ndim == 2 and rows.dtype == dtype and not statically_known_true(rows.shape[0] > 32)
        if fits and _views_of_an_input(b) and (bias is None or _is_row(bias, value(b))):
            families.setdefault((identity(a), bias is None, tf32), []).append(node)
    groups = [family[start : start + 3] for family in families.values() for start in range(0, len(family) - 1, 3)]
    order = {node: place for place, node in enumerate(graph.nodes)}
    for group in groups:
        first, matrices = group[0], [node.args[1] for node in group]
        biases = [node.args[2] for node in group if node.args[2] is not None]
        for view in (view for operand in (*matrices, *biases) for view in _views_of_an_input(operand)):
            if view.op != "placeholder" and order[view] > order[first]:
                first.prepend(view)
                order[view] = order[first]
        products = call_before(first, matmuls, first.args[0], matrices, biases, first.args[4])
        for place, node in enumerate(group):
            node.replace_all_uses_with(call_before(first, operator.getitem, products, place))


def _is_row(bias: object, b: Tensor) -> bool:
    return (
        bool(_views_of_an_input(bias))
        and value(bias).ndim == 1
        and statically_known_true(value(bias).shape[0] == b.shape[1])
    )


def _views_of_an_input(node: object) -> list[Node]:
    """From the input on to `node`, or nothing if it is no such view."""
    if not isinstance(node, Node) or node.op == "placeholder":
        return [node] if isinstance(node, Node) else []
    if not getattr(node.target, "is_view", False) or len(node.all_input_nodes) != 1:
        return []
    before = _views_of_an_input(node.all_input_nodes[0])
    return before and [*before, node]


def mark_sums_of_squares(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=exact_sum):
        terms = node.args[0]
        product = terms.target is aten.mul.Tensor and terms.args[0] is terms.args[1]
        if product or (terms.target is aten.pow.Tensor_Scalar and terms.args[1] == 2):
            node.update_arg(3, "squares")


def store_costly_broadcasts(graph: Graph) -> None:
    """Inductor would work out a rotary cosine for each head, and a BatchNorm's root for each pixel.

    What comes from a sum is left alone, since it is fused with that sum.
    """
    if _reads_storage(graph):
        return
    costly: set[Node] = set()
    summed: set[Node] = set()
    for node in list(graph.nodes):
        if node.target in (exact_sum, aten.amax.default):
            summed.add(node)
        elif isinstance(value(node), Tensor) and (_is_pointwise(node) or _moves_values(node)):
            for operand in [each for each in node.all_input_nodes if each in costly and each not in summed]:
                if _size(node) >= max(_LARGE, 8 * _size(operand)):
                    node.replace_input_with(operand, call_before(node, stored, operand))
            if summed.intersection(node.all_input_nodes):
                summed.add(node)
            if costly.intersection(node.all_input_nodes) or getattr(node.target, "overloadpacket", None) in _COSTLY:
                costly.add(node)


def read_what_is_stored(graph: Graph) -> None:
    """A convolution's input is stored anyway. A residual connection would have a second copy of it stored.

    Inductor does not know that the two share memory, so nothing may be able to write the first in place.
    """
    order, store = {node: place for place, node in enumerate(graph.nodes)}, torch.ops.prims.inductor_force_stride_order
    for copy in [] if _reads_storage(graph) else graph.find_nodes(op="call_function", target=store.default):
        source = copy.args[0]
        readers = [user for user in source.users if user.target is not store.default]
        if all(map(_is_pointwise, (source, *readers))):
            for reader in [each for each in readers if order[each] > order[copy]]:
                reader.replace_input_with(source, copy)


def _reads_storage(graph: Graph) -> bool:
    """Then a copy of a tensor cannot stand in for it."""
    return any("as_strided" in str(node.target) for node in graph.nodes)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _moves_values(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.prims.convert_element_type.default


def _size(node: Node) -> int:
    return usual_size(value(node).numel())

"""Merges GPU products with each other, or with the gather before them."""

import operator
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul
from bi_compile.passes.nodes import call_before, calls, identity, named, value
from bi_compile.passes.numerics.anchoring import picks_matrices

aten = torch.ops.aten


def read_experts_in_place(graph: Graph) -> None:
    """Before: experts[ids] @ x[..., None], or x[:, None] @ experts[ids]. After: no copy, and the grouped bits."""
    for node, left, right in _batched_products(graph):
        for rows, gathered, dim in ((left, right, 1), (right, left, 2)):
            if rows.target is aten.unsqueeze.default and named(rows).dim in (dim, dim - 3) and picks_matrices(gathered):
                experts, ids = gathered.all_input_nodes
                experts = experts if dim == 1 else call_before(node, aten.permute.default, experts, [0, 2, 1])
                product = call_before(node, gather_matmul, named(rows).self, experts, ids, named(node).tf32)
                node.replace_all_uses_with(call_before(node, aten.unsqueeze.default, product, dim))


def _batched_products(graph: Graph) -> Iterator[tuple[Node, Node, Node]]:
    for node in calls(graph, matmul):
        left, right, bias, dtype, _ = node.args
        if node.users and value(left).is_cuda and value(left).ndim == 3 and bias is None and dtype == value(left).dtype:
            yield node, left, right


def group_sibling_products(graph: Graph) -> None:
    """Before: x @ q, x @ k and x @ v. After: one operator for all, which needs no copy of the weights."""
    families: dict[Hashable, list[Node]] = {}
    for node in calls(graph, matmul):
        a, b, bias, dtype, tf32 = node.args
        rows = value(a)
        fits = rows.is_cuda and rows.ndim == 2 and rows.dtype == dtype and not statically_known_true(rows.shape[0] > 32)
        if fits and _views_of_an_input(b) and (bias is None or _is_row(bias, value(b))):
            families.setdefault((identity(a), bias is None, bool(tf32)), []).append(node)
    groups = [family[start : start + 3] for family in families.values() for start in range(0, len(family) - 1, 3)]
    order = {node: place for place, node in enumerate(graph.nodes)}
    for group in groups:
        first, matrices = group[0], [named(node).b for node in group]
        biases = [named(node).bias for node in group if named(node).bias is not None]
        for view in (view for operand in (*matrices, *biases) for view in _views_of_an_input(operand)):
            if view.op != "placeholder" and order[view] > order[first]:
                first.prepend(view)
                order[view] = order[first]
        products = call_before(first, sibling_matmul, named(first).a, matrices, biases, named(first).tf32)
        for place, node in enumerate(group):
            node.replace_all_uses_with(call_before(first, operator.getitem, products, place))


def _is_row(bias: object, b: Tensor) -> bool:
    is_vector = bool(_views_of_an_input(bias)) and value(bias).ndim == 1
    return is_vector and statically_known_true(value(bias).shape[0] == b.shape[1])


def _views_of_an_input(node: object) -> list[Node]:
    """From the input on to `node`, or nothing if it is no such view."""
    if not isinstance(node, Node) or node.op == "placeholder":
        return [node] if isinstance(node, Node) else []
    if not getattr(node.target, "is_view", False) or len(node.all_input_nodes) != 1:
        return []
    before = _views_of_an_input(node.all_input_nodes[0])
    return before and [*before, node]

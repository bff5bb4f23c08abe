"""Merges the products of one input into one launch."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.matmul.op import FEW, matmul, sibling_matmul
from bi_compile.kernels.quantized.op import layers_in, quantized_matmul
from bi_compile.kernels.runtime.private.core import OpOverload
from bi_compile.passes.audit.classify import draws
from bi_compile.passes.nodes import arguments, call_before, calls, identity, named, value
from bi_compile.passes.optimize.decode_steps import fence_settled_products, settled_weights


def group_sibling_products(graph: Graph) -> None:
    """Before: x @ q, x @ k and x @ v. After: one operator for all, which needs no copy of the weights.

    A single product becomes that operator too if its weights are settled.
    """
    families: dict[Hashable, list[Node]] = {}
    settled = settled_weights(graph)
    for node in calls(graph, matmul):
        a, b, bias, dtype, tf32 = arguments(node, "a", "b", "bias", "out_dtype", "tf32")
        rows = value(a)
        has_many_rows = statically_known_true(rows.shape[0] > FEW)
        fits = rows.ndim == 2 and rows.dtype == dtype and not has_many_rows
        if fits and _views_of_an_input(b) and (bias is None or _is_row(bias, value(b))):
            families.setdefault((identity(a), bias is None, tf32), []).append(node)
    order = {node: place for place, node in enumerate(graph.nodes)}
    for group in _in_threes(families):
        first, matrices = group[0], [named(node).b for node in group]
        is_settled = value(first).is_cuda and settled.issuperset(matrices)
        if len(group) == 1 and not is_settled:
            continue
        biases = [named(node).bias for node in group if named(node).bias is not None]
        _move_before(first, [*matrices, *biases], order)
        products = call_before(first, sibling_matmul, named(first).a, matrices, biases, named(first).tf32, is_settled)
        for place, node in enumerate(group):
            node.replace_all_uses_with(call_before(first, operator.getitem, products, place))
    fence_settled_products(graph)


def group_quantized_products(graph: Graph) -> None:
    """The same for quantized layers. Each of those quantizes its input for itself, and one of them is left to do so."""
    products = [node for node in calls(graph, quantized_matmul) if not named(node).route]
    if not products:
        return
    families: dict[Hashable, list[Node]] = {}
    originals, settled = _first_with_each_value(graph), settled_weights(graph)
    for node in products:
        x, x_scales, _, _, layer, *settings = node.args
        if all(each is None or _views_of_an_input(each, converted=True) for each in layer):  # type: ignore[union-attr]
            families.setdefault((originals.get(x), originals.get(x_scales), *settings), []).append(node)
    order = {node: place for place, node in enumerate(graph.nodes)}
    for group in _in_threes(families):
        first, tensors = group[0], [each for node in group for each in named(node).layers]
        weights = [each for layer in layers_in(tensors) for each in layer.weight if each is not None]
        is_settled = settled.issuperset(weights)
        _move_before(first, tensors, order)
        together = call_before(first, quantized_matmul, *first.args[:4], tensors, *first.args[5:-1], is_settled)
        for place, node in enumerate(group):
            for result in [*node.users]:
                result.args = together, place
    fence_settled_products(graph)


def _in_threes(families: dict[Hashable, list[Node]]) -> list[list[Node]]:
    return [family[start : start + 3] for family in families.values() for start in range(0, len(family), 3)]


def _move_before(first: Node, operands: Sequence[Node | None], order: dict[Node, int]) -> None:
    for view in (view for operand in operands for view in _views_of_an_input(operand, converted=True)):
        if view.op != "placeholder" and order[view] > order[first]:
            first.prepend(view)
            order[view] = order[first]


def _first_with_each_value(graph: Graph) -> dict[Any, Node]:
    """For each node, the first that takes the same steps from the same nodes."""
    originals: dict[Any, Node] = {}
    known: dict[str, Node] = {}
    for node in graph.nodes:
        is_pure = isinstance(node.target, OpOverload) and not node.is_impure() and not draws(node.target)
        steps = node.target, *map_arg((node.args, node.kwargs), lambda each: [repr(identity(originals[each]))])
        originals[node] = known.setdefault(repr(steps), node) if is_pure and "empty" not in str(node.target) else node
    return originals


def _is_row(bias: object, b: Tensor) -> bool:
    is_vector = bool(_views_of_an_input(bias)) and value(bias).ndim == 1
    return is_vector and statically_known_true(value(bias).shape[0] == b.shape[1])


def _views_of_an_input(node: object, converted: bool = False) -> list[Node]:
    """From the input on to `node`, or nothing if it is no such view. If `converted`, it may change the dtype."""
    if not isinstance(node, Node) or node.op == "placeholder":
        return [node] if isinstance(node, Node) else []
    converts = converted and node.target is torch.ops.prims.convert_element_type.default
    if not (converts or getattr(node.target, "is_view", False)) or len(node.all_input_nodes) != 1:
        return []
    before = _views_of_an_input(node.all_input_nodes[0], converted)
    return before and [*before, node]

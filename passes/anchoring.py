"""Makes attention that is written by hand ignore left padding on a GPU.

A product is anchored if each row's chain starts at its first term that is not 0, and not at column 0. These passes go
by the graph's structure, never by sizes.
"""

from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from bi_compile.kernels.anchored_matmul import anchored_matmul, first_nonzero
from bi_compile.kernels.matmul import matmul
from bi_compile.passes.nodes import call_before, value
from bi_compile.passes.operators import Kind, kind_of

aten = torch.ops.aten
_KEEP_ZEROS = (aten.mul.Tensor, aten.div.Tensor, torch.ops.prims.convert_element_type.default)
_IN_GRADIENTS = (*_KEEP_ZEROS, aten.mul.Scalar, aten.sub.Tensor, aten.neg.default, torch.ops.prims.fma.default)


def anchor_weighted_sums(graph: Graph) -> None:
    """Before: softmax(scores) @ v, whose zeros from left padding shift the tensor core's groups. After: anchored."""
    for node, weights, values in batched_products(graph):
        if _comes_from_exp(weights, set(), _KEEP_ZEROS) and value(weights).shape[-1] != 0:
            starts = call_before(node, first_nonzero, weights)
            node.replace_all_uses_with(call_before(node, anchored_matmul, weights, values, starts, *node.args[3:]))


def anchor_gradients_of_weighted_sums(graph: Graph) -> None:
    """The same for the three backward products of such attention that sum over its keys or its queries.

    The gradient is 0 at padding, so the chains start where it is not. Queries are summed from one start for all keys.
    """
    gradients: set[Node] = set()
    for node in graph.nodes:
        if (node.op == "placeholder" and node.name.startswith("tangents")) or gradients.intersection(
            node.all_input_nodes
        ):
            gradients.add(node)
    for node, left, right in batched_products(graph):
        weighted = node in gradients and any(_comes_from_exp(each, set(), _IN_GRADIENTS) for each in (left, right))
        if not weighted or value(left).shape[-1] == 0 or value(node).numel() == 0:
            continue
        if right in gradients:
            columns = call_before(node, first_nonzero, call_before(node, aten.permute.default, right, [0, 2, 1]))
            starts = call_before(node, aten.amin.default, columns, [1], True)
        else:
            starts = call_before(node, first_nonzero, left)
        anchored = call_before(node, anchored_matmul, left, right, starts, *node.args[3:])
        gradients.add(anchored)
        node.replace_all_uses_with(anchored)
        graph.erase_node(node)


def batched_products(graph: Graph) -> Iterator[tuple[Node, Node, Node]]:
    for node in graph.find_nodes(op="call_function", target=matmul):
        left, right, bias, dtype, _ = node.args
        if node.users and value(left).is_cuda and value(left).ndim == 3 and bias is None and dtype == value(left).dtype:
            yield node, left, right


def _comes_from_exp(node: Node, seen: set[Node], through: Collection[object]) -> bool:
    if node.target is aten.exp.default:
        return True
    if node in seen or not (node.target in through or kind_of(node) is Kind.EXACT):
        return False
    seen.add(node)
    return any(_comes_from_exp(each, seen, through) for each in node.all_input_nodes if _is_float(each))


def _is_float(node: Node) -> bool:
    return isinstance(value(node), torch.Tensor) and value(node).is_floating_point()

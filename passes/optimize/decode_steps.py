"""Tells the graph of a decode step on a GPU, and which of its weights a product may fetch before its rows are there."""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.attention.paged_op import paged_attention
from bi_compile.kernels.attention.written_out_op import paged_written_out_attention
from bi_compile.kernels.matmul.op import FEW, matmul, sibling_matmul
from bi_compile.kernels.pointwise.op import fence
from bi_compile.kernels.quantized.op import quantized_matmul
from bi_compile.kernels.runtime.library import NAMESPACE
from bi_compile.kernels.runtime.private.inductor import static_inputs
from bi_compile.passes.nodes import call_before, calls, is_contiguous, named, tensors, value

aten = torch.ops.aten
LEAST_PRODUCTS = 8  # which repay a fence
_MOVES = operator.getitem, aten.clone.default, aten.cat.default, torch.ops.prims.convert_element_type.default
_RESTRIDES = aten.permute.default, aten.select.int, aten.slice.Tensor, aten.view.dtype
_RESHAPES = aten.reshape.default, aten.view.default


def is_paged_step(graph: Graph) -> bool:
    return bool(calls(graph, paged_attention, paged_written_out_attention))


def is_decode_step(graph: Graph) -> bool:
    """A paged one, or one whose products all have few rows."""
    products = calls(graph, matmul, sibling_matmul, quantized_matmul)
    rows = [value(node.args[0]) for node in products]
    are_few = all(x.is_cuda and statically_known_true((x.shape[0] > 0) & (x.shape[0] <= FEW)) for x in rows)
    return is_paged_step(graph) or (are_few and len(tensors(*products)) >= LEAST_PRODUCTS)


def settled_weights(graph: Graph) -> set[Node]:
    """The inputs that a decode step only reads, and the views of them that no kernel will have to copy.

    A paged step has no fence, so there they are only the model's own tensors.
    """
    inputs = graph.find_nodes(op="placeholder")
    own = [inputs[place] for place in static_inputs()] if is_paged_step(graph) else inputs * is_decode_step(graph)
    readers = {
        user for user in graph.nodes if getattr(user.target, "is_view", False) or user.target is quantized_matmul
    }
    found = {node for node in own if readers.issuperset(node.users)}
    for node in calls(graph, *_RESTRIDES, *_RESHAPES):
        if node.args[0] in found and (node.target not in _RESHAPES or is_contiguous(value(node.args[0]))):
            found.add(node)
    return found


def fence_settled_products(graph: Graph) -> None:
    """A kernel from before the graph, such as an optimizer's, may still be writing to the weights.

    A paged step needs none. It begins with a copy, which waits for all earlier work, and runs no code of the user's.
    """
    behind: set[Node] = set()
    for node in [] if is_paged_step(graph) else [*graph.nodes]:
        if node.target is fence or (behind.intersection(node.all_input_nodes) and _needs_its_operands(node)):
            behind.add(node)
        elif node.target in (sibling_matmul, quantized_matmul) and named(node).settled:
            node.update_arg(0, call_before(node, fence, node.args[0]))
            behind.add(node)


def _needs_its_operands(node: Node) -> bool:
    """So that Inductor cannot run it before them, as it can a `copy` before the tensor that it overwrites."""
    is_ours = getattr(node.target, "namespace", None) == NAMESPACE
    computes = torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not aten.copy.default
    is_known = is_ours or computes or node.target in _MOVES or getattr(node.target, "is_view", False)
    return is_known and all(statically_known_true(x.numel() > 0) for x in tensors(node))

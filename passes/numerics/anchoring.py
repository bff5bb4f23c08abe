"""Makes attention that is written by hand ignore left padding on a GPU.

Masked keys are zeros on the left of a row of weights, and they shift the groups in which a tensor core adds. An
anchored product counts its groups from each row's first term that is not 0. Only a product of two activations can sum
over padded tokens, so all of those are anchored, whatever function made their factors. No choice here follows a size.
"""

from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.matmul.anchored_op import anchored_matmul, first_nonzero
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.runtime.library import accumulator_type, on_gpu
from bi_compile.passes.nodes import call_before, calls, is_linear_layer, named, tensors, value

aten = torch.ops.aten
convert = torch.ops.prims.convert_element_type.default
_EXPONENTIALS = (aten.exp.default, aten.exp2.default, aten.sigmoid.default)
_COPIES = (convert, aten.clone.default, aten._unsafe_view.default, aten.reshape.default)


def anchor_products(graph: Graph, parameters: Collection[int]) -> None:
    """For a joint or an inference graph. `parameters` are the places of the `nn.Parameter`s among Dynamo's inputs."""
    weights, gradients = _weights(graph, parameters), _gradients(graph)
    products = {
        node: (named(node).a, named(node).b)
        for node in calls(graph, matmul)
        if on_gpu(value(node)) and not is_linear_layer(node) and weights.isdisjoint((named(node).a, named(node).b))
    }
    forward = {node: factors for node, factors in products.items() if node not in gradients}
    scores, by_right = _scores(graph, forward), {}
    for node, (a, b) in forward.items():
        right = scores[b] > scores[a]
        if value(node).ndim == 3 or _source(b if right else a).op != "placeholder":  # else it is `x @ w` and no more
            by_right[node] = right
    # A backward product is known by the factor that was saved for it.
    sources = {_source(each) for factors in forward.values() for each in factors if by_right}
    for node, (a, b) in products.items():
        saved = a if b in gradients else b
        if node in gradients and (_source(saved) in sources or (value(node).ndim == 3 and scores[saved][0])):
            by_right[node] = b in gradients
    for node, right in by_right.items():
        if not statically_known_true((value(named(node).a).shape[-1] <= 1) | (value(node).numel() == 0)):
            _anchor(node, right, node in gradients)


def _anchor(node: Node, by_right: bool, is_gradient: bool) -> None:
    """A gradient is 0 at padding. On the right it gives all rows one start: they are keys, and K runs over queries."""
    left, right, bias, dtype, tf32 = node.args
    swapped = by_right and not is_gradient

    def call(operator: object, *arguments: object, **keywords: object) -> Node:
        new = call_before(node, operator, *arguments, **keywords)
        new.meta |= {key: node.meta[key] for key in ("recompute", "ac_graph_id", "partitioner_tag") if key in node.meta}
        return new

    def transposed(x: object) -> Node:
        return call(aten.permute.default, x, [0, 2, 1] if value(x).ndim == 3 else [1, 0])

    starts = call(first_nonzero, transposed(right) if by_right else left)
    if by_right and is_gradient:
        starts = call(aten.amin.default, starts, [-1], True)
    if swapped:
        left, right = transposed(right), transposed(left)
    wide = accumulator_type(value(left).dtype)
    result = call(anchored_matmul, left, right, starts, dtype if bias is None else wide, tf32)
    if swapped:
        result = call(aten.clone.default, transposed(result), memory_format=torch.contiguous_format)
    if bias is not None:
        result = call(convert, call(aten.add.Tensor, result, call(convert, bias, wide)), dtype)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _weights(graph: Graph, parameters: Collection[int]) -> set[Node]:
    """What is computed from parameters alone, and the matrices of experts that are picked from those."""
    found = {node for node in graph.find_nodes(op="placeholder") if _place(node) in parameters}
    for node in graph.nodes:
        operands = [each for each in node.all_input_nodes if tensors(each)]
        if operands and found.issuperset(operands[:1] if picks_matrices(node) else operands):
            found.add(node)
    return found


def _place(placeholder: Node) -> int | None:
    origin = placeholder.meta.get("desc")
    while hasattr(origin, "base"):  # a part of a tensor subclass
        origin = origin.base  # type: ignore[union-attr]
    return getattr(origin, "idx", None)


def picks_matrices(node: Node) -> bool:
    if node.target is not aten.index.Tensor:
        return False
    experts, (ids, *others) = value(node.args)
    return (
        not others and experts.ndim == 3 and ids.ndim == 1 and on_gpu(ids) and ids.dtype in (torch.int32, torch.int64)
    )


def _gradients(graph: Graph) -> set[Node]:
    found = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _scores(graph: Graph, products: Collection[Node]) -> dict[Node, tuple[int, int]]:
    """The places of the last of `products` and of the last exponential that each node comes from, since any product.

    Of two factors, the higher by this measure holds the attention weights, and with them the zeros.
    """
    found: dict[Node, tuple[int, int]] = {}
    for place, node in enumerate(graph.nodes, 1):
        if node.target is matmul:
            found[node] = (place if node in products else 0, 0)
        else:
            product, exponential = max((found[each] for each in node.all_input_nodes), default=(0, 0))
            found[node] = (product, place if node.target in _EXPONENTIALS else exponential)
    return found


def _source(node: Node) -> Node:
    """The tensor of which `node` is a view or a copy."""
    while node.target in _COPIES or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node

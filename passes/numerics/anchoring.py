"""Makes attention that is written by hand ignore left padding on a GPU.

Masked keys are zeros on the left of a row of weights, and they shift the groups in which a tensor core adds. An
anchored product counts its groups from each row's first term that is not 0. Only a product of two activations can sum
over padded tokens, so all of those are anchored, whatever function made their factors. No choice here follows a size.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Parameter

from bi_compile.kernels.matmul.anchored_op import anchored_matmul, first_nonzero
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.runtime.library import accumulator_type, on_gpu
from bi_compile.kernels.runtime.private.dynamo import is_module_attribute
from bi_compile.passes.audit.classify import Kind, kind_of
from bi_compile.passes.nodes import arguments, call_before, calls, is_linear_layer, named, tensors, value
from bi_compile.passes.numerics.experts import picks_matrices

aten = torch.ops.aten
convert = torch.ops.prims.convert_element_type.default
_EXPONENTIALS = (aten.exp.default, aten.exp2.default, aten.sigmoid.default)
_COPIES = (convert, aten.clone.default, aten._unsafe_view.default, aten.reshape.default)
_KEEP_ZEROS = (convert, aten.clamp_max.default, aten.clamp_min.default, aten.pow.Tensor_Scalar, aten.relu.default)


def places_of_weights(module: GraphModule, inputs: Sequence[object]) -> list[int]:
    """For a Dynamo graph. A replica of `nn.DataParallel` holds its weights as plain attributes of its modules."""
    pairs = zip(inputs, module.graph.find_nodes(op="placeholder"), strict=True)
    return [place for place, (x, node) in enumerate(pairs) if isinstance(x, Parameter) or is_module_attribute(node)]


def anchor_products(graph: Graph, parameters: Collection[int]) -> None:
    """For a joint or an inference graph. `parameters` are the places of the model's weights among Dynamo's inputs."""
    weights, gradients = _weights(graph, parameters), _gradients(graph)
    scores, masked = _with_zeros_of(graph, lambda node: node.target in _EXPONENTIALS), _with_zeros_of(graph, _is_mask)
    products = {
        node: (a, b)
        for node, (a, b) in ((node, arguments(node, "a", "b")) for node in calls(graph, matmul))
        if on_gpu(value(node)) and not is_linear_layer(node)
        if weights.isdisjoint((a, b)) or (a in scores and a not in weights)
    }
    forward, by_right = {node: factors for node, factors in products.items() if node not in gradients}, {}
    for node, (a, b) in forward.items():
        right = (b in scores or _is_mask(_source(b))) and a not in scores and a not in masked
        # A matrix that is an input may be a weight, as under `functional_call`.
        if right or a in scores or value(node).ndim == 3 or all(_source(x).op != "placeholder" for x in (a, b)):
            by_right[node] = right
    attended = _results_of(graph, {*forward})
    # A backward product is known by the factor that was saved for it.
    sources = {_source(each) for factors in forward.values() for each in factors if by_right}
    for node, (a, b) in products.items():
        saved = a if b in gradients else b
        if node in gradients and (_source(saved) in sources or (value(node).ndim == 3 and saved in attended)):
            by_right[node] = b in gradients
    for node, right in by_right.items():
        if not statically_known_true((value(named(node).a).shape[-1] <= 1) | (value(node).numel() == 0)):
            _anchor(node, right, node in gradients)


def _anchor(node: Node, by_right: bool, is_gradient: bool) -> None:
    """A gradient is 0 at padding. On the right it gives all rows one start: they are keys, and K runs over queries."""
    left, right, bias, dtype, tf32 = arguments(node, "a", "b", "bias", "out_dtype", "tf32")
    swapped = by_right and not is_gradient

    def call(operator: object, *args: object, **kwargs: object) -> Node:
        new = call_before(node, operator, *args, **kwargs)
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


def _gradients(graph: Graph) -> set[Node]:
    found = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _results_of(graph: Graph, products: Collection[Node]) -> set[Node]:
    """What comes from one of `products` with no other product in between."""
    found = set(products)
    for node in graph.nodes:
        if node.target is not matmul and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _with_zeros_of(graph: Graph, is_origin: Callable[[Node], bool]) -> set[Node]:
    """The origins, and the floats that are 0 where an origin is."""
    found: set[Node] = set()
    for node in graph.nodes:
        if is_origin(node) or not found.isdisjoint(_passing_on_zeros(node)):
            found.add(node)
    return found


def _passing_on_zeros(node: Node) -> list[Node]:
    operands = [each for each in node.all_input_nodes if tensors(each)]
    if node.target is aten.mul.Tensor:  # a sigmoid that multiplies a tensor is a gate, and no attention weight
        return [x for x in operands if len(operands) == 1 or _source(x).target is not aten.sigmoid.default]
    if node.target is aten.div.Tensor or node.target in _KEEP_ZEROS:
        return [x for x in operands if x is node.args[0]]
    return [x for x in operands if tensors(x)[0].is_floating_point()] if kind_of(node) is Kind.EXACT else []


def _is_mask(node: Node) -> bool:
    return getattr(value(node), "dtype", None) in (torch.bool, torch.int32, torch.int64)


def _source(node: Node) -> Node:
    """The tensor of which `node` is a view or a copy."""
    while node.target in _COPIES or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node

"""Moves the activation of a feed-forward layer on a GPU into the kernel of the product before it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bi_compile.kernels.matmul.activated_op import LEAST_OUTPUTS, activated_matmul
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.pointwise.activation import Activation
from bi_compile.kernels.runtime.private.core import without_dispatch_modes
from bi_compile.passes.nodes import call_before, calls, identity, named, tensors, value
from bi_compile.passes.optimize.decode_steps import is_paged_step
from bi_compile.passes.programs import Unfusable, trace

reshape, convert = torch.ops.aten.reshape.default, torch.ops.prims.convert_element_type.default
DEVICES = {"cuda"}
MOST_STEPS = 32


def fuse_into_products(graph: Graph) -> None:
    """Before: `(silu(x @ gate) * (x @ up)) @ down`. After: `activated_matmul(x, [gate, up], ...) @ down`.

    The activation becomes a program of the eager executor, so its formula and its roundings are not written again.
    A paged step is left alone, since it is tuned for few rows.
    """
    order = {node: place for place, node in enumerate(graph.nodes)}
    for reader in [] if is_paged_step(graph) else calls(graph, matmul):
        end = named(reader).a
        out = value(end)
        is_suited = out.device.type in DEVICES and out.ndim == out.itemsize == 2
        if not is_suited or not (nodes := _activation_of(end)):
            continue
        nodes.sort(key=order.__getitem__)
        products = [node for node in nodes if node.target is matmul]
        given = [*map(named, products)]
        is_small = statically_known_true(len(given) * out.numel() < LEAST_OUTPUTS)
        if is_small or len(given) > 2 or len({(identity(each.a), each.bias is None) for each in given}) != 1:
            continue
        if all(_is_linear_layer(each, out) for each in products) and (activation := _traced(nodes, products)):
            matrices, biases = [each.b for each in given], [each.bias for each in given if each.bias is not None]
            fused = call_before(products[-1], activated_matmul, given[0].a, matrices, biases, activation.as_text())
            order[fused] = order[products[-1]]
            end.replace_all_uses_with(fused)
    graph.eliminate_dead_code()


def _activation_of(end: Node) -> list[Node]:
    """The nodes from products up to `end`, if they work element by element and nothing else reads them."""
    found, waiting = {end}, [end]
    while waiting:
        if (node := waiting.pop()).target is matmul:
            continue
        is_step = node.target in (reshape, convert) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not is_step or len(found) > MOST_STEPS or len(tensors(node)) != 1:
            return []
        operands: Any = node.args[:1] if node.target is reshape else node.all_input_nodes
        if not all(tensors(x) and statically_known_true(value(x).numel() == value(node).numel()) for x in operands):
            return []
        waiting += set(operands) - found
        found.update(operands)
    computes = any(node.target not in (matmul, reshape) for node in found)
    return [*found] if computes and all(node.users.keys() <= found for node in found - {end}) else []


def _is_linear_layer(product: Node, out: Tensor) -> bool:
    """With the shape and the dtype of `out`."""
    own, given = value(product), named(product)
    bias = value(given.bias)
    has_row = bias is None or (bias.ndim == 1 and statically_known_true(bias.shape[0] == out.shape[1]))
    dtypes = {x.dtype for x in tensors(product, given.a, given.bias)}
    return has_row and dtypes == {out.dtype} and own.ndim == 2 and statically_known_true(sym_eq(own.shape, out.shape))


def _traced(nodes: list[Any], products: list[Node]) -> Activation | None:
    def run() -> Tensor:
        known: dict[Node, Any] = dict(zip(products, stand_ins, strict=True))
        for node in nodes:
            if node.target is reshape:
                known[node] = known[node.args[0]]
            elif node not in known:
                known[node] = node.target(*map_arg(node.args, known.get), **map_arg(node.kwargs, known.get))
        return known[nodes[-1]]

    with without_dispatch_modes():
        stand_ins = [torch.ones(2, dtype=x.dtype, device=x.device) for x in tensors(products)]
    try:
        found = trace(run, stand_ins)
    except Unfusable:
        return None
    return Activation.of(found.program, found.constants)

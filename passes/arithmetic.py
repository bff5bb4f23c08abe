"""Writes into the graph the roundings and signs that Inductor would otherwise leave to its fusions."""

import torch
from torch.fx import Graph, Node

from bi_compile.passes.inductor.lowerings import rounded
from bi_compile.passes.nodes import call_before, value
from bi_compile.passes.operators import Kind, kind_of

aten = torch.ops.aten
LOW_PRECISION = (torch.bfloat16, torch.float16)


def round_every_result(graph: Graph) -> None:
    """Inductor keeps a 16-bit value in float32 until it is stored, and what it stores follows the shapes."""
    for node in list(graph.nodes):
        node.meta.pop("low_precision_pointwise_barrier", None)  # Inductor's own mark misses decomposed operators
        if getattr(value(node), "dtype", None) in LOW_PRECISION and kind_of(node) is Kind.POINTWISE:
            _follow(node, rounded)


def unsign_extreme_zeros(graph: Graph) -> None:
    """The maximum of 0 and -0 is whichever came last. Adding 0 makes it 0."""
    for node in list(graph.nodes):
        result = value(node)
        if isinstance(result, torch.Tensor) and result.is_floating_point() and kind_of(node) is Kind.EXTREME:
            _follow(node, aten.add.Tensor, 0.0)


def _follow(node: Node, operator: object, *arguments: object) -> None:
    follower = call_before(node.next, operator, node, *arguments)
    node.replace_all_uses_with(follower, lambda user: user is not follower)

"""Gives a token's product with its expert the bits of the grouped product, which a model uses for many tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul
from bi_compile.passes.nodes import arguments, call_before, calls, value

aten = torch.ops.aten
# Given its own shape, each returns its operand's values in their places. Inductor removes some such calls itself.
_RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.expand.default
_IDLE = (*_RESHAPES, aten.alias.default, aten.slice.Tensor, aten.clone.default)


def read_experts_in_place(graph: Graph) -> None:
    """Before: [T, 1, K] @ experts[ids], or experts[ids] @ [T, K, 1]. After: no copy, and the tokens are on the left."""
    for node in calls(graph, anchored_matmul):
        left, right, bias, dtype, tf32 = arguments(node, "a", "b", "bias", "out_dtype", "tf32")
        if not node.users or value(left).ndim != 3 or bias is not None or dtype != value(left).dtype:
            continue
        for tokens, gathered, dim in ((left, _whole(right), 1), (right, _whole(left), 2)):
            if statically_known_true(value(tokens).shape[dim] == 1) and _picks_matrices(gathered):
                experts, ids = gathered.all_input_nodes
                experts = experts if dim == 1 else call_before(node, aten.permute.default, experts, [0, 2, 1])
                rows = call_before(node, aten.squeeze.dim, tokens, dim)
                product = call_before(node, gather_matmul, rows, experts, ids, tf32)
                node.replace_all_uses_with(call_before(node, aten.unsqueeze.default, product, dim))
                break


def _whole(node: Node) -> Node:
    """The tensor that `node` is, before the calls that change nothing."""
    while node.target in _IDLE and statically_known_true(sym_eq(value(node).shape, value(node.args[0]).shape)):
        node = node.all_input_nodes[0]
    return node


def _picks_matrices(node: Node) -> bool:
    return node.target is aten.index.Tensor and picks_matrices(*value(arguments(node, "self", "indices")))


def picks_matrices(experts: Tensor, indices: Sequence[Any]) -> bool:
    ids, *others = indices
    is_list = not others and ids.ndim == 1 and ids.dtype in (torch.int32, torch.int64)
    return is_list and experts.ndim == 3 and ids.device == experts.device

"""Gives a token's product with its expert the bits of the grouped product, which a model uses for many tokens."""

import torch
from torch.fx import Graph, Node

from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul
from bi_compile.kernels.runtime.library import on_gpu
from bi_compile.passes.nodes import arguments, call_before, calls, named, value

aten = torch.ops.aten


def read_experts_in_place(graph: Graph) -> None:
    """Before: experts[ids] @ x[..., None], or x[:, None] @ experts[ids]. After: no copy, and `x` is on the left."""
    for node in calls(graph, matmul):
        left, right, bias, dtype, tf32 = arguments(node, "a", "b", "bias", "out_dtype", "tf32")
        if not node.users or value(left).ndim != 3 or bias is not None or dtype != value(left).dtype:
            continue
        for rows, gathered, dim in ((left, right, 1), (right, left, 2)):
            if rows.target is aten.unsqueeze.default and named(rows).dim in (dim, dim - 3) and picks_matrices(gathered):
                experts, ids = gathered.all_input_nodes
                experts = experts if dim == 1 else call_before(node, aten.permute.default, experts, [0, 2, 1])
                product = call_before(node, gather_matmul, named(rows).self, experts, ids, tf32)
                node.replace_all_uses_with(call_before(node, aten.unsqueeze.default, product, dim))


def picks_matrices(node: Node) -> bool:
    if node.target is not aten.index.Tensor:
        return False
    experts, (ids, *others) = value(arguments(node, "self", "indices"))
    is_list = not others and ids.ndim == 1 and ids.dtype in (torch.int32, torch.int64)
    return is_list and experts.ndim == 3 and on_gpu(ids)

"""Keeps the memory order that Dynamo saw, for the operators whose rules choose their own."""

import torch
from torch.fx import GraphModule

from bi_compile.kernels.runtime.private.core import local_tensor, memory_order
from bi_compile.passes.nodes import graphs

_REORDERED = {"scaled_dot_product_attention", "einsum"}


def keep_traced_layouts(module: GraphModule) -> None:
    """The program may `view` a result in a way that only eager's strides allow. A copy is made only if they differ."""
    for graph in graphs(module):
        for node in list(graph.nodes):
            example = node.meta.get("example_value")
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if node.op != "call_function" or name not in _REORDERED or not isinstance(example, torch.Tensor):
                continue
            order, _ = memory_order(example)
            users = list(node.users)
            with graph.inserting_before(node.next):
                ordered = graph.call_method("permute", (node, order))
                dense = graph.call_method("contiguous", (ordered,))
                restored = graph.call_method("permute", (dense, [order.index(dim) for dim in range(example.ndim)]))
            with local_tensor(example).fake_mode:
                # AOTAutograd does not cache a graph that calls a method on something it cannot tell for a tensor.
                ordered.meta["example_value"] = dense.meta["example_value"] = example.permute(order)
            restored.meta["example_value"] = example
            for user in users:
                user.replace_input_with(node, restored)
        if graph.owning_module is not None:
            graph.owning_module.recompile()

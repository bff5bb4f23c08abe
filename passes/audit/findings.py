"""Finds the nodes of a rewritten graph for which the guarantee does not hold."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from bi_compile.passes.nodes import graphs
from bi_compile.passes.operators import Kind, kind_of, name_of
from bi_compile.passes.origins import user_line
from bi_compile.passes.sharding import unsettled_products


class Finding(NamedTuple):
    operator: str
    line: str  # the user's, as `model.py:41 in forward:  code`
    random: bool


def finding_at(node: Node, operator: str, random: bool = False) -> Finding:
    return Finding(operator, user_line(node.meta.get("stack_trace") or ""), random)


def audit(module: GraphModule, declared: Collection[str]) -> list[Finding]:
    """`declared` names the operators and Triton kernels for which the user vouches."""
    findings = []
    for node in (node for graph in graphs(module) for node in graph.nodes):
        kind = kind_of(node)
        if kind in (Kind.UNCOVERED, Kind.RANDOM) and (name := _called(node)) not in declared:
            findings.append(finding_at(node, name, random=kind is Kind.RANDOM))
    return list(dict.fromkeys(findings))


def dtensor_findings(module: GraphModule) -> list[Finding]:
    """For a Dynamo graph. Once rewritten, the products of a rank's shards look like any others."""
    reason = "A product of DTensors that have to be redistributed"
    return [finding_at(node, reason) for node in unsettled_products(module)]


def batch_statistics(module: GraphModule) -> list[str]:
    """The user's lines, in a Dynamo graph, that normalize by the batch. Once rewritten, these look like any mean."""
    return [
        user_line(node.meta.get("stack_trace") or "")
        for graph in graphs(module)
        for node in graph.nodes
        if node.target in (torch.nn.functional.batch_norm, torch.batch_norm, torch.native_batch_norm)
        and (node.kwargs.get("training") or any(node.args[5:6]))
    ]


def kernel_name(kernel: object) -> str:
    """The name of the function under a Triton kernel's decorators."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return f"{kernel.__module__}.{name_of(kernel)}"


def _called(node: Node) -> str:
    """The operator's name, from inside the wrapper that functionalization puts around mutation and side effects."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if "kernel_idx" in node.kwargs:
            return kernel_name(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))  # type: ignore[arg-type]
        for argument in node.args:
            if isinstance(argument, OpOverload):
                return name_of(argument)
    return name_of(node.target)

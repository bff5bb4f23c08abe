"""Finds the nodes of a rewritten graph for which the guarantee does not hold."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from bi_compile.kernels.runtime.private.core import HigherOrderOperator, OpOverload, kernel_side_table
from bi_compile.passes.audit import portability
from bi_compile.passes.audit.classify import Kind, kind_of, name_of
from bi_compile.passes.audit.origins import user_line
from bi_compile.passes.nodes import all_nodes, by_name, is_distributed, value

# For each product, the places of its two factors among the arguments, and the dimension of each that is summed.
_FACTORS = {name: ((0, -1), (1, -2)) for name in ("matmul", "mm", "bmm", "mv", "dot")}
_FACTORS |= {name: ((1, -1), (2, -2)) for name in ("addmm", "baddbmm", "addmv")} | {"linear": ((0, -1), (1, -1))}


class Finding(NamedTuple):
    operator: str
    line: str  # the user's, as `model.py:41 in forward:  code`
    random: bool
    obstacle: str = ""  # to portable bits, in an operator that is batch-invariant


def finding_at(node: Node, operator: str, random: bool = False, obstacle: str = "") -> Finding:
    return Finding(operator, user_line(node.meta.get("stack_trace") or ""), random, obstacle)


def audit(module: GraphModule, declared: Collection[str], portable: bool = False) -> list[Finding]:
    """`declared` names the operators and Triton kernels for which the user vouches."""
    findings = []
    for node in all_nodes(module):
        kind = kind_of(node)
        if kind in (Kind.UNCOVERED, Kind.RANDOM) and (name := _called(node)) not in declared:
            findings.append(finding_at(node, name, random=kind is Kind.RANDOM))
        elif portable and (found := portability.obstacle(kind, node.target, value(node.args), value(node.kwargs))):
            findings.append(finding_at(node, found[0], obstacle=found[1]))
    return list(dict.fromkeys(findings))


def dtensor_findings(module: GraphModule) -> list[Finding]:
    """The products of a Dynamo graph that are split over ranks only after DTensor has moved a factor.

    DTensor picks what to move by its size, and so by the batch. A split product has other bits than a whole one.
    """
    found = []
    for node in all_nodes(module):
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        result: Any = node.meta.get("example_value")
        if node.op.startswith("call_") and name in (*_FACTORS, "einsum", "tensordot") and is_distributed(result):
            split = [axis for axis, placement in enumerate(result.placements) if placement.is_partial()]
            if any(_is_moved(node, name, axis) for axis in split):
                found.append(finding_at(node, "A product of DTensors that have to be redistributed"))
    return found


def autocast_findings(module: GraphModule, inputs: Sequence[Any]) -> list[Finding]:
    """For a portable Dynamo graph, which runs under a GPU's autocast or enters it."""
    entries = [node for node in all_nodes(module) if getattr(node.target, "__name__", "") == "_enter_autocast"]
    nodes = [node for node in entries if node.args[0] == "cuda" and node.args[2]]
    if torch.is_autocast_enabled("cuda") and any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
        nodes += [node for node in module.graph.nodes if node.op.startswith("call_")]
    return [finding_at(node, "Autocast", obstacle=portability.AUTOCAST) for node in nodes[:1]]


def _is_moved(node: Node, name: str, axis: int) -> bool:
    if name not in _FACTORS or len(node.args) <= _FACTORS[name][1][0]:
        return True
    for place, summed in _FACTORS[name]:
        factor = node.args[place].meta["example_value"]  # type: ignore[union-attr]
        placement = factor.placements[axis]
        if placement.is_shard() and placement.dim % factor.ndim != summed % factor.ndim:
            return True
    return False


def batch_statistics(module: GraphModule) -> list[str]:
    """The user's lines, in a Dynamo graph, that normalize by the batch. Once rewritten, these look like any mean."""
    functions = (
        torch.nn.functional.batch_norm,
        torch.batch_norm,
        torch.native_batch_norm,
    )  # all as ATen's, in `training`
    return [
        user_line(node.meta.get("stack_trace") or "")
        for node in all_nodes(module)
        if node.target in functions and by_name(torch.ops.aten.batch_norm.default, node.args, node.kwargs).training
    ]


def kernel_name(kernel: object) -> str:
    """The name of the function under a Triton kernel's decorators."""
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return f"{kernel.__module__}.{name_of(kernel)}"


def _called(node: Node) -> str:
    """The operator's name, from inside the wrapper that functionalization puts around mutation and side effects."""
    if isinstance(node.target, HigherOrderOperator):
        if "kernel_idx" in node.kwargs:
            return kernel_name(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))  # type: ignore[arg-type]
        for argument in node.args:
            if isinstance(argument, OpOverload):
                return name_of(argument)
    return name_of(node.target)

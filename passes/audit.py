"""Finds the nodes of a rewritten graph for which the guarantee does not hold."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from bi_compile.passes.nodes import graphs
from bi_compile.passes.operators import Kind, kind_of, name_of

NO_LINE = "(PyTorch recorded no line)"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?: {4}(.+))?')
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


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


def mark_calls(module: GraphModule) -> None:
    """For a Dynamo graph, which would name a layer in the place of the functions that it calls."""
    for node in (node for graph in graphs(module) for node in graph.nodes):
        node.meta["source_fn_stack"] = [(str(id(node)), node.target)]


def rewritten_calls(module: GraphModule) -> list[tuple[str, str]]:
    """For each of the program's calls that reaches our kernels or a stable sort, its name and theirs."""
    calls: dict[tuple[object, str], dict[str, None]] = {}
    for node in (node for graph in graphs(module) for node in graph.nodes):
        if kind_of(node) is Kind.OURS or node.target is torch.ops.aten.sort.stable:
            call, function = (node.meta.get("source_fn_stack") or [(node, node.meta.get("original_aten"))])[-1]
            calls.setdefault((call, name_of(function)), {})[name_of(node.target)] = None
    return [(name, ", ".join(targets)) for (_, name), targets in calls.items()]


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


def user_line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch and this package."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, _LIBRARIES))]
    if not frames:
        return NO_LINE
    path, number, function, code = (outside or frames)[-1]
    return f"{path}:{number} in {function}:  {code.strip()}"


def _called(node: Node) -> str:
    """The operator's name, from inside the wrapper that functionalization puts around mutation and side effects."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        if "kernel_idx" in node.kwargs:
            return kernel_name(kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))  # type: ignore[arg-type]
        for argument in node.args:
            if isinstance(argument, OpOverload):
                return name_of(argument)
    return name_of(node.target)

"""Tells from which line and which call of the user's program a node comes."""

import re
from pathlib import Path

import torch
from torch.fx import GraphModule

from bi_compile.passes.audit.classify import Kind, kind_of, name_of
from bi_compile.passes.nodes import all_nodes

NO_LINE = "(PyTorch recorded no line)"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?: {4}(.+))?')
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]


def user_line(stack_trace: str) -> str:
    """The innermost frame outside PyTorch and this package."""
    frames = _FRAME.findall(stack_trace)
    outside = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, _LIBRARIES))]
    if not frames:
        return NO_LINE
    path, number, function, code = (outside or frames)[-1]
    return f"{path}:{number} in {function}:  {code.strip()}"


def mark_calls(module: GraphModule) -> None:
    """For a Dynamo graph, which would name a layer in the place of the functions that it calls."""
    for node in all_nodes(module):
        node.meta["source_fn_stack"] = [(str(id(node)), node.target)]


def rewritten_calls(module: GraphModule) -> list[tuple[str, str]]:
    """For each of the program's calls that reaches our kernels or a stable sort, its name and theirs."""
    calls: dict[tuple[object, str], dict[str, None]] = {}
    for node in all_nodes(module):
        if kind_of(node) is Kind.OURS or node.target is torch.ops.aten.sort.stable:
            call, function = (node.meta.get("source_fn_stack") or [(node, node.meta.get("original_aten"))])[-1]
            calls.setdefault((call, name_of(function)), {})[name_of(node.target)] = None
    return [(name, ", ".join(targets)) for (_, name), targets in calls.items()]

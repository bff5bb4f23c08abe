"""Opens the kernels that are written in ATen, so that Inductor fuses them with their neighbours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from bi_compile.kernels.runtime.library import WRITTEN_IN_ATEN
from bi_compile.kernels.runtime.private.core import detect_fake_mode
from bi_compile.passes.nodes import inherit_origin, tensors, value


def inline_kernels(graph: Graph) -> None:
    traces: dict[str, Graph] = {}
    for node in [node for node in graph.nodes if node.target in WRITTEN_IN_ATEN]:
        operands = [argument for argument in node.args if isinstance(argument, Node)]
        layouts = [(x.shape, x.stride(), x.dtype, x.device) for x in tensors(*operands)]
        key = repr((node.target, layouts, [None if isinstance(each, Node) else each for each in node.args]))
        if key not in traces:
            traces[key] = _trace(functools.partial(_with_operands, node), operands)
        result = _splice(traces[key], node, operands)
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
        for item in list(node.users):  # of a list of results
            _, place = item.args
            item.replace_all_uses_with(result[place])
            graph.erase_node(item)
        graph.erase_node(node)


def inline_before(node: Node, function: Callable[..., Tensor], *operands: Node) -> Node:
    """Adds the nodes of `function(*operands)`, and returns its result."""
    return _splice(_trace(function, operands), node, operands)


def _with_operands(node: Node, *values: Any) -> Any:
    supply = iter(values)
    return WRITTEN_IN_ATEN[node.target](*(next(supply) if isinstance(a, Node) else a for a in node.args))


def _trace(function: Callable[..., Any], operands: Sequence[Node]) -> Graph:
    from bi_compile.kernels.runtime.private.inductor import fwd_only  # the eager executor imports this module

    with detect_fake_mode(tensors(*operands)):  # type: ignore[union-attr]
        return fwd_only(lambda *values: function(*values), value(operands)).graph


def _splice(body: Graph, node: Node, operands: Sequence[Node]) -> Any:
    copies = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(body, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            inherit_origin(copy, node)
            if tensors(copy):  # Inductor tells aliases by their storage, which the copies of one trace would share
                with detect_fake_mode(tensors(copy)):  # type: ignore[union-attr]
                    copy.meta["val"] = copy.target(*value(copy.args), **value(copy.kwargs))  # type: ignore[operator]
    return result

"""Reading and adding the nodes of an ATen graph."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.runtime.private.core import detect_fake_mode, schema, tree_leaves

aten = torch.ops.aten
# These keep the elements and their order.
COPIES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.clone.default, aten.alias.default)
# What tells Inductor and the user where a node came from.
_ORIGIN = ("stack_trace", "original_aten", "from_node", "nn_module_stack", "source_fn_stack", "custom")


def value(node: Any) -> Any:
    """The fake tensor or symbol that a node stands for. Arguments that are no nodes stand for themselves."""
    return node.meta.get("val") if isinstance(node, Node) else map_arg(node, value)


def tensors(*nodes: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value(nodes)) if isinstance(leaf, Tensor)]


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> SimpleNamespace:
    """The arguments of a call under the names in the operator's schema, with its defaults."""
    parameters = schema(operator).arguments
    given = dict(zip((each.name for each in parameters), args, strict=False))
    return SimpleNamespace(**{each.name: each.default_value for each in parameters} | given | dict(kwargs))


def named(node: Any) -> SimpleNamespace:
    return by_name(node.target, node.args, node.kwargs)


def arguments(node: Node, *names: str) -> list[Any]:
    given = vars(named(node))
    return [given[name] for name in names]


def flex_arguments(args: Sequence[Any]) -> SimpleNamespace:
    """A higher-order operator has no schema."""
    _q, _k, _v, score_mod, block_mask, _scale, kernel_options, *_ = args
    return SimpleNamespace(score_mod=score_mod, mask_mod=block_mask[-1], kernel_options=kernel_options)


def set_arguments(node: Any, **new: Any) -> None:
    """For those that the node gives by position."""
    names = [each.name for each in schema(node.target).arguments]
    for name, argument in new.items():
        node.update_arg(names.index(name), argument)


def calls(graph: Graph, *operators: Any) -> list[Any]:
    return [node for node in graph.nodes if node.target in operators]


def all_nodes(module: GraphModule) -> Iterator[Node]:
    return (node for graph in graphs(module) for node in graph.nodes)


def is_distributed(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_contiguous(x: Tensor) -> bool:
    """For all sizes that the graph takes. It adds no guard."""
    steps = zip(x.shape, x.stride(), (math.prod(x.shape[dim + 1 :]) for dim in range(x.ndim)), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(own == dense) for size, own, dense in steps)


def size_hint(size: Any) -> int:
    """A size as it was when traced, or 0 if it follows the data. It adds no guard, so only speed may depend on it."""
    return size if isinstance(size, int) else size.node.hint or 0


def graphs(module: GraphModule) -> Iterator[Graph]:
    """The module's graph, and those of its branches, loops and checkpoints."""
    return (each.graph for each in module.modules() if isinstance(each, GraphModule))


def inherit_origin(node: Node, source: Node) -> None:
    node.meta.update({key: source.meta[key] for key in _ORIGIN if key in source.meta})


def call_before(place: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    with detect_fake_mode(tensors(place, *args)):  # type: ignore[union-attr]
        result = operator(*value(args), **kwargs)
    return add_before(place, result, operator, *args, **kwargs)


def add_before(place: Node, result: Any, operator: Any, *args: Any, **kwargs: Any) -> Node:
    """A call whose fake result is known."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(operator, args, kwargs)
    node.meta["val"] = result
    inherit_origin(node, place)
    return node


def identity(argument: Any) -> Hashable:
    """Equal for equal views of one tensor, which each layer takes for itself."""
    if isinstance(argument, list | tuple):
        return tuple(map(identity, argument))
    if not isinstance(argument, Node):
        return argument
    if isinstance(value(argument), SymInt):
        return str(value(argument))
    if getattr(argument.target, "is_view", False) and not argument.kwargs:
        return argument.target, identity(argument.args)
    return argument

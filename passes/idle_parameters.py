"""Leaves `grad` at None, as eager PyTorch does, for a parameter that only feeds results which got no gradient.

A compiled backward pass takes zeros for those results, such as BERT's pooled output. An optimizer would then decay the
parameter and start its moments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from bi_compile.kernels.runtime.private.core import has_gradient_hooks, tree_leaves, was_written

Reaches = dict[int, frozenset[int]]  # from the place of an input to those of the results that depend on it


def sparing_idle_parameters(module: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a Dynamo graph, a decorator of the code that is compiled from it."""
    reaches = _partial_reaches(module)

    def call(compiled: Callable[..., Any], *inputs: Any) -> Any:
        results = compiled(*inputs)
        made = {place: x for place, x in enumerate(results) if isinstance(x, Tensor) and x.grad_fn is not None}
        nodes: set[Any] = {x.grad_fn for x in made.values()}
        if len(nodes) == 1 and (node := nodes.pop()).name() == "CompiledFunctionBackward":
            edges = {id(getattr(edge, "variable", None)): slot for slot, (edge, _) in enumerate(node.next_functions)}
            # Autograd would call a parameter's hooks with None.
            leaves = [i for i in reaches if id(inputs[i]) in edges and not has_gradient_hooks(inputs[i])]
            slots = {edges[id(inputs[i])]: reaches[i] for i in leaves}
            node.register_hook(functools.partial(_drop, slots, {x.output_nr: place for place, x in made.items()}))
        return results

    return lambda compiled: functools.partial(call, compiled) if reaches else compiled


def _drop(slots: Reaches, places: dict[int, int], of_inputs: Sequence[Any], of_results: Sequence[Any]) -> Any:
    used = {places.get(number) for number, gradient in enumerate(of_results) if gradient is not None}
    idle = set() if None in used else {slot for slot, reach in slots.items() if reach.isdisjoint(used)}
    return tuple(None if slot in idle else gradient for slot, gradient in enumerate(of_inputs)) if idle else None


def _partial_reaches(module: GraphModule) -> Reaches:
    """Of the parameters that miss a result. What is changed in place could flow anywhere, and so reaches them all."""
    results = module.graph.output_node().args[0]
    if not torch.is_grad_enabled() or not isinstance(results, Sequence):
        return {}
    everything = frozenset(place for place, x in enumerate(results) if any(t.requires_grad for t in _examples(x)))
    reach: dict[Node, frozenset[int]] = {}
    for node in reversed(module.graph.nodes):
        if node.op == "output":
            reach[node] = frozenset()
        elif node.op != "placeholder" and any(map(_was_changed, _examples(node) or _examples(node.all_input_nodes))):
            reach[node] = everything
        else:
            own = frozenset(place for place in everything if results[place] is node)
            reach[node] = own.union(*(reach[user] for user in node.users))
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    wanting = [(place, node) for place, node in inputs if any(x.requires_grad for x in _examples(node))]
    return {place: reach[node] for place, node in wanting if reach[node] != everything}


def _examples(nodes: object) -> list[Tensor]:
    examples = [each.meta.get("example_value") for each in tree_leaves(nodes) if isinstance(each, Node)]
    return [leaf for leaf in tree_leaves(examples) if isinstance(leaf, Tensor)]


def _was_changed(x: Tensor) -> bool:
    return x.requires_grad and not x.is_leaf and was_written(x)

"""Keeps the mode for the gradients of what ran in it, although `backward` is called outside."""

import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from bi_compile.eager import running, state
from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.runtime.private.core import tree_leaves


def run_with_gradients(settings: state.Settings, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Autograd gives each node the state of the thread that called it, so a node's hook reaches that node alone."""
    first_node = eager.next_node_number()
    with running(settings):
        result = function(*args, **kwargs)
    if eager.next_node_number() != first_node:

        def enter(_: object) -> None:
            state.choose(settings)

        for node in eager.autograd_nodes(_tensors_in(result, {}), first_node):
            node.register_prehook(enter)
    return result


def _tensors_in(result: object, seen: dict[int, object]) -> Iterator[Tensor]:
    """In containers, and in the attributes of plain objects such as a cache."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif id(leaf) not in seen and not (callable(leaf) or isinstance(leaf, types.ModuleType)):
            seen[id(leaf)] = leaf
            yield from _tensors_in(getattr(leaf, "__dict__", None), seen)

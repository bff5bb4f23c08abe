"""Keeps the mode for the gradients of what ran in it, although `backward` is called outside.

Autograd gives each node the state of the thread that called `backward`, so a node's hook reaches that node alone.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bi_compile.eager import running, state
from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.kernels.runtime.private.dispatcher import hidden_from_dynamo

_MARK = "bi_compile"  # in the metadata of a node that has its hook
_COMPILED = "bi_compile graph"  # in that of a node that needs none


def run_with_gradients(settings: state.Settings, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    first_node = eager.next_node_number()
    with running_with_gradients(settings):
        result = function(*args, **kwargs)
        if eager.next_node_number() != first_node:
            with eager.DisableTorchFunction():
                _mark(_tensors_in(result, {}), first_node)
    return result


@contextlib.contextmanager
def running_with_gradients(settings: state.Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(eager.without_function_modes(Marking))
        if torch.is_grad_enabled():
            stack.enter_context(Marking())
            if hooks := eager.saved_tensors_hooks():  # a checkpoint around this call repeats the caller's code too
                unpack = functools.partial(_call_under, state.current(), hooks[1])
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks[0], unpack))
        stack.enter_context(running(settings))
        yield


class Marking(TorchFunctionMode):
    """Meets each node as it is made, since a hook or an auxiliary loss may keep a tensor that is not returned."""

    def __init__(self) -> None:
        super().__init__()
        self.first_node = eager.next_node_number()

    @hidden_from_dynamo
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func is Tensor.register_hook:  # which runs before the node's own hooks
            args = args[0], functools.partial(_call_under, state.current(), args[1])
        before = eager.next_node_number()
        result = func(*args, **(kwargs or {}))
        if eager.next_node_number() != before:
            _mark([*(result if isinstance(result, tuple | list) else [result]), *args[:1]], self.first_node)
        return result


def spare_compiled_nodes(results: object, first_node: int) -> None:
    """Those of a graph of ours have had their audit. In a checkpoint, they repeat eager code too."""
    if not eager.is_in_checkpoint():
        nodes: list[Any] = [each.grad_fn for each in tree_leaves(results) if isinstance(each, Tensor)]
        for node in nodes:
            if eager.is_new_node(node, first_node) and node.name() == "CompiledFunctionBackward":
                node.metadata[_COMPILED] = True


def _call_under(settings: state.Settings | None, function: Callable[[Any], Any], argument: Any) -> Any:
    with state.chosen(settings):
        return function(argument)


def _mark(results: Iterable[object], first_node: int) -> None:
    """The nodes behind `results` will run as this thread does now."""
    enter = functools.partial(_enter, state.current())
    nodes: list[Any] = [each.grad_fn for each in results if isinstance(each, Tensor)]
    while nodes:
        if eager.is_new_node(node := nodes.pop(), first_node) and _MARK not in node.metadata:
            node.metadata[_MARK] = _COMPILED in node.metadata or node.register_prehook(enter)
            nodes += [before for before, _ in node.next_functions]


def _enter(settings: state.Settings | None, _: object) -> None:
    state.choose(settings)
    if torch.is_grad_enabled():  # the gradients will have gradients
        first_node = eager.next_node_number()

        def mark_gradients(gradients: Any, _: object) -> None:
            handle.remove()
            _mark(gradients, first_node)

        handle = eager.running_node().register_hook(mark_gradients)


def _tensors_in(result: object, seen: dict[int, object]) -> Iterator[Tensor]:
    """In containers, and in the attributes of plain objects such as a cache."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif id(leaf) not in seen and not (callable(leaf) or isinstance(leaf, types.ModuleType)):
            seen[id(leaf)] = leaf
            yield from _tensors_in(getattr(leaf, "__dict__", None), seen)

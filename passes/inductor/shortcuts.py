"""Spares PyTorch's compiler work whose result is known or unused. The code that it generates stays the same."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import common, joint_graph, loop_body, scheduler, sizevars

Shortcut = tuple[Any, str, Callable[[Any], Any]]  # an owner, its attribute, and what makes a quicker one from that
YOUNG_OBJECTS = 200_000  # between two collections of garbage; Python's default is 700
# What Inductor asks about sizes and indices, in the same words for each layer.
_QUESTIONS = (
    "simplify", "stride_hints", "statically_known_equals", "statically_known_leq", "statically_known_lt",
    "statically_known_geq", "statically_known_gt", "statically_known_multiple_of",
)  # fmt: skip


def while_tracing() -> contextlib.AbstractContextManager[None]:
    # It traces the patterns of a matcher that our settings turn off.
    return _taking([(joint_graph, "lazy_init", lambda _: lambda *_: None)])


def while_generating() -> contextlib.AbstractContextManager[None]:
    return _taking(_in_code_generation())


@contextlib.contextmanager
def _taking(shortcuts: Iterable[Shortcut]) -> Iterator[None]:
    """Only time depends on them, so one whose target a release lacks is left out."""
    hooks = [(owner, name, shorten(getattr(owner, name))) for owner, name, shorten in shortcuts if hasattr(owner, name)]
    with _collecting_rarely(), patched(hooks):
        yield


def _in_code_generation() -> Iterator[Shortcut]:
    # A singleton, which fills its tables again for each operation of each kernel.
    yield common, "DtypePropagationOpsHandler", functools.cache
    yield loop_body.InterpreterShim, "run_node", lambda _: _run_without_logging
    yield scheduler.Scheduler, "get_graph_partition_symbol_inputs", _only_for_cuda_graphs
    yield scheduler.Scheduler, "can_fuse", _not_across_calls
    for name in _QUESTIONS:
        yield sizevars.SizeVarAllocator, name, _remembering


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Most of what a compilation allocates lives until its end, and each full collection would walk all of it."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, YOUNG_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _run_without_logging(interpreter: Any, node: Any) -> Any:
    """One operation of a loop's body, which is run several times for each kernel."""
    interpreter.current_node = node
    return getattr(interpreter, node.op)(node.target, *interpreter.fetch_args_kwargs_from_env(node))


def _only_for_cuda_graphs(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A part of the graph that no CUDA graph captures is written in line, and needs no list of the sizes it reads."""

    def symbol_inputs(self: Any, partition: Any, inputs: Any) -> Any:
        in_line = partition and self.should_partition(partition[0])
        return stock(self, [], {}) if in_line else stock(self, partition, inputs)

    return symbol_inputs


def _not_across_calls(stock: Callable[..., bool]) -> Callable[..., bool]:
    """Loops that must have a kernel call between them cannot be fused, which Inductor would test last.

    It tries all pairs that read one tensor, as the layers of a model read one rotary table.
    """

    @functools.cache
    def calls(self: Any) -> dict[str, Any]:
        found = (node for node in reversed(self.nodes) if isinstance(node, scheduler.ExternKernelSchedulerNode))
        return {node.get_name(): node for node in found}

    @functools.cache
    def before_last_call(self: Any, node: Any) -> Any:
        return next((call.ancestors for name, call in calls(self).items() if name in node.ancestors), ())

    def can_fuse(self: Any, first: Any, second: Any, can_reorder: bool = False, *args: Any, **kwargs: Any) -> bool:
        # With `can_reorder`, even an attempt that fails may change the order of loops.
        if not can_reorder and any(name in before_last_call(self, second) for name in first.get_operation_names()):
            return False
        return stock(self, first, second, can_reorder, *args, **kwargs)

    return can_fuse


def _remembering(stock: Callable[..., Any]) -> Callable[..., Any]:
    """An answer holds until more is known about the symbolic sizes."""
    answers: dict[tuple[Any, ...], Any] = {}

    def ask(self: Any, *args: Any, **kwargs: Any) -> Any:
        env = self.shape_env
        known = len(env.guards), len(env.replacements), len(env.divisible), env.num_deferred_runtime_asserts
        key = self, known, *kwargs, *((type(x), _frozen(x)) for x in (*args, *kwargs.values()))
        try:
            answer = answers[key]
        except KeyError:
            answer = answers[key] = stock(self, *args, **kwargs)
        except TypeError:  # an argument has no hash
            return stock(self, *args, **kwargs)
        return [*answer] if isinstance(answer, list) else answer

    return ask


def _frozen(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument

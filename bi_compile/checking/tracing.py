"""What `verify`, `explain` and the command need of Dynamo's private parts."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import eval_frame, exc, output_graph
from torch.fx import GraphModule, map_arg

from bi_compile import dynamo


@contextlib.contextmanager
def recording_breaks() -> Iterator[list[tuple[str, str]]]:
    """The reason and the user's line of each break. A backend sees none that makes Dynamo skip a whole function."""
    breaks: list[tuple[str, str]] = []
    raise_stock, compile_stock = exc.Unsupported.__init__, output_graph.GraphCompileReason.__post_init__

    def unsupported(error: Any, *args: Any, **kwargs: Any) -> None:
        raise_stock(error, *args, **kwargs)
        breaks.append(dynamo.described(error.msg, error.real_stack))

    def compiled_so_far(reason: Any) -> None:
        compile_stock(reason)
        if reason.graph_break:
            breaks.append(dynamo.described(reason.reason, reason.user_stack))

    with (
        mock.patch.object(exc.Unsupported, "__init__", unsupported),
        mock.patch.object(output_graph.GraphCompileReason, "__post_init__", compiled_so_far),
    ):
        yield breaks


@contextlib.contextmanager
def forgetting_graphs() -> Iterator[None]:
    """A function that Dynamo gave up on is marked, and would later run eagerly even under fullgraph=True."""
    try:
        yield
    finally:
        torch._dynamo.reset_code_caches()


def example_results(module: GraphModule) -> list[Any]:
    return list(map_arg(module.graph.output_node().args[0], lambda node: node.meta.get("example_value")))  # type: ignore[arg-type]


def skipped_captures() -> int:
    return torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def hint(value: Any) -> Any:
    """The number that a symbol stood for in the trace, or 0 if it follows the data."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.pytype(value.node.hint or 0)
    return value


class _Unchanged(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class EagerCalls(torch.overrides.TorchFunctionMode):
    """Enters the name and the user's line of each call that gives floats outside a graph into `found`."""

    def __init__(self, found: dict[tuple[str, str], None]) -> None:
        super().__init__()
        eval_frame.skip_code(self.__torch_function__.__code__)  # or Dynamo would make a graph of each such call
        self.note = torch.compiler.disable(functools.partial(_note, found))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self.note(func, args, kwargs or {})


def _note(found: dict[tuple[str, str], None], func: Any, args: Any, kwargs: Any) -> Any:
    result, frames = func(*args, **kwargs), [each for each in traceback.extract_stack() if each.filename != __file__]
    if isinstance(result, torch.Tensor) and (result.is_floating_point() or result.is_complex()):
        found[dynamo.described(getattr(func, "__name__", "call"), frames)] = None
    return result


def afresh() -> contextlib.AbstractContextManager[Any]:
    """Dynamo does not notice new hooks, but it traces again under a new function mode, and keeps its old graphs."""
    return _Unchanged()

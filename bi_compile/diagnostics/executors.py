"""Lets a check count the graphs that a call runs, and give their work to the eager executor."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule

from bi_compile.eager import running, state
from bi_compile.kernels.runtime.private.dispatcher import hidden_from_dynamo
from bi_compile.options import Options


@dataclasses.dataclass
class Probe:
    eager: bool
    graphs: int = 0


_probe: contextvars.ContextVar[Probe | None] = contextvars.ContextVar("probe", default=None)


@contextlib.contextmanager
def probing(eager: bool) -> Iterator[Probe]:
    """The code around our graphs and wrapped models runs as it always does."""
    token = _probe.set(probe := Probe(eager))
    try:
        yield probe
    finally:
        _probe.reset(token)


def is_eager_asked_for() -> bool:
    return (probe := _probe.get()) is not None and probe.eager


def on_either(compiled: Callable[..., Any], module: GraphModule, options: Options) -> Callable[..., Any]:
    """`compiled` was made from Dynamo's graph `module`."""
    return functools.partial(run_graph, compiled, module, options)


@hidden_from_dynamo
def run_graph(compiled: Callable[..., Any], module: GraphModule, options: Options, *inputs: Any) -> Any:
    """The compiled graph has had its audit, under its own options, so it runs outside the mode."""
    if not options.portable:
        state.refuse_if_portable("A compiled graph", "torch.compile")
    if (probe := _probe.get()) is not None:
        probe.graphs += 1
        if probe.eager:
            with running(state.Settings("error", options.attention, options.portable, warns_of_draws=False)):
                return module(*inputs)
    with state.suspended():
        return compiled(*inputs)

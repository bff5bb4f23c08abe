"""Makes a wait of each compilation that torch.compile does for our backend, and of no other."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

from bi_compile.kernels.runtime.private import compilations
from bi_compile.kernels.runtime.waits import waiting

_backward: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar("backward", default=None)


@functools.cache
def watch() -> None:
    compilations.surround(_compilation)


def claim_backward_graph() -> None:
    """A backward graph that is compiled late is known to be ours only when it reaches the audit."""
    if (until_its_end := _backward.get()) is not None:
        until_its_end.enter_context(waiting("Compiling a backward graph"))


@contextlib.contextmanager
def _compilation(kind: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if kind == "LAZY_BACKWARD":
            stack.callback(_backward.reset, _backward.set(stack))
        elif kind == "DYNAMO" and compilations.is_frame_ours():
            stack.enter_context(waiting("Compiling a graph"))
        yield

"""Sees through the wrappers that other libraries put around a `forward`, if they are known to compute nothing."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# Where accelerate keeps the `forward` that it has covered, to put it back later: under a hook, and under autocast.
SAVED_FORWARDS = ("_old_forward", "_original_forward")

_PASSING = (
    __name__,
    "accelerate.utils.operations",
    "kernels._internals.layer.layer",
    "torch.amp.autocast_mode",
    "torch.utils._contextlib",
    "torch._dynamo.eval_frame",
    "torch._dynamo.external_utils",
    "transformers.utils.deprecation",
)


def innermost(forward: Any, module: nn.Module) -> Any:
    """`__wrapped__` alone tells nothing: code that replaces a method borrows its signature in the same way."""
    while True:
        if isinstance(forward, functools.partial) and home(forward.func) == "accelerate.hooks":
            if not _only_moves(getattr(module, "_hf_hook", None)):
                return forward
            forward = vars(module).get("_old_forward")
        elif home(forward) in _PASSING and hasattr(forward, "__wrapped__"):
            forward = forward.__wrapped__
        else:
            return forward


def as_function(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo tells an instance's `forward` by its code if it is a function, and else compiles again for each object."""
    return functools.wraps(forward, updated=())(lambda *args, **kwargs: forward(*args, **kwargs))


def home(function: Any) -> str:
    """The Python module of its code. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__") or type(function).__module__


def _only_moves(hook: Any) -> bool:
    return type(hook).__module__ == "accelerate.hooks" and all(map(_only_moves, getattr(hook, "hooks", ())))

"""Runs a function under the backend, or raises: never eagerly."""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from bi_compile.backend import batch_invariant
from bi_compile.diagnostics.remarks import wrapped_model
from bi_compile.kernels.runtime.private import dynamo, fallbacks
from bi_compile.options import Options
from bi_compile.wrapping.resuming import setting

_FIXED = {"backend": "batch_invariant", "fullgraph": True, "disable": False}


class Compiler:
    """torch.compile with one set of arguments, for one model."""

    _model: "weakref.ref[Any] | None" = None
    watches: Sequence["weakref.ref[Any]"] = ()  # those on the `forward` methods of the model

    def __init__(
        self,
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        dynamic: bool | None = True,
        **rest: Any,
    ) -> None:
        for name, value in rest.items():
            if name not in _FIXED:
                raise TypeError(f"wrap has no argument {name!r}. It takes mode, options and dynamic.")
            if value != _FIXED[name]:
                raise ValueError(f"wrap needs {name}={_FIXED[name]!r}: with {value!r} the guarantee would not hold.")
        self.options, self.dynamic = Options.parse(mode, options).spelled_out(), dynamic

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options, "dynamic": self.dynamic}

    @property
    def owner(self) -> object:
        """Whose warnings these are. A layer may outlive its model, and does not keep it."""
        model = self._model and self._model()
        return self if model is None else model

    @owner.setter
    def owner(self, model: object) -> None:
        self._model = weakref.ref(model)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], cuda_graphs: bool | None = None
    ) -> Any:
        """`cuda_graphs` is by default what the options say. True does not overrule them, and False does."""
        require_compilation()
        if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
            function, args = _call_method, (function.__name__, *args)
        with setting(wrapped_model, self.owner):
            return dynamo.call_beside_other_threads(self._compiled[cuda_graphs], function, args, kwargs)

    @functools.cached_property
    def _compiled(self) -> dict[bool | None, Callable[..., Any]]:
        """For each value of `cuda_graphs`."""
        name, plain = "triton.cudagraphs", self._compile(self.options)
        ungraphed = self._compile(self.options | {name: False}) if self.options.get(name) else plain
        return {None: plain, True: self._compile({name: True} | self.options), False: ungraphed}

    def _compile(self, options: dict[str, Any]) -> Callable[..., Any]:
        return torch.compile(_call, backend=batch_invariant, fullgraph=True, dynamic=self.dynamic, options=options)


def require_compilation() -> None:
    if switch := fallbacks.eager_switch():
        _refuse(switch)


def _refuse(switch: str) -> NoReturn:
    raise RuntimeError(
        f"With {switch} a wrapped model would run stock kernels, and lose its batch invariance. "
        "Switch that off, or call bi_compile.unwrap(model)."
    )


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The one frame that Dynamo compiles. It skips the frames of torch.nn, but not what this one calls."""
    if not torch.compiler.is_dynamo_compiling():
        _refuse("a switch of Dynamo's, or a tracer such as torch.jit.trace,")
    dynamo.trace_for_any_shape()
    return function(*args, **kwargs)


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo puts no guard on a method such as `Tensor.sum`, and would run its graph for any other. A name has one."""
    return getattr(owner, name)(*args, **kwargs)

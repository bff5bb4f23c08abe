"""Runs a function as one graph of the backend, or else in the eager executor: never on stock kernels."""

import functools
import logging
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch

from bi_compile.backend import batch_invariant
from bi_compile.diagnostics.remarks import wrapped_model
from bi_compile.eager import state
from bi_compile.eager.backward import run_with_gradients
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import dynamo, fallbacks
from bi_compile.options import CHOICES, Options
from bi_compile.wrapping.resuming import setting

_FIXED = {"backend": "batch_invariant", "fullgraph": True, "disable": False}
_FOREIGN_CODE = re.compile(r"(?i)third-party C/C\+\+|numpy|data_?ptr|ctypes")  # in Dynamo's reason for a break
_log = logging.getLogger(__name__)


class Compiler:
    """torch.compile with one set of arguments, for one model."""

    compile = True  # which the pickles of 0.1.0 lack
    _model: "weakref.ref[Any] | None" = None
    watches: Sequence["weakref.ref[Any]"] = ()  # those on the `forward` methods of the model

    def __init__(
        self,
        *,
        compile: bool = True,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
        dynamic: bool | None = True,
        **rest: Any,
    ) -> None:
        for name, value in rest.items():
            if name not in _FIXED:
                raise TypeError(f"wrap has no argument {name!r}. It takes compile, mode, options and dynamic.")
            if value != _FIXED[name]:
                raise ValueError(f"wrap needs {name}={_FIXED[name]!r}: with {value!r} the guarantee would not hold.")
        if not isinstance(compile, bool):
            raise TypeError(f"wrap takes compile=True or compile=False, not {compile!r}.")
        self.options, self.dynamic, self.compile = Options.parse(mode, options).spelled_out(), dynamic, compile

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options, "dynamic": self.dynamic, "compile": self.compile}

    @property
    def owner(self) -> object:
        """Whose warnings these are. A layer may outlive its model, and does not keep it."""
        model = self._model and self._model()
        return self if model is None else model

    @owner.setter
    def owner(self, model: object) -> None:
        self._model = weakref.ref(model)

    def settings(self, **others: Any) -> state.Settings:
        ours = {name: self.options[name] for name in CHOICES}
        return state.Settings(**ours | {"owner": self.owner, "compiles": self.compile} | others)

    def is_running_eagerly(self) -> bool:
        """Whether this call is a part of one that compiles nothing."""
        settings = state.current()
        return settings is not None and not settings.compiles and settings.owner is self.owner

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **settings: Any) -> Any:
        """Unless `compiles` is False, the layers that it calls are graphs."""
        if fallbacks.is_recording():
            _refuse_tracer()
        return run_with_gradients(self.settings(**settings), function, args, kwargs)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], cuda_graphs: bool | None = None
    ) -> Any:
        """`cuda_graphs` is by default what the options say. True does not overrule them, and False does."""
        if (
            not self.compile
            or fallbacks.eager_switch()
            or (self._broken and _form(function, args, kwargs) in self._broken)
        ):
            return self.run_eagerly(function, args, kwargs, compiles=False)
        try:
            with setting(wrapped_model, self.owner), state.suspended():
                return dynamo.call_beside_other_threads(self._compiled[cuda_graphs], function, args, kwargs)
        except dynamo.TorchDynamoException as error:  # nothing has run
            reason, has_failed = str(error).strip(), isinstance(error, dynamo.BackendCompilerFailed)
        result = self.run_eagerly(function, args, kwargs, compiles=False)  # a model's own error arrives from here
        self._broken.add(_form(function, args, kwargs))
        _log.log(logging.WARNING if has_failed else logging.INFO, "A call runs without compiling: %s", reason)
        if _FOREIGN_CODE.search(reason.partition("from user code")[0]):
            warn_once(f"The model runs code outside PyTorch's operators, which has no guarantee: {reason}", self.owner)
        return result

    @functools.cached_property
    def _broken(self) -> set[Hashable]:
        """The forms of the calls that are not one graph."""
        return set()

    @functools.cached_property
    def _compiled(self) -> dict[bool | None, Callable[..., Any]]:
        """For each value of `cuda_graphs`."""
        name, plain = "triton.cudagraphs", self._compile(self.options)
        ungraphed = self._compile(self.options | {name: False}) if self.options.get(name) else plain
        return {None: plain, True: self._compile({name: True} | self.options), False: ungraphed}

    def _compile(self, options: dict[str, Any]) -> Callable[..., Any]:
        return torch.compile(_call, backend=batch_invariant, fullgraph=True, dynamic=self.dynamic, options=options)


def _form(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Hashable:
    given = frozenset(name for name, value in kwargs.items() if value is not None)
    owner = getattr(function, "__self__", function)
    return id(owner), getattr(function, "__name__", ""), getattr(owner, "training", None), len(args), given


def _refuse_tracer() -> NoReturn:
    raise RuntimeError(
        "With a switch of Dynamo's, or a tracer such as torch.jit.trace, a wrapped model would run stock kernels, and "
        "lose its batch invariance. Switch that off, or call bi_compile.unwrap(model)."
    )


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The one frame that Dynamo compiles. It skips the frames of torch.nn, but not what this one calls."""
    if not torch.compiler.is_dynamo_compiling():
        _refuse_tracer()
    dynamo.trace_for_any_shape()
    return function(*args, **kwargs)

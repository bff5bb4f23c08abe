"""Runs a function as one graph of the backend, or else in the eager executor: never on stock kernels."""

import functools
import re
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from bi_compile.backend import batch_invariant
from bi_compile.diagnostics import chunked_scans, executors
from bi_compile.diagnostics.remarks import wrapped_model
from bi_compile.eager import state
from bi_compile.eager.backward import Marking, run_with_gradients, running_with_gradients
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import dynamo, eager, fallbacks
from bi_compile.options import CHOICES, Options
from bi_compile.wrapping.forms import Forms, form_of
from bi_compile.wrapping.resuming import resumed, setting

_FIXED = {"backend": "batch_invariant", "fullgraph": True, "disable": False}
_FOREIGN_CODE = re.compile(r"(?i)third-party C/C\+\+|numpy|data_?ptr|ctypes")  # in Dynamo's reason for a break

# For hooks and loops, which hold the user's callbacks. The model inside them runs as its own settings say.
AROUND_THE_MODEL: dict[str, Any] = {"uncovered": "warn", "compiles": True}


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
        ours: dict[str, Any] = {name: self.options[name] for name in CHOICES}
        ours |= {"owner": self.owner, "compiles": self.compile}
        return state.Settings(**ours | others)

    def is_running_eagerly(self) -> bool:
        """Whether this call is a part of one that compiles nothing."""
        settings = state.current()
        return settings is not None and not settings.compiles and settings.owner is self.owner

    def run_eagerly(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **settings: Any) -> Any:
        """Unless `compiles` is False, the layers that it calls are graphs."""
        if fallbacks.is_recording():
            _refuse_tracer()
        chosen = self.settings(**settings)
        return resumed(run_with_gradients(chosen, function, args, kwargs), lambda: running_with_gradients(chosen))

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], cuda_graphs: bool | None = None
    ) -> Any:
        """`cuda_graphs` is by default what the options say. True does not overrule them, and False does."""
        is_given_up = self._forms.given_up and form_of(function, args, kwargs) in self._forms.given_up
        # A graph has no guard on global hooks, and would run without one that is newer than itself.
        if is_given_up or not self.compile or fallbacks.eager_switch() or eager.has_global_hooks():
            return self.run_without_graphs(function, args, kwargs)
        if executors.is_eager_asked_for():
            return self.run_without_graphs(function, args, kwargs, uncovered="error")
        try:
            return self._run_graph(cuda_graphs, function, args, kwargs)
        except Exception as error:
            if dynamo.is_from_compiling(error):  # nothing has run
                reason, has_failed = str(error).strip(), isinstance(error, dynamo.BackendCompilerFailed)
            else:
                if _may_be_a_check(error):
                    self.run_without_graphs(function, args, kwargs)
                raise
        result = self.run_without_graphs(function, args, kwargs)  # a model's own error arrives from here
        self._forms.give_up(form_of(function, args, kwargs), reason, is_expected=not has_failed)
        if _FOREIGN_CODE.search(reason.partition("from user code")[0]):
            warn_once(f"The model runs code outside PyTorch's operators, which has no guarantee: {reason}", self.owner)
        return result

    def run_without_graphs(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **settings: Any
    ) -> Any:
        if self._scan is not None:
            chunked_scans.warn_of_left_padding(self._scan, args, kwargs, self.owner)
        return self.run_eagerly(function, args, kwargs, compiles=False, **settings)

    def _run_graph(self, cuda_graphs: bool | None, *call: Any) -> Any:
        traces: list[dict[str, int]] = []
        with (
            setting(wrapped_model, self.owner),
            setting(dynamo.traces, traces),
            eager.without_function_modes(Marking),
            state.suspended(),
        ):
            result = dynamo.call_beside_other_threads(self._compiled[cuda_graphs], *call)
        if traces and self.dynamic is not False and not cuda_graphs:  # which ask for a graph for each shape
            self._forms.count_graph(form_of(*call), traces[-1])
        return result

    @functools.cached_property
    def _scan(self) -> str | None:
        return chunked_scans.find_in_layers(self.owner)

    @functools.cached_property
    def _forms(self) -> Forms:
        return Forms(type(self.owner).__name__)

    @functools.cached_property
    def _compiled(self) -> dict[bool | None, Callable[..., Any]]:
        """For each value of `cuda_graphs`."""
        name, plain = "triton.cudagraphs", self._compile(self.options)
        ungraphed = self._compile(self.options | {name: False}) if self.options.get(name) else plain
        return {None: plain, True: self._compile({name: True} | self.options), False: ungraphed}

    def _compile(self, options: dict[str, Any]) -> Callable[..., Any]:
        return torch.compile(_call, backend=batch_invariant, fullgraph=True, dynamic=self.dynamic, options=options)


def _may_be_a_check(error: Exception) -> bool:
    """A graph turns the model's checks of values into plain RuntimeErrors. Eager code has their own type and words."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return type(error) is RuntimeError and executors.run_graph.__code__ in codes


def _refuse_tracer() -> NoReturn:
    raise RuntimeError(
        "Under a tracer such as torch.jit.trace or torch.export, a wrapped model would give a program that runs stock "
        "kernels, and lose its batch invariance. Call bi_compile.unwrap(model) first."
    )


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The one frame that Dynamo compiles. It skips the frames of torch.nn, but not what this one calls."""
    if not torch.compiler.is_dynamo_compiling():
        _refuse_tracer()
    dynamo.trace_for_any_shape()
    return function(*args, **kwargs)

"""Covers the call of a diffusers or transformers pipeline, which is no module, and keeps its components wrapped.

Python looks for `__call__` on the class, and the libraries go by the class to save and convert a pipeline. So the class
stays, and gets methods that only call its own unless the instance is wrapped.
"""

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from bi_compile.eager import state
from bi_compile.eager.backward import run_with_gradients
from bi_compile.eager.reporting import own_draws
from bi_compile.kernels.runtime.private.dynamo import OptimizedModule
from bi_compile.kernels.runtime.private.eager import COMPILED_CALL
from bi_compile.wrapping import other_libraries
from bi_compile.wrapping.companions import RECORD
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler
from bi_compile.wrapping.hugging_face import diffusion
from bi_compile.wrapping.resuming import setting

_LAYERS = "_bi_compile_layers"  # on a component: a hash of the layers that it had when it was wrapped
_DIFFUSION_METHODS = r"__call__|invert|(encode|decode|prepare)_\w+"
_METHODS = {  # by base class. The call of transformers' may return an iterator, and `preprocess` sees a single input
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline"): _DIFFUSION_METHODS,
    ("diffusers.modular_pipelines.modular_pipeline", "ModularPipeline"): _DIFFUSION_METHODS,
    ("transformers.pipelines.base", "Pipeline"): "forward|postprocess",
}


class Record:
    """It marks a pipeline as wrapped, and is copied and pickled with it."""

    def __init__(self, kind: type, compiler: Compiler) -> None:
        self.kind, self.compiler = kind, compiler
        for base, methods in _bases(kind).items():
            for name in filter(re.compile(methods).fullmatch, dir(kind)):
                _replace(kind, name, _covered)
            _replace(base, "register_modules", _inheriting)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.compiler)


def is_pipeline(candidate: object) -> bool:
    return bool(_bases(type(candidate)))


def wrap(pipe: Any, compiler: Compiler) -> None:
    for component in _components(pipe):
        _wrap_component(component, compiler)
    vars(pipe)[RECORD] = Record(type(pipe), compiler)


def unwrap(pipe: Any) -> None:
    from bi_compile import wrapping  # which imports this module

    vars(pipe).pop(RECORD, None)
    for component in _components(pipe):
        vars(wrapping.unwrap(component)).pop(_LAYERS, None)


def _bases(kind: type) -> dict[type, str]:
    found = {getattr(sys.modules.get(module), name, None): methods for (module, name), methods in _METHODS.items()}
    return {base: methods for base, methods in found.items() if base is not None and issubclass(kind, base)}


def _components(pipe: Any) -> list[nn.Module]:
    modules = (each for each in vars(pipe).values() if isinstance(each, nn.Module))
    return [next(each.children()) if isinstance(each, OptimizedModule) else each for each in modules]


def _layers(component: nn.Module) -> int:
    return hash(tuple((id(each), id(vars(each).get(COMPILED_CALL))) for each in component.modules()))


def _wrap_component(component: nn.Module, compiler: Compiler) -> None:
    from bi_compile import wrapping

    wrapping.wrap(component, **compiler.__getstate__())
    vars(component)[_LAYERS] = _layers(component)


def _follow_changes(pipe: Any, compiler: Compiler) -> None:
    """Such as a new component, an adapter, or a block that stock torch.compile was given."""
    for component in _components(pipe):
        if vars(component).get(_LAYERS) != _layers(component):
            _wrap_component(component, vars(component)[RECORD].compiler if RECORD in vars(component) else compiler)
        for module in component.modules():
            diffusion.check_supported(module, component)


def _replace(kind: type, name: str, change: Callable[..., Any]) -> None:
    method = inspect.getattr_static(kind, name, None)
    if isinstance(method, types.FunctionType) and other_libraries.home(method) != __name__:
        setattr(kind, name, functools.wraps(method)(change(method)))


def _covered(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (record := vars(pipe).get(RECORD)) is None:
            return method(pipe, *args, **kwargs)
        if getattr(state.current(), "owner", None) is pipe:
            result = method(pipe, *args, **kwargs)
        else:
            _follow_changes(pipe, record.compiler)
            settings = record.compiler.settings(owner=pipe, **AROUND_THE_MODEL)
            seeds = diffusion.seeds_among(args, kwargs)
            with setting(own_draws, draws := dict.fromkeys(seeds, 0)):
                result = run_with_gradients(settings, method, (pipe, *args), kwargs)
            diffusion.check_draws(draws, seeds, pipe)
        if method.__name__ == "encode_prompt":
            diffusion.check_padding(kwargs.get("prompt", args[0] if args else None), result, pipe)
        return result

    return run


def _inheriting(register: Callable[..., None]) -> Callable[..., None]:
    """A pipeline that is built from a wrapped one's components, as by `from_pipe`, is wrapped too."""

    def register_modules(pipe: Any, /, **components: Any) -> None:
        register(pipe, **components)
        shared = [vars(each) for each in _components(pipe) if {_LAYERS, RECORD} <= vars(each).keys()]
        if shared and RECORD not in vars(pipe):
            vars(pipe)[RECORD] = Record(type(pipe), shared[0][RECORD].compiler)

    return register_modules

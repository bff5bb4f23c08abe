"""Compiles a model in place, on every road into it."""

import re
from typing import Any, TypeVar

from torch import nn

from bi_compile import dynamo
from bi_compile.wrapping import hugging_face
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.entries import (
    Call,
    Compiled,
    Entry,
    Generation,
    GradientHooks,
    GraphedDecoding,
    Loop,
    Processors,
)

Module = TypeVar("Module", bound=nn.Module)
_RECORD = "_bi_compile_wrapping"
_LOOPS = ("generate", "encode", "predict")
_FEATURES = re.compile(r"get_\w+_features")


def wrap(model: Module, **compile_arguments: Any) -> Module:
    """Make `model` batch-invariant in place, and return it.

    This covers calls of the model and of its submodules, and the `generate`, `get_*_features`, `encode` and `predict`
    of Hugging Face's libraries. `compile_arguments` are torch.compile's `mode`, `options` and `dynamic`
    (True unless given). Wrapping again replaces them. `generate` gains `seed`, one number or one for each prompt.
    """
    _check_is_module(model, "wrap")
    compiler = Compiler(**compile_arguments)
    dynamo.require_compilation()
    for module in model.modules():
        hugging_face.check_supported(module)
    unwrap(model)
    for module in filter(hugging_face.is_model, model.modules()):
        hugging_face.prepare_to_record(module, vars(module.config))
    hugging_face.replace_gradient_hooks(model)
    vars(model)[_RECORD] = Wrapping(model, compiler)
    return model


def unwrap(model: Module) -> Module:
    """Undo `wrap` in place, and return the model. One that is not wrapped is left as it is."""
    _check_is_module(model, "unwrap")
    for module in model.modules():
        attributes = vars(module)
        attributes.pop(_RECORD, None)
        for entry in [value for value in attributes.values() if isinstance(value, Entry)]:
            del attributes[entry.name]
            if entry.hidden is not None:
                attributes[entry.name] = entry.hidden
    return model


def is_wrapped(fn: object) -> bool:
    """For a model, one of its layers, or a method that `wrap` has replaced."""
    attributes = vars(fn).values() if isinstance(fn, nn.Module) else [fn]
    return any(isinstance(each, Entry) for each in attributes)


class Wrapping:
    """The entries put on one model. It is copied and pickled with the model, which so stays wrapped."""

    def __init__(self, model: nn.Module, compiler: Compiler) -> None:
        self.entries = [entry for module in model.modules() for entry in _entries(module, module is model, compiler)]
        self.install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.install()  # a module leaves its compiled call out of its own state

    def install(self) -> None:
        for entry in self.entries:
            vars(entry.module)[entry.name] = entry


def _entries(module: nn.Module, is_root: bool, compiler: Compiler) -> list[Entry]:
    kinds: dict[str, type[Entry]] = {name: Loop for name in _LOOPS}
    if hugging_face.is_model(module):
        kinds |= {name: Compiled for name in dir(type(module)) if _FEATURES.fullmatch(name)}
        kinds |= {"generate": Generation, "_get_logits_processor": Processors, "get_compiled_call": GraphedDecoding}
        kinds["enable_input_require_grads"] = GradientHooks
    if is_root or hugging_face.is_model(module):
        kinds["forward"] = Compiled
    entries = [
        kind(module, name, vars(module).get(name), compiler)
        for name, kind in kinds.items()
        if callable(getattr(type(module), name, None))
    ]
    if "forward" not in kinds:
        entries.append(Call(module, "_compiled_call_impl", None, compiler))
    elif hugging_face.is_model(module):
        entries[-1].inputs = hugging_face.Inputs(module)
    return entries


def _check_is_module(model: object, function: str) -> None:
    if dynamo.is_compiled_module(model):
        raise TypeError(f"{function} takes the model itself, not the result of torch.compile(model)")
    if not isinstance(model, nn.Module):
        hint = f"Pass its model: {function}(pipe.model)." if isinstance(getattr(model, "model", 0), nn.Module) else ""
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}. {hint}".strip())

"""Makes a model batch-invariant in place, however it is called."""

import re
import types
from typing import Any, TypeVar

from torch import nn

from bi_compile.kernels.runtime.private.dynamo import OptimizedModule
from bi_compile.kernels.runtime.private.eager import COMPILED_CALL
from bi_compile.quantization import models as quantized_models
from bi_compile.wrapping import other_libraries, pipelines, trainers, transcription
from bi_compile.wrapping.companions import RECORD, Watch, add_companions
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.entries import (
    MODEL_METHODS,
    OWN_FORWARD,
    Call,
    Compiled,
    Entry,
    LimitedRope,
    Loop,
    leads_to_us,
)
from bi_compile.wrapping.hugging_face import Inputs, diffusion, hooks, rope, support

Model = TypeVar("Model")  # a module, a pipeline or a trainer
_LOOPS = ("generate", "encode", "predict")
_FEATURES = re.compile(r"get_\w+_features")


def wrap(model: Model, **compile_arguments: Any) -> Model:
    """Make `model` batch-invariant in place, and return it.

    This covers calls of the model and of its submodules, and the `generate`, `get_*_features`, `encode` and `predict`
    of Hugging Face's libraries. The model starts in the eager executor, and is compiled once that pays, with the same
    bits. `compile=True` compiles at the first call, and `compile=False` never. The other arguments are torch.compile's
    `mode`, `options` and `dynamic` (True unless given). Wrapping again replaces them. `generate` gains `seed`, one
    number or one for each prompt. `model` may also be a pipeline of diffusers or transformers, or a Trainer.
    """
    compiler = Compiler(**compile_arguments)
    if pipelines.is_pipeline(model):
        pipelines.wrap(model, compiler)
    elif trainers.is_trainer(model):
        trainers.wrap(model, compiler)
    else:
        _wrap_module(_as_module(model, "wrap"), compiler)
    return model


def unwrap(model: Model) -> Model:
    """Undo `wrap` in place, and return the model. One that is not wrapped is left as it is."""
    if pipelines.is_pipeline(model):
        pipelines.unwrap(model)
    elif trainers.is_trainer(model):
        trainers.unwrap(model)
    else:
        _unwrap_module(_as_module(model, "unwrap"))
    return model


def _wrap_module(model: nn.Module, compiler: Compiler) -> None:
    for module in model.modules():
        support.check_supported(module, model)
        quantized_models.prepare(module)
        if compiler.options["portable"]:
            rope.check_portable(module, model)
    for module in filter(support.is_model, model.modules()):
        hooks.prepare_to_record(module, vars(module.config))
    hooks.replace_gradient_hooks(model)
    compiler.owner = model
    entries = _take_entries(model)  # other libraries may hold those of an earlier wrap, so they stay in use
    for entry in entries:
        entry.renew(compiler)
    root = model
    while _only_replicates(root):
        root = root.module  # type: ignore[assignment]
    for module in model.modules():
        _cover(module, module is root, compiler)
    vars(model)[RECORD] = Wrapping(model, compiler, [*dict.fromkeys(entries + _take_entries(model))])


def _unwrap_module(model: nn.Module) -> None:
    for entry in _take_entries(model):
        entry.retire()
    for module in model.modules():
        attributes = vars(module)
        for name, entry in [each for each in attributes.items() if type(each[1]) is Entry]:
            is_in_place = entry.module is module and name in (entry.name, OWN_FORWARD)
            if is_in_place and entry.hidden is None:
                del attributes[name]
            else:  # or another library has saved it here
                attributes[name] = entry.method


def compiler_of(fn: object) -> Compiler | None:
    """For a wrapped model, one of its layers, or a method of either."""
    fn = getattr(fn, "__self__", fn)
    attributes = vars(fn).values() if isinstance(fn, nn.Module) else [fn]
    ours = (each for each in attributes if isinstance(each, Entry | Wrapping) and type(each) is not Entry)
    return next((each.compiler for each in ours), None)


class Wrapping:
    """The entries put on one model. It is copied and pickled with the model, which so stays wrapped."""

    def __init__(self, model: nn.Module, compiler: Compiler, entries: list[Entry]) -> None:
        self.model, self.compiler, self.entries = model, compiler, entries

    def __getstate__(self) -> dict[str, Any]:
        """A module leaves its compiled call out of its own state, and keeps the rest."""
        calls = [each for each in self.entries if isinstance(each, Call) and vars(each.module).get(each.name) is each]
        return vars(self) | {"entries": calls}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "model" not in state:  # 0.1.0 wrote all entries, and nothing else
            self.model, self.compiler = self.entries[0].module, self.entries[0].compiler
        self.compiler.owner = self.model
        for entry in self.entries:
            if isinstance(entry, Call):
                vars(entry.module)[entry.name] = entry

    def for_copy(self, twin: nn.Module, replacements: dict[int, Entry]) -> "Wrapping":
        return Wrapping(twin, self.compiler, [replacements.get(id(entry), entry) for entry in self.entries])


def _take_entries(model: nn.Module) -> list[Entry]:
    """Those of its modules, in place or covered by another library. Their records are removed."""
    found, inside = [], set(map(id, model.modules()))
    for module in model.modules():
        record = vars(module).pop(RECORD, None)
        found += [*vars(module).values(), *(record.entries if record else ())]
    return [each for each in found if isinstance(each, Entry) and id(each.module) in inside]


def _only_replicates(module: nn.Module) -> bool:
    return type(module).forward is nn.DataParallel.forward


def _cover(module: nn.Module, is_root: bool, compiler: Compiler) -> None:
    attributes = vars(module)
    kinds: dict[str, type[Entry]] = {name: Loop for name in _LOOPS}
    if support.is_model(module):
        kinds |= {name: Compiled for name in dir(type(module)) if _FEATURES.fullmatch(name)} | MODEL_METHODS
        kinds |= transcription.entries_for(module)
    elif diffusion.is_model(module):
        kinds["decode"] = Loop
    for name, kind in kinds.items():
        if callable(getattr(type(module), name, None)) and not isinstance(attributes.get(name), kind):
            attributes[name] = kind(module, name, attributes.get(name), compiler)
    if rope.follows_the_length(module):
        for name in _places_of_forward(module):
            if not isinstance(attributes.get(name), LimitedRope):
                attributes[name] = LimitedRope(module, "forward", attributes.get(name), compiler)
    if is_root or support.is_model(module) or OWN_FORWARD in attributes:
        _cover_forward(module, compiler)
    elif not _only_replicates(module):
        if not isinstance(attributes.get(COMPILED_CALL), Call):
            attributes[COMPILED_CALL] = Call(module, COMPILED_CALL, None, compiler)
        add_companions(attributes[COMPILED_CALL])


def _cover_forward(module: nn.Module, compiler: Compiler) -> None:
    attributes = vars(module)
    if isinstance(attributes.get(COMPILED_CALL), Call):
        del attributes[COMPILED_CALL]
    own = attributes.get(OWN_FORWARD) or Compiled(module, "forward", None, compiler)
    add_companions(own)
    for name in _places_of_forward(module):
        present = attributes.get(name)
        if present is None or (isinstance(present, types.MethodType) and present == own.method):
            attributes[name] = own
        elif not leads_to_us(present, module):
            attributes[name] = Compiled(module, "forward", present, compiler)
    inputs = Inputs(module) if support.is_model(module) else None
    for entry in attributes.values():
        if isinstance(entry, Compiled) and entry.name == "forward" and entry.module is module:
            entry.inputs = inputs
    if isinstance(watch := attributes[COMPILED_CALL], Watch):
        watch.report_to(compiler)


def _places_of_forward(module: nn.Module) -> list[str]:
    """Also where accelerate has saved it, so that the module is still covered when accelerate puts it back."""
    return [*filter(vars(module).__contains__, other_libraries.SAVED_FORWARDS), "forward"]


def _as_module(model: object, function: str) -> nn.Module:
    if isinstance(model, OptimizedModule):
        raise TypeError(f"{function} takes the model itself, not the result of torch.compile(model)")
    if not isinstance(model, nn.Module):
        hint = f"Pass its model: {function}(it.model)." if isinstance(getattr(model, "model", 0), nn.Module) else ""
        raise TypeError(
            f"{function} takes a torch.nn.Module or a pipeline, not a {type(model).__name__}. {hint}".strip()
        )
    return model

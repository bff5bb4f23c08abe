"""What `wrap` puts in the place of a module's methods."""

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from bi_compile import dynamo
from bi_compile.errors import warn_once
from bi_compile.wrapping import fully_sharded, hugging_face, other_libraries, padded_prompts, resuming, seeding
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.rerouting import not_rerouting, rerouting

OWN_FORWARD = "_bi_compile_forward"  # the entry for the class's `forward`, whatever has covered it since
RECORD = "_bi_compile_wrapping"

_cuda_graphs: contextvars.ContextVar[bool | None] = contextvars.ContextVar("cuda_graphs", default=None)


class Entry:
    """Stands for the method `name` of `module`. `hidden` is the instance's own attribute of that name, if any."""

    inputs: hugging_face.Inputs | None = None  # for the `forward` of a transformers model

    def __init__(self, module: nn.Module, name: str, hidden: Callable[..., Any] | None, compiler: Compiler) -> None:
        self.module, self.name, self.hidden = module, name, hidden
        self.renew(compiler)

    def renew(self, compiler: Compiler) -> None:
        """The module's class, or the class's method, may have changed since the last `wrap`."""
        self.compiler = compiler
        self.__wrapped__ = self.method = self._find_method()  # transformers reads the signature of `forward`
        self.__name__, self.__doc__ = self.name, self.method.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.hidden, self.compiler), {"inputs": self.inputs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self, Compiled):
            self.add_companions()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)

    def retire(self) -> None:
        """Another library may still hold it. From now on it only calls the method."""
        self.__class__ = Entry

    def _find_method(self) -> Callable[..., Any]:
        return self.hidden or getattr(type(self.module), self.name).__get__(self.module)


class Compiled(Entry):
    """A method that is one graph, or a part of the graph that calls it."""

    def __eq__(self, other: object) -> bool:
        """accelerate puts back the `forward` that it saved only if it equals a function under its own wrappers."""
        function = getattr(other, "__wrapped__", None) if _is_our_function(other) else other
        return other is self or (self.hidden is None and function is getattr(self.method, "__func__", self))

    __hash__ = Entry.__hash__

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps a method's function and binds it anew, and only then does its wrapper follow a copy."""
        if self.name != "forward" or self.hidden is not None:
            raise AttributeError("__func__")

        @functools.wraps(type(self.module).forward)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            entry: Any = getattr(module, OWN_FORWARD, None)
            is_wrapped = entry is not None and entry.module is module  # a module may hand on another's attributes
            return entry(*args, **kwargs) if is_wrapped else type(module).forward(module, *args, **kwargs)

        return forward

    def add_companions(self) -> None:
        """The entries that are not pickled. The module's own state may not be there yet."""
        kinds: dict[str, type[Entry]] = {"_replicate_for_data_parallel": Replication, "__reduce_ex__": Copying}
        if self.name == "forward":
            kinds["_compiled_call_impl"] = Watch
            if self.hidden is None:
                vars(self.module).setdefault(OWN_FORWARD, self)
        if hasattr(type(self.module), "init_continuous_batching"):
            kinds["init_continuous_batching"] = ContinuousBatching
        for name, kind in kinds.items():
            if vars(self.module).get(name) is None:
                vars(self.module)[name] = kind(self.module, name, None, self.compiler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        if not dynamo.is_tracing_for_us():
            return _outside_the_other_graph(self, args, kwargs)
        if self.inputs is not None:
            args, kwargs = self.inputs.with_positions(args, kwargs)
        return self.method(*args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        for reference in self.compiler.watches:  # a call of `model.forward` has passed none of them
            if (watch := reference()) is not None:
                watch.check(self.module)
        with not_rerouting():
            if self.inputs is not None:
                hugging_face.check_switches(self.module)
                args, kwargs = self.inputs.in_one_form(args, kwargs)
                kwargs = kwargs if args else hugging_face.with_cache(self.module, kwargs)
            hugging_face.prepare_to_record(self.module, kwargs)
            if units := fully_sharded.units_inside(self.module):
                for unit in units:
                    _enter_unit(unit, self.compiler)
                return fully_sharded.CallByCall(self.compiler).run(self.method, args, kwargs)
            # A replica has new weights and a new thread at each step.
            cuda_graphs = False if "_is_replica" in vars(self.module) else _cuda_graphs.get()
            if cuda_graphs:
                hugging_face.pin_cache(kwargs)
            return self.compiler.run(self.method, args, kwargs, cuda_graphs)


@dynamo.never_traced("a wrapped model compiles itself; another backend would take away its batch invariance")
def _outside_the_other_graph(entry: "Compiled | Loop | Watch", args: Any, kwargs: dict[str, Any]) -> Any:
    return entry._run(args, kwargs)


class Call(Compiled):
    """The call of a submodule from outside any graph. Dynamo does not look at this attribute, so it costs no guard."""

    def _find_method(self) -> Callable[..., Any]:
        return nn.Module._call_impl.__get__(self.module)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not fully_sharded.is_unit(self.module):
            return super()._run(args, kwargs)
        _enter_unit(self.module, self.compiler)
        with not_rerouting():
            if fully_sharded.has_other_hooks(self.module):
                return fully_sharded.CallByCall(self.compiler).run(self.method, args, kwargs)
            return self.method(*args, **kwargs)


def _enter_unit(unit: nn.Module, compiler: Compiler) -> None:
    """FSDP's hooks run eagerly and its `forward` is a graph, whether it was sharded before `wrap` or after."""
    attributes = vars(unit)
    for kind, name in ((Call, "_compiled_call_impl"), (Compiled, "forward")):
        if not isinstance(present := attributes.get(name), Compiled):
            attributes[name] = kind(unit, name, None if isinstance(present, Entry) else present, compiler)


class Loop(Entry):
    """A library's own loop around the model, such as `generate`. It runs eagerly, but its reductions are ours."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        if not dynamo.is_tracing_for_us():
            return _outside_the_other_graph(self, args, kwargs)
        return self.method(*args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return resuming.covered(lambda: self.method(*args, **kwargs), functools.partial(rerouting, self.compiler, []))


class Generation(Loop):
    """The `generate` of a transformers model, which gains `seed`."""

    def __call__(self, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        call = functools.partial(super().__call__, *args, **kwargs)
        if seed is None:  # then a `generate` inside another one keeps the outer one's
            return call()
        request = seeding.Request(seed, kwargs.get("assistant_model"))
        return resuming.covered(call, functools.partial(seeding.seeded, request), request.check_served)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Whatever the mode, only decode steps are replayed: the cache and an encoder's results must outlast them."""
        return resuming.covered(functools.partial(super()._run, args, kwargs), lambda: _under_cuda_graphs(False))


class Processors(Entry):
    """`generate` asks for its logits processors here, once it has settled its configuration."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = inspect.signature(sys.modules["transformers"].GenerationMixin._get_logits_processor).parameters
        arguments = dict(zip([*names][1:], args, strict=False)) | kwargs  # an override may take only `**kwargs`
        processors = padded_prompts.ignoring_pads(self.method(*args, **kwargs), self.module, arguments)
        return seeding.with_our_draw(processors, self.module, arguments)


class GradientHooks(Entry):
    """The `enable_input_require_grads` of a transformers model."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.method(*args, **kwargs)
        hugging_face.replace_gradient_hooks(self.module)


class GraphedDecoding(Entry):
    """`generate` asks for this when it has a static cache on a GPU. Transformers' own would be stock Inductor."""

    def __call__(self, *_: Any, **__: Any) -> Callable[..., Any]:
        return functools.partial(_decode, self.module)


def _decode(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _under_cuda_graphs(True):
        return hugging_face.with_own_memory(module(*args, **kwargs), kwargs)


@contextlib.contextmanager
def _under_cuda_graphs(wanted: bool) -> Iterator[None]:
    token = _cuda_graphs.set(wanted)
    try:
        yield
    finally:
        _cuda_graphs.reset(token)


class Companion(Entry):
    """It keeps another entry of its module true. That one brings it back after pickling."""


class ContinuousBatching(Companion):
    """Refuses in the caller's thread, before transformers starts its own or changes the model's attention."""

    def __call__(self, *_: Any, **__: Any) -> None:
        hugging_face.refuse_continuous_batching()


class Watch(Companion):
    """The call of a module whose `forward` is an entry, until another library replaces that."""

    _find_method = Call._find_method

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.report_to(self.compiler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.take_back_forward()
            self.check(self.module)
        elif not dynamo.is_tracing_for_us():
            return _outside_the_other_graph(self, args, kwargs)
        return self.method(*args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        return self(*args, **kwargs)

    def take_back_forward(self) -> None:
        """When it removes its autocast, accelerate before 1.16 binds the class's own function anew."""
        attributes = vars(self.module)
        forward, own = attributes.get("forward"), attributes.get(OWN_FORWARD)
        if isinstance(forward, types.MethodType) and own is not None and forward == own.method:
            attributes["forward"] = own

    def report_to(self, compiler: Compiler) -> None:
        vars(self).pop("parts", None)
        if "_is_replica" not in vars(self.module):
            compiler.watches = [*(each for each in compiler.watches if each() not in (None, self)), weakref.ref(self)]

    @functools.cached_property
    def parts(self) -> set[int]:
        return set(map(id, self.module.modules()))

    def check(self, called: nn.Module) -> None:
        """`called` runs outside any graph. Inside one, a replaced `forward` is compiled like all else."""
        forward = vars(self.module).get("forward")
        if type(forward) is Compiled or id(called) not in self.parts or leads_to_us(forward, self.module):
            return
        if not isinstance(dynamo.function_mode(), fully_sharded.CallByCall):
            warn_once(
                f"The forward of a wrapped {type(self.module).__name__} has been replaced, by code from "
                f"{other_libraries.home(other_libraries.innermost(forward or self.module.forward, self.module))}. "
                "What that computes outside the model's layers runs stock kernels, without the guarantee. "
                "Call bi_compile.wrap(model) again to compile it too.",
                self.compiler.owner,
                topic="forward",
            )


def leads_to_us(forward: Any, module: nn.Module) -> bool:
    inner = other_libraries.innermost(forward, module)
    return isinstance(inner, Compiled) or (_is_our_function(inner) and OWN_FORWARD in vars(module))


def _is_our_function(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


class Replication(Companion):
    """nn.DataParallel asks each module for a shallow copy, at each step."""

    def __call__(self) -> nn.Module:
        replica = _with_own_entries(self.method(), self.module)
        if "forward" in vars(replica):
            vars(replica)["forward"] = other_libraries.as_function(replica.forward)
        return replica


class Copying(Companion):
    """`copy` and `pickle` ask the instance for this method, but only the class for `__copy__`."""

    def __call__(self, protocol: int) -> Any:
        recipe = self.method(protocol)
        if len(recipe) < 3 or not isinstance(recipe[2], dict):
            return recipe
        state = {name: value for name, value in recipe[2].items() if not isinstance(value, Companion)}
        recipe = *recipe[:2], state, *recipe[3:]
        if sys._getframe(1).f_code is not copy.copy.__code__:
            return recipe
        twin = copy.copy(types.SimpleNamespace(__reduce_ex__=lambda _: recipe))  # type: ignore[arg-type]
        if isinstance(call := vars(self.module).get("_compiled_call_impl"), Call):
            vars(twin)[call.name] = call
        return _with_own_entries, (twin, self.module)


def _with_own_entries(twin: Any, original: nn.Module) -> nn.Module:
    """A shallow copy holds the entries of the original, and would run the original's weights."""
    made: dict[int, Entry] = {}

    def rebound(value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is original:
            return types.MethodType(value.__func__, twin)
        if not isinstance(value, Entry) or value.module is not original:
            return value
        if id(value) not in made:
            made[id(value)] = type(value)(twin, value.name, rebound(value.hidden), value.compiler)
            made[id(value)].inputs = value.inputs
        return made[id(value)]

    attributes = vars(twin)
    attributes.update({name: rebound(value) for name, value in attributes.items() if callable(value)})
    for entry in made.values():
        if isinstance(entry, Compiled):
            entry.add_companions()
    if RECORD in attributes:
        attributes[RECORD] = attributes[RECORD].for_copy(twin, made)
    return twin

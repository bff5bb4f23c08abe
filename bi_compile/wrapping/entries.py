"""What `wrap` puts in the place of a module's methods."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bi_compile import dynamo
from bi_compile.wrapping import fully_sharded, hugging_face, padded_prompts, seeding
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.rerouting import not_rerouting, rerouting

_decoding = contextvars.ContextVar("decoding", default=False)


class Entry:
    """Stands for the method `name` of `module`. `hidden` is the instance's own attribute of that name, if any."""

    inputs: hugging_face.Inputs | None = None  # for the `forward` of a transformers model

    def __init__(self, module: nn.Module, name: str, hidden: Callable[..., Any] | None, compiler: Compiler) -> None:
        self.module, self.name, self.hidden, self.compiler = module, name, hidden, compiler
        self.__wrapped__ = self.method = self._find_method()  # transformers reads the signature of `forward`
        self.__name__, self.__doc__ = name, self.method.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.hidden, self.compiler), {"inputs": self.inputs}

    def _find_method(self) -> Callable[..., Any]:
        return self.hidden or getattr(type(self.module), self.name).__get__(self.module)


class Compiled(Entry):
    """A method that is one graph, or a part of the graph that calls it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        if not dynamo.is_tracing_for_us():
            return _outside_the_other_graph(self, args, kwargs)
        if self.inputs is not None:
            args, kwargs = self.inputs.with_positions(args, kwargs)
        return self.method(*args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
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
            if _decoding.get():
                hugging_face.pin_cache(kwargs)
            return self.compiler.run(self.method, args, kwargs, cuda_graphs=_decoding.get())


@dynamo.never_traced("a wrapped model compiles itself; another backend would take away its batch invariance")
def _outside_the_other_graph(entry: Compiled, args: Any, kwargs: dict[str, Any]) -> Any:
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
        if not isinstance(attributes.get(name), Entry):
            attributes[name] = kind(unit, name, attributes.get(name), compiler)


class Loop(Entry):
    """A library's own loop around the model, such as `generate`. It runs eagerly, but its reductions are ours."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and dynamo.is_tracing_for_us():
            return self.method(*args, **kwargs)
        with rerouting(self.compiler):
            return self.method(*args, **kwargs)


class Generation(Loop):
    """The `generate` of a transformers model, which gains `seed`."""

    def __call__(self, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        if seed is None:  # then a `generate` inside another one keeps the outer one's
            return super().__call__(*args, **kwargs)
        with seeding.seeded(seed, kwargs.get("assistant_model")):
            return super().__call__(*args, **kwargs)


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
    token = _decoding.set(True)
    try:
        return module(*args, **kwargs)
    finally:
        _decoding.reset(token)

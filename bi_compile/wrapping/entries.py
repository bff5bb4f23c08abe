"""What `wrap` puts in the place of a module's methods. Pickles name these classes, so they cannot move."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bi_compile.eager import state
from bi_compile.eager.backward import run_with_gradients, running_with_gradients
from bi_compile.kernels.runtime.private import dynamo, eager
from bi_compile.wrapping import fully_sharded, other_libraries
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler
from bi_compile.wrapping.hugging_face import (
    Inputs,
    caches,
    decoding,
    hooks,
    padded_prompts,
    registries,
    rope,
    seeding,
    sentence_models,
    support,
)
from bi_compile.wrapping.resuming import covered, setting
from bi_compile.wrapping.steps import Plan, Step

OWN_FORWARD = "_bi_compile_forward"  # the entry for the class's `forward`, whatever has covered it since

_cuda_graphs: contextvars.ContextVar[bool | None] = contextvars.ContextVar("cuda_graphs", default=None)
_loop_mixes_adapters = contextvars.ContextVar("loop_mixes_adapters", default=False)


class Entry:
    """Stands for the method `name` of `module`. `hidden` is the instance's own attribute of that name, if any."""

    inputs: Inputs | None = None  # for the `forward` of a transformers model

    def __init__(self, module: nn.Module, name: str, hidden: Callable[..., Any] | None, compiler: Compiler) -> None:
        self.module, self.name, self.hidden = module, name, hidden
        self.renew(compiler)

    def renew(self, compiler: Compiler) -> None:
        """The module's class, or the class's method, may have changed since the last `wrap`."""
        self.compiler = compiler
        for kept in ("plan", "served"):
            vars(self).pop(kept, None)
        self.__wrapped__ = self.method = self._find_method()  # transformers reads the signature of `forward`
        self.__name__, self.__doc__ = self.name, self.method.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.hidden, self.compiler), {"inputs": self.inputs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)

    def retire(self) -> None:
        """Another library may still hold it. From now on it only calls the method."""
        self.__class__ = Entry
        vars(self).pop("served", None)

    def _find_method(self) -> Callable[..., Any]:
        return self.hidden or getattr(type(self.module), self.name).__get__(self.module)


class Compiled(Entry):
    """A method that may be one graph or one for each block, or a part of the graph that calls it."""

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self.module, self.compiler.is_block(self.module))

    def __setstate__(self, state: dict[str, Any]) -> None:
        from bi_compile.wrapping.companions import add_companions  # which imports this module

        vars(self).update(state)
        add_companions(self)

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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        if not dynamo.is_tracing_for_us():
            return outside_the_other_graph(self, args, kwargs)
        if dynamo.is_traced_without("portable") and self.compiler.options.get("portable"):
            return outside_the_other_graph(self, args, kwargs)
        if self.inputs is not None:
            args, kwargs = self.inputs.with_positions(args, kwargs)
        return self.method(*args, **kwargs)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        is_eager = self.compiler.is_running_eagerly()
        for reference in () if is_eager else self.compiler.watches:  # a call of `model.forward` has passed none of them
            if (watch := reference()) is not None:
                watch.check(self.module)
        if self.inputs is not None:
            support.check_switches(self.module)
            args, kwargs = self.inputs.in_one_form(args, kwargs)
            kwargs = kwargs if args else caches.with_cache(self.module, kwargs)
        hooks.prepare_to_record(self.module, kwargs)
        if is_eager:
            if self.name == "forward" and (step := _step_with(self.module)) is not None:
                return step.run_block(self.module, self.method, args, kwargs)
            return self.method(*args, **kwargs)
        with seeding.not_drawing():
            if _loop_mixes_adapters.get() or support.mixes_adapters(kwargs):
                return self.compiler.run_without_graphs(self.method, args, kwargs)
            # A replica has new weights and a new thread at each step.
            cuda_graphs = False if eager.IS_REPLICA in vars(self.module) else _cuda_graphs.get()
            if cuda_graphs:
                caches.pin_cache(kwargs)
            function = self if id(self.module) in self.plan.blocks else self.method  # a block comes back here
            return self.compiler.run(self.plan, function, args, kwargs, cuda_graphs)


@torch.compiler.disable(reason="a wrapped model compiles itself; another backend would take away its batch invariance")
def outside_the_other_graph(entry: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return entry._run(args, kwargs)


class Call(Compiled):
    """The call of a submodule from outside any graph. Dynamo does not look at this attribute, so it costs no guard."""

    def _find_method(self) -> Callable[..., Any]:
        return eager.call_module.__get__(self.module)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.compiler.is_running_eagerly():
            if not fully_sharded.is_unit(self.module):
                return super()._run(args, kwargs)
            _cover_forward_alone(self.module, self.compiler)
            return self.compiler.run_eagerly(self.method, args, kwargs)
        if (step := _step_with(self.module)) is not None:
            if eager.has_hooks(self.module):
                _cover_forward_alone(self.module, self.compiler)
            if not isinstance(forward := self.module.forward, Compiled):
                return step.run_block(self.module, forward, args, kwargs)
        elif rope.delays_the_gpu(self.module) and (step := _step()) is not None:
            return step.run_part(type(self.module), self.module.forward, args, kwargs)
        return self.method(*args, **kwargs)


class BlockForward(Compiled):
    """It appears in the middle of a job, so it follows a later change of the class, and is left out of copies."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.method = self._find_method()
        return super().__call__(*args, **kwargs)


def _step() -> Step | None:
    return getattr(state.current(), "step", None)


def _step_with(block: nn.Module) -> Step | None:
    return step if (step := _step()) is not None and id(block) in step.blocks else None


def _cover_forward_alone(module: nn.Module, compiler: Compiler) -> None:
    """Its hooks then stay out of the graph. FSDP's cannot be traced, and others often tell the blocks apart."""
    attributes = vars(module)
    if not isinstance(present := attributes.get("forward"), Compiled):
        hidden = None if isinstance(present, Entry) else present
        attributes["forward"] = BlockForward(module, "forward", hidden, compiler)


class Loop(Entry):
    """A library's own loop around the model, such as `generate`. It runs in the eager executor."""

    warns_of_draws = True

    __call__: Callable[..., Any] = Compiled.__call__  # in a graph of ours, the loop is traced like any method

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.compiler.is_running_eagerly():  # as a part of `forward`
            return self.method(*args, **kwargs)
        sentence_models.check_call(self.module, self.method, args, kwargs)
        settings = self.compiler.settings(warns_of_draws=self.warns_of_draws, **AROUND_THE_MODEL)
        call = functools.partial(run_with_gradients, settings, self.method, args, kwargs)
        if support.mixes_adapters(kwargs):  # the model is told by hooks
            call = functools.partial(covered, call, lambda: setting(_loop_mixes_adapters, True))
        return covered(call, lambda: running_with_gradients(settings))


class Generation(Loop):
    """The `generate` of a transformers model, which gains `seed`."""

    warns_of_draws = False  # `Processors` does

    def __call__(self, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        call = functools.partial(super().__call__, *args, **kwargs)
        if seed is None:  # then a `generate` inside another one keeps the outer one's
            return call()
        request = seeding.Request(seed, kwargs.get("assistant_model"))
        return covered(call, lambda: seeding.drawing(request), request.check_served)

    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Whatever the mode, only decode steps are replayed: the cache and an encoder's results must outlast them."""
        from bi_compile.wrapping.companions import add_step_inputs  # which imports this module
        from bi_compile.wrapping.generation.routing import routed  # which needs NumPy, as transformers does

        registries.register()
        add_step_inputs(self)
        padded_prompts.check_min_length(self.module, kwargs)
        kwargs = routed(self, args, kwargs, _loop_mixes_adapters.get())
        return covered(functools.partial(super()._run, args, kwargs), lambda: setting(_cuda_graphs, False))


class Processors(Entry):
    """`generate` asks for its logits processors here, once its configuration is final."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = inspect.signature(sys.modules["transformers"].GenerationMixin._get_logits_processor).parameters
        arguments = dict(zip([*names][1:], args, strict=False)) | kwargs  # an override may take only `**kwargs`
        processors = padded_prompts.ignoring_pads(self.method(*args, **kwargs), self.module, arguments)
        return seeding.with_our_draw(processors, self.module, arguments)


class LimitedRope(Entry):
    """The `forward` of a rotary embedding whose frequencies follow the batch's longest sequence, once that is long."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rope.check_length(self.module, *args, **kwargs)
        return self.method(*args, **kwargs)


class GradientHooks(Entry):
    """The `enable_input_require_grads` of a transformers model."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.method(*args, **kwargs)
        hooks.replace_gradient_hooks(self.module)


class GraphedDecoding(Entry):
    """`generate` asks for this when it has a static cache on a GPU. Transformers' own would be stock Inductor."""

    def __call__(self, *_: Any, **__: Any) -> Callable[..., Any]:
        module, graphs = self.module, self.compiler.graphs

        def step(**kwargs: Any) -> Any:
            with setting(_cuda_graphs, False):
                return module(**kwargs)

        def as_one_graph(*args: Any, **kwargs: Any) -> Any:
            with setting(_cuda_graphs, True):
                return caches.with_own_memory(module(*args, **kwargs), kwargs)

        def decode(*args: Any, **kwargs: Any) -> Any:
            if not chosen:
                is_allowed = self.compiler.allows_replays() and not _loop_mixes_adapters.get()
                replays = is_allowed and decoding.can_be_replayed(module, kwargs)
                verdicts = graphs.captures.setdefault(decoding.state_of(module), {})
                chosen.append(decoding.Replays(step, as_one_graph, verdicts, graphs.budget) if replays else None)
            return chosen[0](**kwargs) if chosen[0] and not args else as_one_graph(*args, **kwargs)

        chosen: list[decoding.Replays | None] = []
        return decode


def leads_to_us(forward: Any, module: nn.Module) -> bool:
    inner = other_libraries.innermost(forward, module)
    return isinstance(inner, Compiled) or (_is_our_function(inner) and OWN_FORWARD in vars(module))


def _is_our_function(function: object) -> bool:
    return getattr(function, "__globals__", None) is globals()


MODEL_METHODS: dict[str, type[Entry]] = {  # of a transformers model
    "generate": Generation,
    "_get_logits_processor": Processors,
    "get_compiled_call": GraphedDecoding,
    "enable_input_require_grads": GradientHooks,
}

"""The entries that keep a module wrapped when it is copied or changed, or else say that it is not."""

import contextlib
import copy
import functools
import inspect
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from bi_compile.eager import state
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import dynamo, eager
from bi_compile.wrapping import harness, other_libraries
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler
from bi_compile.wrapping.entries import (
    OWN_FORWARD,
    BlockForward,
    Call,
    Compiled,
    Entry,
    Loop,
    leads_to_us,
    outside_the_other_graph,
)
from bi_compile.wrapping.hugging_face import seeding, sentence_models, support

RECORD = "_bi_compile_wrapping"
_DROP_THEIR_CACHE = {f"transformers.models.{name}.modeling_{name}" for name in ("phi3", "phimoe", "phi4_multimodal")}

harness.install()


def add_companions(entry: Compiled) -> None:
    """The entries that are not pickled. The module's own state may not be there yet."""
    kinds: dict[str, type[Entry]] = {eager.REPLICATE: Replication, "__reduce_ex__": Copying}
    if entry.name == "forward":
        kinds[eager.COMPILED_CALL] = Watch
        if entry.hidden is None:
            vars(entry.module).setdefault(OWN_FORWARD, entry)
    if hasattr(type(entry.module), "init_continuous_batching"):
        kinds |= {"init_continuous_batching": ContinuousBatching, "generate_batch": BatchGeneration}
    if hasattr(type(entry.module), "_get_candidate_generator"):
        kinds |= {"_get_candidate_generator": Candidates, "_extract_generation_mode_kwargs": LoopArguments}
    if hasattr(type(entry.module), "_optimize_model_for_decode"):
        kinds["_optimize_model_for_decode"] = DecodeExperts
    if sentence_models.is_model(entry.module):
        kinds |= {name: kind for name, kind in _OF_SENTENCE_MODELS.items() if hasattr(type(entry.module), name)}
    for name, kind in kinds.items():
        if vars(entry.module).get(name) is None:
            vars(entry.module)[name] = kind(entry.module, name, None, entry.compiler)


def add_step_inputs(entry: Entry) -> None:
    """At each `generate`, since PEFT puts back the method that it found, perhaps before `wrap`."""
    method = getattr(entry.module, name := "prepare_inputs_for_generation", None)
    if other_libraries.home(other_libraries.innermost(method, entry.module)) in _DROP_THEIR_CACHE:
        vars(entry.module)[name] = StepInputs(entry.module, name, None, entry.compiler)


class Companion(Entry):
    """It keeps another entry of its module true. That one brings it back after pickling."""


class ContinuousBatching(Companion):
    """Refuses in the caller's thread, before transformers starts its own or changes the model's attention."""

    def __call__(self, *_: Any, **__: Any) -> None:
        support.refuse_continuous_batching()


class BatchGeneration(Companion):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from bi_compile.wrapping.generation.batches import generate_batch

        return generate_batch(self.module, *args, **kwargs)


class LoopArguments(Companion):
    """`generate` would keep the streamer, the tokenizer and the assistant from a loop that is not its own."""

    def __call__(self, custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = other_libraries.home(custom_generate).startswith("bi_compile.")
        return self.method(None if is_ours else custom_generate, *args, **kwargs)


class Candidates(Companion):
    """transformers' own loop asks here for what makes the drafts of speculative decoding."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return seeding.with_exact_drafts(self.method(*args, **kwargs))


class DecodeExperts(Companion):
    """transformers 5.17 decodes with batched experts on a GPU. Autocast reaches those, and not the prefill's."""

    def __call__(self) -> Any:
        device: Any = self.module.device
        return contextlib.nullcontext() if torch.is_autocast_enabled(device.type) else self.method()


class OtherLoop(Companion, Loop):
    """A method that computes around the model. The workers of a pool call `_inference`, and not `encode`."""


class PoolStart(Companion):
    """Each worker gets a pickle of the model, and so is wrapped only if the model is now."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pool = self.method(*args, **kwargs)
        sentence_models.wrapped_pools.add(pool["input"])
        return pool


_OF_SENTENCE_MODELS: dict[str, type[Entry]] = {
    "_inference": OtherLoop,
    "similarity": OtherLoop,
    "similarity_pairwise": OtherLoop,
    "start_multi_process_pool": PoolStart,
}


class StepInputs(Companion):
    """Phi drops its cache when the padded batch outgrows its short RoPE, and under transformers 5.17 its context too.

    A wrapped model's RoPE does not change, so its cache stays valid.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(inspect.signature(self.method).parameters, args, strict=False)) | kwargs
        return sys.modules["transformers"].GenerationMixin.prepare_inputs_for_generation(self.module, **named)


class Watch(Companion):
    """The call of a module whose `forward` is an entry, until another library replaces that."""

    _find_method = Call._find_method

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.report_to(self.compiler)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.take_back_forward()
            computes_outside = eager.has_hooks(self.module) or not self._has_our_forward()
            if computes_outside and not self.compiler.is_running_eagerly():
                return self.compiler.run_eagerly(self.method, args, kwargs, **AROUND_THE_MODEL)
        elif not dynamo.is_tracing_for_us():
            return outside_the_other_graph(self, args, kwargs)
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
        if eager.IS_REPLICA not in vars(self.module):
            compiler.watches = [*(each for each in compiler.watches if each() not in (None, self)), weakref.ref(self)]

    @functools.cached_property
    def parts(self) -> set[int]:
        return set(map(id, self.module.modules()))

    def _has_our_forward(self) -> bool:
        forward = vars(self.module).get("forward")
        return type(forward) is Compiled or leads_to_us(forward, self.module)

    def check(self, called: nn.Module) -> None:
        """`called` runs outside any graph. A replaced `forward` is covered only by a call of the module itself."""
        forward = vars(self.module).get("forward")
        if state.current() is None and not self._has_our_forward() and id(called) in self.parts:
            warn_once(
                f"The forward of a wrapped {type(self.module).__name__} has been replaced, by code from "
                f"{other_libraries.home(other_libraries.innermost(forward or self.module.forward, self.module))}. "
                "What that computes outside the model's layers runs stock kernels, without the guarantee. "
                "Call the model itself and not its forward, or call bi_compile.wrap(model) again.",
                self.compiler.owner,
                topic="forward",
            )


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
        kept = {name: value for name, value in recipe[2].items() if not isinstance(value, Companion | BlockForward)}
        if isinstance(forward := recipe[2].get("forward"), BlockForward) and forward.hidden is not None:
            kept["forward"] = forward.hidden
        recipe = *recipe[:2], kept, *recipe[3:]
        if sys._getframe(1).f_code is not copy.copy.__code__:
            return recipe
        twin = copy.copy(types.SimpleNamespace(__reduce_ex__=lambda _: recipe))  # type: ignore[arg-type]
        if isinstance(call := vars(self.module).get(eager.COMPILED_CALL), Call):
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
            add_companions(entry)
    if RECORD in attributes:
        attributes[RECORD] = attributes[RECORD].for_copy(twin, made)
    return twin

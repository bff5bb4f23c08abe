"""Asks Dynamo what it is tracing or running, and tells it how."""

import contextlib
import dataclasses
import logging
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo import config, convert_frame, eval_frame, reset_code_caches
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import guard_failures
from torch._functorch import config as autograd_config
from torch._subclasses import fake_impls
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from bi_compile.kernels.runtime.private.core import patched

ORIGINAL_MODULE = "_orig_mod"  # the attribute of an OptimizedModule
_SOME_ROWS = 13  # which few other sizes equal
_LOGGER_METHODS = ("debug", "info", "warning", "info_once", "warning_once", "warning_advice")  # three are transformers'


@torch.compiler.assume_constant_result
def is_tracing_for_us() -> bool:
    """Whether the graph that Dynamo is tracing goes to our backend."""
    return _is_ours(InstructionTranslator.current_tx().output.compiler_fn)


def calls_another_backend(compiled: types.CodeType) -> bool:
    """For a bytecode hook, which Dynamo calls from the frame that holds the backend."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_globals is vars(convert_frame) and "compiler_fn" in frame.f_locals):
        frame = frame.f_back
    has_graph = any(name.startswith("__compiled_fn") for name in compiled.co_names)
    return has_graph and not (frame and _is_ours(frame.f_locals["compiler_fn"]))


def _is_ours(backend: Any) -> bool:
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's splitter calls it
    return "batch_invariant" in (getattr(backend, "compiler_name", None), getattr(backend, "_compiler_name", None))


@torch.compiler.assume_constant_result
def trace_for_any_shape() -> None:
    """For this trace only: sizes that happen to be equal stay independent, floats are constants, and hooks count.

    Recurrent layers are traced too, and log messages, which would break the graph, are left out.
    """
    output = InstructionTranslator.current_tx().output
    output.shape_env.settings = dataclasses.replace(output.shape_env.settings, duck_shape=False)
    logs = {getattr(logging.Logger, name) for name in _LOGGER_METHODS if hasattr(logging.Logger, name)}
    patches, ignored = contextlib.ExitStack(), config.ignore_logging_functions | logs
    patches.enter_context(config.patch(specialize_float=True, allow_rnn=True, ignore_logging_functions=ignored))
    # Hugging Face's `kernels` sets and resets a variable in each layer, which a checkpoint would otherwise refuse.
    patches.enter_context(config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))
    patches.callback(_guard_empty_hooks, output.guards)
    output.add_cleanup_hook(patches.close)


def for_this_trace(context: contextlib.AbstractContextManager[Any]) -> None:
    """It ends before the backend is called."""
    (stack := contextlib.ExitStack()).enter_context(context)
    InstructionTranslator.current_tx().output.add_cleanup_hook(stack.close)


def trace_for_size_one(has_one_row: bool) -> None:
    """A symbol may stand for 1. A size that is 1 now stays fixed, unless it is the batch.

    That is traced as if it were larger, or Inductor would take B * L for L. The guards are checked on the real call.
    """
    shapes: Any = InstructionTranslator.current_tx().output.shape_env
    create, describe = shapes.create_symbol, shapes._create_symbolic_sizes_strides_storage_offset

    def create_symbol(size: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if "do_not_specialize_zero_one" in kwargs and getattr(source, "idx", None) is not None:
            kwargs["do_not_specialize_zero_one"] = size > 1
        return create(size, source, *args, **kwargs)

    def describe_tensor(sizes: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = getattr(kwargs.get("symbolic_context"), "dynamic_sizes", ())
        if has_one_row and len(kinds) > 1 and sizes[0] == 1 and kinds[0] is not DimDynamic.STATIC:
            kwargs["hint_overrides"] = {0: _SOME_ROWS} | (kwargs.get("hint_overrides") or {})
        return describe(sizes, *args, **kwargs)

    def default_range(do_not_specialize_zero_one: bool = False) -> Any:
        return ValueRanges(1 if do_not_specialize_zero_one else 2, int_oo)  # sympy is told that a size is positive

    shapes.create_symbol, shapes._default_value_range = create_symbol, default_range  # the backend asks them again
    shapes._create_symbolic_sizes_strides_storage_offset = describe_tensor
    for_this_trace(serving_size_one(True))


@contextlib.contextmanager
def serving_size_one(serves: bool) -> Iterator[None]:
    """PyTorch's code then takes its general path for a symbol that may be 1, and adds no guard."""
    stock = fake_impls._compute_stride

    def strides_of_view(*layouts: Any, size_oblivious: bool = False) -> Any:
        """Inductor asks without regard to the setting."""
        found = stock(*layouts, size_oblivious=True) if serves else None
        return stock(*layouts, size_oblivious=size_oblivious) if found is None else found

    with shape_config.patch(backed_size_oblivious=serves), patched([(fake_impls, "_compute_stride", strides_of_view)]):  # type: ignore[attr-defined]
        yield


def serves_size_one() -> bool:
    return shape_config.backed_size_oblivious


def trace_as_symbols(attributes: Iterable[str]) -> None:
    """Dynamo takes a module's integers for constants."""
    patterns = [torch.compiler.config.dynamic_sources, *(rf".*\.{name}$" for name in attributes)]
    for_this_trace(torch.compiler.config.patch(dynamic_sources=",".join(patterns)))  # type: ignore[attr-defined]


def compiling_backward_at_once() -> contextlib.AbstractContextManager[Any]:
    """So that it has the settings of the forward pass, and fails while the call can still run eagerly.

    It cannot know of a later `retain_graph=True`, and so must not overwrite what the forward pass has saved.
    """
    return autograd_config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False)  # type: ignore[attr-defined]


def note_fixed_sizes(found: dict[str, int]) -> None:
    """At the end of this trace: the sizes of inputs that began as symbols and became constants, by name."""
    output = InstructionTranslator.current_tx().output
    shapes = output.shape_env

    def note() -> None:
        sizes = {each[0].name: shapes.replace(symbol) for symbol, each in shapes.var_to_sources.items() if each}
        found.update({name: int(size) for name, size in sizes.items() if size.is_Integer})

    output.add_cleanup_hook(note)


def traced_code() -> list[types.CodeType]:
    return InstructionTranslator.current_tx().output.traced_code


def count_graphs(code: types.CodeType) -> int:
    return len(_debug_get_cache_entry_list(code))


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """It runs a graph of `function` whose guards hold, or else the function itself."""
    return torch._dynamo.run(function)


def last_guard_failure(code: types.CodeType) -> str:
    """Dynamo lists them for each graph, from the one that has run last."""
    failures = guard_failures.get(code, [])[1 - count_graphs(code) :]
    return str(failures[0]).strip().partition("\n")[0].partition(": ")[2].partition("  #")[0] if failures else ""


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, Unsupported)


def is_from_tracing(error: Exception) -> bool:
    """And not from the compiler."""
    return is_from_compiling(error) and not isinstance(error, BackendCompilerFailed)


def is_from_compiling(error: Exception) -> bool:
    """Dynamo lets some errors through as they are, such as its own failed assertions, but it numbers them all."""
    return isinstance(error, TorchDynamoException) or hasattr(error, "compile_id")


def _guard_empty_hooks(guards: Any) -> None:
    """Dynamo skips these guards, and would run a graph without the hooks that were added since."""
    for guard in list(guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            guards.add(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def running_function() -> object:
    """What was given to the torch.compile that is running a graph. A module stands for its methods."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame)):
        frame = frame.f_back
    function = frame.f_locals["fn"] if frame else running_function  # a graph may be called without Dynamo
    inner = getattr(function, "__wrapped__", None)  # Dynamo puts a frame of its own around PyTorch's
    candidates = getattr(function, "__self__", None), inner, getattr(inner, "__self__", None)
    return next((each for each in candidates if isinstance(each, torch.nn.Module)), function)


def call_beside_other_threads(compiled: Callable[..., Any], *args: Any) -> Any:
    """torch 2.11 refuses a compiled call, before it starts, while any thread is tracing."""
    try:
        return compiled(*args)
    except RuntimeError as error:
        if "using FX to symbolically trace" not in str(error):
            raise
    # The refusal leaves this set, and Dynamo would from now on skip each function without fullgraph=True.
    if overrides := vars(eval_frame).get("_EvalFrameOverride"):
        vars(eval_frame)["set_eval_frame_override"](overrides.NONE)
    with convert_frame.compile_lock:
        return compiled(*args)


def mark_static_address(tensor: torch.Tensor) -> None:
    if not hasattr(tensor, "_dynamo_static_input_type"):
        torch._dynamo.mark_static_address(tensor, guard=False)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()

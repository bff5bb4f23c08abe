"""Asks Dynamo what it is tracing or running, and tells it how."""

import contextlib
import contextvars
import dataclasses
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, reset_code_caches
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.symbolic_convert import InstructionTranslator

ORIGINAL_MODULE = "_orig_mod"  # the attribute of an OptimizedModule
_LOGGER_METHODS = ("debug", "info", "warning", "info_once", "warning_once", "warning_advice")  # three are transformers'

# `trace_for_any_shape` adds an entry: the sizes of inputs that its graph is nevertheless fixed to, by name.
traces: contextvars.ContextVar[list[dict[str, int]]] = contextvars.ContextVar("traces")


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
    patches.callback(_note_trace, output.shape_env)
    output.add_cleanup_hook(patches.close)


def _note_trace(shapes: Any) -> None:
    sizes = {sources[0].name: shapes.replace(symbol) for symbol, sources in shapes.var_to_sources.items() if sources}
    traces.get([]).append({name: int(size) for name, size in sizes.items() if size.is_Integer})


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

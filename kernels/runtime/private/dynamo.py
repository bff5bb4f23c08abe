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
from torch._dynamo import config, convert_frame, eval_frame, graph_break, reset_code_caches, symbolic_convert
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.eval_frame import OptimizedModule, skip_code
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import GraphCompileReason
from torch._dynamo.source import AttrSource, DictGetItemSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import guard_failures
from torch._dynamo.variables import torch as torch_variables
from torch._functorch import config as autograd_config

from bi_compile.kernels.runtime.private.core import patched

ORIGINAL_MODULE = "_orig_mod"  # the attribute of an OptimizedModule
_LOGGER_METHODS = ("debug", "info", "warning", "info_once", "warning_once", "warning_advice")  # three are transformers'


def guard_every_weight() -> None:
    """Older releases skip a weight's guards while its module holds the same object, as after `module.bfloat16()`.

    The guards are built after the backend has returned, so the setting has to stay.
    """
    if torch.__version__ < "2.14":
        config.skip_tensor_guards_with_matching_dict_tags = False


def is_tracing() -> bool:
    """For code that Dynamo runs on fake tensors, and does not trace."""
    return getattr(symbolic_convert.tls, "current_tx", None) is not None


@torch.compiler.assume_constant_result
def is_tracing_for_us() -> bool:
    """Whether the graph that Dynamo is tracing goes to our backend."""
    return _is_ours(InstructionTranslator.current_tx().output.compiler_fn)


@torch.compiler.assume_constant_result
def is_traced_without(option: str) -> bool:
    """Whether the call of torch.compile for which Dynamo is tracing has that option off."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    given = getattr(getattr(backend, "_torchdynamo_orig_backend", backend), "kwargs", {})
    return not (given.get("options") or {}).get(option)


def tell_compiling_from_exporting() -> None:
    """torch 2.11 traces `is_exporting()` as true. A graph would then take another branch than the eager executor."""
    stock = torch_variables.tracing_state_functions

    def answers() -> dict[Any, Any]:
        is_for_us = is_tracing() and is_tracing_for_us()
        return stock() | {torch.compiler.is_exporting: torch.compiler.is_exporting()} if is_for_us else stock()

    torch_variables.tracing_state_functions = answers  # type: ignore[assignment]


def traced_module(name: str) -> Any:
    """For a function that Dynamo runs as it traces: a local module of its caller. torch 2.11 would not pass it on."""
    return _traced_local(name).value


def guard_parameter_types(module: str, names: Iterable[str]) -> None:
    """Those of `traced_module(module)`. Traced code that asked for a type would make the parameter a graph's input."""
    parameters = AttrSource(_traced_local(module).source, "_parameters")
    for name in names:
        install_guard(DictGetItemSource(parameters, name).make_guard(GuardBuilder.TYPE_MATCH))


def _traced_local(name: str) -> Any:
    return InstructionTranslator.current_tx().output.current_tx.symbolic_locals[name].realize()


def has_begun_an_export() -> bool:
    """`torch.compiler.is_exporting` says so only after the weights have been read."""
    return getattr(sys.modules.get("torch.export._trace"), "_EXPORT_MODULE_HIERARCHY", None) is not None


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


def trace_as_symbols(attributes: Iterable[str]) -> None:
    """Dynamo takes a module's integers for constants."""
    patterns = [torch.compiler.config.dynamic_sources, *(rf".*\.{name}$" for name in attributes)]
    for_this_trace(torch.compiler.config.patch(dynamic_sources=",".join(patterns)))  # type: ignore[attr-defined]


@contextlib.contextmanager
def compiling_backward_at_once() -> Iterator[None]:
    """So that it has the settings of the forward pass, and fails while the call can still run eagerly.

    It cannot know of a later `retain_graph=True`, and so must not overwrite what the forward pass has saved.
    """
    from torch._functorch._aot_autograd import graph_compile

    donating_nothing = patched([(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_, **__: [])])
    with autograd_config.patch(force_non_lazy_backward_lowering=True), donating_nothing:  # type: ignore[attr-defined]
        yield


def without_marks_for_the_profiler() -> contextlib.AbstractContextManager[Any]:
    """They only name the time before a graph, to which they add."""
    return config.patch({name: False for name in ["record_runtime_overhead"] if hasattr(config, name)})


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

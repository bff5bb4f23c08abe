"""Closes the ways in which Dynamo goes back to eager kernels in silence."""

import contextlib
import dataclasses
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch._dynamo import config, convert_frame, eval_frame, exc
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from bi_compile.passes.audit.origins import user_line

_LIMITS = ("recompile_limit", "accumulated_recompile_limit")
_LOGGER_METHODS = ("debug", "info", "warning", "info_once", "warning_once", "warning_advice")  # three are transformers'


def lift_recompile_limits() -> None:
    """Past a limit, a function runs eagerly. The defaults are changed too, since they reach every thread."""
    for name in _LIMITS:
        config._config[name].default = sys.maxsize  # type: ignore[attr-defined]
        setattr(config, name, sys.maxsize)


def has_own_recompile_limit() -> bool:
    """Whether this compilation comes from `torch.compile(recompile_limit=...)`, which no setting can lift."""
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(convert_frame))
    return any(getattr(frame.f_locals.get("self"), "_recompile_limit", None) is not None for frame in callers)


def suppresses_errors() -> bool:
    return bool(config.suppress_errors)


def would_swallow(error: Exception) -> bool:
    """Whether Dynamo would answer this error of a backend's by running the function eagerly."""
    if isinstance(error, exc.RestartAnalysis):
        return False
    quiet = (*exc.exceptions_allowed_to_be_fallback, exc.SkipFrame, exc.Unsupported)
    return suppresses_errors() or isinstance(error, quiet)


def graph_break(module: GraphModule) -> tuple[str, str] | None:
    """The reason and the user's line, if this graph ends in a break."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or reason.reason.startswith("DDPOptimizer"):  # it runs nothing eagerly
        return None
    return described(reason.reason, reason.user_stack)


def break_before(module: GraphModule) -> tuple[str, str] | None:
    """The same, if this graph follows a break. One that had no operator before it is seen in no other way."""
    if not hasattr(module, "compile_subgraph_reason"):
        return None
    code = InstructionTranslator.current_tx().f_code
    if not (resumed := re.fullmatch(r"torch_dynamo_resume_in_(.+)_at_(\d+)", code.co_name)):
        return None
    frame = traceback.FrameSummary(code.co_filename, int(resumed[2]), resumed[1])
    return described("Dynamo cannot trace this line", [frame])


def described(reason: str, frames: Iterable[traceback.FrameSummary]) -> tuple[str, str]:
    trace = "".join(f'File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}\n' for f in frames)
    return reason.strip().partition("\n")[0], user_line(trace)


def running_function() -> object:
    """What was given to the torch.compile that is running a graph. A module stands for its methods."""
    frame: Any = sys._getframe()
    while frame and not (frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame)):
        frame = frame.f_back
    function = frame.f_locals["fn"] if frame else running_function  # a graph may be called without Dynamo
    inner = getattr(function, "__wrapped__", None)  # Dynamo puts a frame of its own around PyTorch's
    candidates = getattr(function, "__self__", None), inner, getattr(inner, "__self__", None)
    return next((each for each in candidates if isinstance(each, torch.nn.Module)), function)


def after_backward(callback: Callable[[], None]) -> None:
    """At the end of the backward pass that this thread is running, if any."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def require_compilation() -> None:
    """Refuses the switches under which a compiled function runs eagerly, or under another backend."""
    stance = eval_frame._stance
    if stance.stance not in ("default", "fail_on_recompile") or stance.backend is not None:
        forced = "" if stance.backend is None else f", force_backend={stance.backend!r}"
        _refuse(f"torch.compiler.set_stance({stance.stance!r}{forced})")
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            _refuse(f"{variable}=1")
    if config.disable:
        _refuse("torch._dynamo.config.disable")
    if torch._C._len_torch_dispatch_stack():
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        _refuse(f"the active TorchDispatchMode {type(modes[-1]).__name__}")


def refuse_eager_run() -> NoReturn:
    _refuse("a switch of Dynamo's, or a tracer such as torch.jit.trace,")


def _refuse(switch: str) -> NoReturn:
    raise RuntimeError(
        f"With {switch} a wrapped model would run stock kernels, and lose its batch invariance. "
        "Switch that off, or call bi_compile.unwrap(model)."
    )


@torch.compiler.assume_constant_result
def is_tracing_for_us() -> bool:
    """Whether the graph that Dynamo is tracing goes to our backend."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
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


def _guard_empty_hooks(guards: Any) -> None:
    """Dynamo skips these guards, and would run a graph without the hooks that were added since."""
    for guard in list(guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            guards.add(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def call_beside_other_threads(compiled: Callable[..., Any], *args: Any) -> Any:
    """torch 2.11 refuses a compiled call, before it starts, while any thread is tracing."""
    try:
        return compiled(*args)
    except RuntimeError as error:
        if "using FX to symbolically trace" not in str(error):
            raise
    with convert_frame.compile_lock:
        return compiled(*args)


def never_traced(reason: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: torch.compiler.disable(function, reason=reason)


def is_compiled_module(model: object) -> bool:
    return isinstance(model, eval_frame.OptimizedModule)


def mark_static_address(tensor: torch.Tensor) -> None:
    if not hasattr(tensor, "_dynamo_static_input_type"):
        torch._dynamo.mark_static_address(tensor, guard=False)


def function_mode() -> object:
    return torch.overrides._get_current_function_mode()


def push_function_modes(modes: list[Any]) -> None:
    """Empties the list, from its end."""
    while modes:
        torch.overrides._push_mode(modes.pop())


def pop_function_modes(down_to: object) -> list[Any]:
    modes = []
    while function_mode() is not down_to and function_mode() is not None:
        modes.append(torch.overrides._pop_mode())
    return modes


def without_function_mode() -> contextlib.AbstractContextManager[Any]:
    return torch.overrides._pop_mode_temporarily()

"""Finds and closes the ways in which Dynamo goes back to eager kernels in silence."""

import os
import sys
import traceback

import torch
from torch._dynamo import config, convert_frame, eval_frame, exc
from torch.utils._python_dispatch import _get_current_dispatch_mode


def lift_recompile_limits() -> None:
    """Past a limit, a function runs eagerly. The defaults are changed too, since they reach every thread."""
    for name in ("recompile_limit", "accumulated_recompile_limit"):
        config._config[name].default = sys.maxsize  # type: ignore[attr-defined]
        setattr(config, name, sys.maxsize)


def has_own_recompile_limit() -> bool:
    """Whether this compilation comes from `torch.compile(recompile_limit=...)`, which no setting can lift."""
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(convert_frame))
    return any(getattr(frame.f_locals.get("self"), "_recompile_limit", None) is not None for frame in callers)


def would_swallow(error: Exception) -> bool:
    """Whether Dynamo would answer this error of a backend's by running the function eagerly."""
    if isinstance(error, exc.RestartAnalysis):
        return False
    quiet = (*exc.exceptions_allowed_to_be_fallback, exc.SkipFrame, exc.Unsupported)
    return config.suppress_errors or isinstance(error, quiet)


def eager_switch() -> str | None:
    """The switch, if any, under which a compiled function would now run eagerly, or under another backend."""
    stance = eval_frame._stance
    if stance.stance not in ("default", "fail_on_recompile") or stance.backend is not None:
        forced = "" if stance.backend is None else f", force_backend={stance.backend!r}"
        return f"torch.compiler.set_stance({stance.stance!r}{forced})"
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            return f"{variable}=1"
    if config.disable:
        return "torch._dynamo.config.disable"
    mode = _get_current_dispatch_mode()
    return None if mode is None else f"the active TorchDispatchMode {type(mode).__name__}"


def is_recording() -> bool:
    """Whether a tracer is noting down the operators, for a program that would then run stock kernels."""
    return (
        torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch.compiler.is_exporting()
    )

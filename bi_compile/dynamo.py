"""Closes the ways in which Dynamo goes back to eager kernels in silence. Its private names stay in this module."""

import sys

import torch
from torch._dynamo import config, exc
from torch.fx import GraphModule

from bi_compile.passes.audit import user_line

_LIMITS = ("recompile_limit", "accumulated_recompile_limit")


def lift_recompile_limits() -> None:
    """Past a limit, a function runs eagerly. This is our one change to the process: defaults reach every thread."""
    for name in _LIMITS:
        config._config[name].default = sys.maxsize  # type: ignore[attr-defined]
        setattr(config, name, sys.maxsize)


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
    if reason is None or not reason.graph_break:
        return None
    trace = "".join(f'File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}\n' for f in reason.user_stack)
    return reason.reason.strip().partition("\n")[0], user_line(trace)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()

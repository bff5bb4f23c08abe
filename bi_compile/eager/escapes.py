"""Notices the kernels that run in the mode without passing the dispatcher: Triton's, and another backend's."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from bi_compile import declarations
from bi_compile.eager import state
from bi_compile.eager.reporting import report_uncovered
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import dynamo
from bi_compile.kernels.runtime.private.core import has_triton_package


def watch() -> None:
    """Dynamo's guards see the mode, so a function that was compiled outside it is compiled again."""
    dynamo.register_bytecode_hook(_on_compiled_frame)
    if torch.cuda.is_available() and has_triton_package():
        _watch_triton()


def _on_compiled_frame(code: types.CodeType, new_code: types.CodeType) -> None:
    if (settings := state.current()) is not None and dynamo.calls_another_backend(new_code):
        warn_once(
            f"{code.co_qualname} is compiled by another backend, whose kernels the batch-invariant mode does not "
            f'reach.\n  {code.co_filename}:{code.co_firstlineno}\nPass backend="batch_invariant" to torch.compile.',
            settings.owner,
        )


def _watch_triton() -> None:
    """Not with Triton's launch hook, under which Inductor gives up its quick launcher for the whole process."""
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction

    run, with_grid = JITFunction.run, CompiledKernel.__getitem__

    @functools.wraps(run)
    def run_watched(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup"):
            _on_triton_launch(kernel.__name__)
        return run(kernel, *args, **kwargs)

    def with_grid_watched(kernel: Any, grid: Any) -> Callable[..., Any]:
        launch = with_grid(kernel, grid)
        return lambda *args, **kwargs: _on_triton_launch(kernel.name) or launch(*args, **kwargs)

    JITFunction.run, CompiledKernel.__getitem__ = run_watched, with_grid_watched


def _on_triton_launch(name: str) -> Any:
    """Our own kernels run with the mode suspended, and Inductor's take another way."""
    if state.current() is not None and not any(each.endswith(f".{name}") for each in declarations.declared):
        report_uncovered(f"The Triton kernel {name}")

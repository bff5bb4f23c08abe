"""Notices the kernels that run in the mode without passing the dispatcher: Triton's, and another backend's."""

import re
import types
from typing import Any

import torch

from bi_compile import declarations
from bi_compile.eager import state
from bi_compile.eager.reporting import report_uncovered
from bi_compile.errors import warn_once
from bi_compile.kernels.runtime.private import dynamo
from bi_compile.kernels.runtime.private.core import has_triton_package

_INDUCTORS = re.compile(r"triton_$|triton_[a-z]{3}_fused")  # the names of its kernels


def watch() -> None:
    """Dynamo's guards see the mode, so a function that was compiled outside it is compiled again."""
    dynamo.register_bytecode_hook(_on_compiled_frame)
    if torch.cuda.is_available() and has_triton_package():
        from triton import knobs

        knobs.runtime.launch_enter_hook.add(_on_triton_launch)


def _on_compiled_frame(code: types.CodeType, new_code: types.CodeType) -> None:
    if (settings := state.current()) is not None and dynamo.calls_another_backend(new_code):
        warn_once(
            f"{code.co_qualname} is compiled by another backend, whose kernels the batch-invariant mode does not "
            f'reach.\n  {code.co_filename}:{code.co_firstlineno}\nPass backend="batch_invariant" to torch.compile.',
            settings.owner,
        )


def _on_triton_launch(launch: Any) -> None:
    """Our own kernels run with the mode suspended, and Inductor's have had their warning."""
    if state.current() is None or _INDUCTORS.match(name := launch.get()["name"]):
        return
    if not any(each.endswith(f".{name}") for each in declarations.declared):
        report_uncovered(f"The Triton kernel {name}")

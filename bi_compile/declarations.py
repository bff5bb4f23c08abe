"""The operators for which the user vouches."""

from typing import Any, TypeVar

import torch

from bi_compile.kernels.runtime.private.eager import an_overload
from bi_compile.passes.audit.classify import name_of
from bi_compile.passes.audit.findings import kernel_name

Operator = TypeVar("Operator")

declared: set[str] = set()
refused: set[str] = set()


def declare_invariant(op: Operator) -> Operator:
    """Vouch that a sample's bits in `op` depend on that sample alone, so that the audit lets it through.

    `op` is a `torch.library.custom_op`, an entry of `torch.ops` (with all its overloads) or a Triton kernel.
    It is returned, so this works as a decorator. Nothing checks the claim.
    """
    name = _name(op)
    declared.add(name)
    if name in refused:
        refused.clear()
        torch.compiler.reset()  # Dynamo has cached the refusal
    return op


def _name(op: Any) -> str:
    if (overload := an_overload(op)) is not None:
        return name_of(overload)
    if type(op).__module__.startswith("triton."):
        return kernel_name(op)
    raise TypeError(f"declare_invariant takes a custom op, an entry of torch.ops or a Triton kernel, not {op!r}")

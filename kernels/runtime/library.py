"""The `torch.ops.bi_compile` namespace.

An operator imports its GPU module where it calls it, since that imports Triton, which a machine without a GPU may lack.
"""

from collections.abc import Callable
from typing import Any

import torch

from bi_compile.kernels.runtime.checks import Unmet, naming_operands, without_guards
from bi_compile.kernels.runtime.private.core import schema as schema_of

NAMESPACE = "bi_compile"
ARITHMETIC = 4  # goes up with every change of a result's bits; tests/golden notices one
_library = torch.library.Library(NAMESPACE, "DEF")

# The operators that have no kernel of their own, with the PyTorch code that Inductor compiles in their place.
WRITTEN_IN_ATEN: dict[Any, Callable[..., Any]] = {}


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    tags: tuple[torch.Tag, ...] = (),
    check: Callable[..., None] | None = None,
) -> Any:
    """Register an operator and return its overload.

    Kernels take any strides, so Inductor never has to copy an operand for them, unless `tags` ask for dense ones.
    `check` is given the arguments before the kernel or the fake is. It may read a tensor's shape, ndim, dtype and
    device, and always sees sizes as plain numbers.
    """
    tags = tags if torch.Tag.needs_contiguous_strides in tags else (torch.Tag.flexible_layout, *tags)
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    if check is not None:
        kernel, fake = _checked(operator, check, kernel), _checked(operator, without_guards(check), fake)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return operator


def _checked(operator: Any, check: Callable[..., None], kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        try:
            check(*args)
        except Unmet as unmet:
            raise naming_operands(schema_of(operator), unmet, args) from None
        return kernel(*args)

    return run


def define_in_aten(
    schema: str,
    body: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    check: Callable[..., None] | None = None,
) -> Any:
    """Register an operator that is plain PyTorch. Its body can serve as its fake, at some cost in tracing time."""
    operator = define(schema, body, fake or body, check=check)
    WRITTEN_IN_ATEN[operator] = body
    return operator


def on_gpu(x: torch.Tensor) -> bool:
    """A kernel is given meta tensors only for precompilation, which collects the launches that a GPU will need."""
    return x.is_cuda or x.is_meta


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32

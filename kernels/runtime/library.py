"""The `torch.ops.bi_compile` namespace.

An operator imports its GPU module where it calls it, since that imports Triton, which a machine without a GPU may lack.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from bi_compile.kernels.runtime.checks import Unmet, naming_operands, without_guards
from bi_compile.kernels.runtime.private.core import schema as schema_of

Function = Callable[..., Any]
Decorator = Callable[[Function], Any]
NAMESPACE = "bi_compile"
ARITHMETIC = 10  # goes up with every change of a result's bits; tests/golden notices one
_library = torch.library.Library(NAMESPACE, "DEF")

KERNELS: dict[Any, Function] = {}  # each operator's, with its check
# The operators that have no kernel of their own, with the PyTorch code that Inductor compiles in their place.
WRITTEN_IN_ATEN: dict[Any, Function] = {}
# For each operator whose bits follow the device, the one with the same schema that gives a CPU's bits on a GPU.
PORTABLE: dict[Any, Any] = {}


def define(schema: str, fake: Function, check: Function | None = None, tags: tuple[torch.Tag, ...] = ()) -> Decorator:
    """Turns a kernel into an operator, which takes the kernel's name unless `schema` has one.

    Kernels take any strides, so Inductor never has to copy an operand for them, unless `tags` ask for dense ones.
    `check` is given the arguments before the kernel or the fake is. It may read a tensor's shape, ndim, dtype and
    device, and always sees sizes as plain numbers.

    A kernel with the keyword `portable` becomes a second operator too, `portable_<name>`, which sets it.
    """
    tags = tags if torch.Tag.needs_contiguous_strides in tags else (torch.Tag.flexible_layout, *tags)

    def register(kernel: Function) -> Any:
        signature = kernel.__name__ + schema if schema.startswith("(") else schema
        operator = register_as(signature, kernel)
        if inspect.isfunction(kernel) and "portable" in (kernel.__kwdefaults__ or ()):
            PORTABLE[operator] = register_as(f"portable_{signature}", functools.partial(kernel, portable=True))
        return operator

    def register_as(signature: str, kernel: Function) -> Any:
        name = _library.define(signature, tags=(torch.Tag.pt2_compliant_tag, *tags))
        operator = getattr(getattr(torch.ops, NAMESPACE), name).default
        KERNELS[operator] = _checked(operator, check, kernel) if check else kernel
        _library.impl(name, KERNELS[operator], "CompositeExplicitAutograd")
        checked_fake = _checked(operator, without_guards(check), fake) if check else fake
        torch.library.register_fake(f"{NAMESPACE}::{name}", checked_fake, lib=_library)
        return operator

    return register


def _checked(operator: Any, check: Function, kernel: Function) -> Function:
    def run(*args: Any) -> Any:
        try:
            check(*args)
        except Unmet as unmet:
            raise naming_operands(schema_of(operator), unmet, args) from None
        return kernel(*args)

    return run


def define_in_aten(schema: str, fake: Function | None = None, check: Function | None = None) -> Decorator:
    """For an operator that is plain PyTorch. Its body can serve as its fake, at some cost in tracing time."""

    def register(body: Function) -> Any:
        WRITTEN_IN_ATEN[operator := define(schema, fake or body, check)(body)] = body
        return operator

    return register


def like_first(x: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(x)


def on_gpu(x: torch.Tensor) -> bool:
    """A kernel is given meta tensors only for precompilation, which collects the launches that a GPU will need."""
    return x.is_cuda or x.is_meta


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Asking starts no GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

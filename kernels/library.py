"""The `torch.ops.bi_compile` namespace."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from bi_compile.kernels.caches import use_private_caches

NAMESPACE = "bi_compile"
ARITHMETIC = 3  # goes up with every change of a result's bits; tests/test_arithmetic.py notices one
_library = torch.library.Library(NAMESPACE, "DEF")

# The operators that have no kernel of their own, with the PyTorch code that Inductor compiles in their place.
WRITTEN_IN_ATEN: dict[Any, Callable[..., Any]] = {}


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], tags: tuple[torch.Tag, ...] = ()) -> Any:
    """Register an operator and return its overload.

    Kernels take any strides, so Inductor never has to copy an operand for them, unless `tags` ask for dense ones.
    """
    tags = tags if torch.Tag.needs_contiguous_strides in tags else (torch.Tag.flexible_layout, *tags)
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def define_in_aten(schema: str, body: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Register an operator that is plain PyTorch. Its body can serve as its fake, at some cost in tracing time."""
    operator = define(schema, body, fake or body)
    WRITTEN_IN_ATEN[operator] = body
    return operator


@functools.cache
def gpu(name: str) -> Any:
    """A module of kernels/gpu. They import Triton, which a machine without a GPU may lack."""
    use_private_caches()
    return importlib.import_module(f"bi_compile.kernels.gpu.{name}")


def on_gpu(x: torch.Tensor) -> bool:
    """A kernel is given meta tensors only in a rehearsal, which finds the launches that a GPU will need."""
    return x.is_cuda or x.is_meta


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32

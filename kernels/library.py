"""The `torch.ops.bi_compile` namespace."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "bi_compile"
_library = torch.library.Library(NAMESPACE, "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """Register an operator and return its overload. A kernel written in plain PyTorch is its own fake.

    Kernels take any strides, so Inductor never has to copy an operand for them.
    """
    name = _library.define(schema, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake or kernel, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def accumulator_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32

"""Puts a function of ours beside a library's. Ours runs in our two executors, and the library's everywhere else."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from bi_compile.eager import state
from bi_compile.kernels.runtime.private import dynamo
from bi_compile.passes.registry import are_rules_traced


def is_ours() -> bool:
    """A tensor subclass asks while Dynamo runs it on fake tensors, and again under AOTAutograd."""
    if torch.compiler.is_dynamo_compiling() or dynamo.is_tracing():
        return dynamo.is_tracing_for_us()
    return are_rules_traced.get() or state.current() is not None


def switched(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` is given `stock` first."""

    @functools.wraps(stock)
    def switch(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs) if is_ours() else stock(*args, **kwargs)

    return switch


def switch_over(owner: object, name: str, ours: Callable[..., Any]) -> None:
    """A release that has no such function is left to the audit."""
    if hasattr(owner, name):
        setattr(owner, name, switched(getattr(owner, name), ours))

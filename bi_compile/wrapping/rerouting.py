"""Compiles the few calls that libraries make on a batch after the model: beam scores, normalization, activations."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bi_compile import dynamo
from bi_compile.wrapping import seeding
from bi_compile.wrapping.compiler import Compiler

_NAMES = (
    *("softmax", "log_softmax", "logsumexp", "normalize", "sigmoid", "tanh", "topk", "cosine_similarity", "layer_norm"),
    *("sum", "mean", "var", "std", "norm", "linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum"),
)
REROUTED = {getattr(owner, name) for owner in (torch, Tensor, functional) for name in _NAMES if hasattr(owner, name)}


class Rerouting(TorchFunctionMode):
    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self.compiler = compiler

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if func is torch.multinomial and seeding.has_drawn():
            return seeding.take_tokens()
        # After our draw, the probabilities for `multinomial` are not used, and so not worth a graph.
        if func in REROUTED and has_floats(args) and not (func is functional.softmax and seeding.has_drawn()):
            return self.compiler.run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def has_floats(args: Any) -> bool:
    return any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in tree_leaves(args))


def rerouting(compiler: Compiler) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if isinstance(dynamo.function_mode(), Rerouting) else Rerouting(compiler)


def not_rerouting() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would trace the mode, and need other graphs with it than without."""
    return dynamo.without_function_mode() if isinstance(dynamo.function_mode(), Rerouting) else contextlib.nullcontext()

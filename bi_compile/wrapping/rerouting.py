"""Compiles the few calls that libraries make on a batch after the model: beam scores, normalization, activations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bi_compile.kernels.runtime.private import eager
from bi_compile.kernels.runtime.private.core import tree_leaves
from bi_compile.passes.audit.classify import Kind, classify_function
from bi_compile.wrapping.compiler import Compiler
from bi_compile.wrapping.hugging_face.seeding import current_request


class Rerouting(TorchFunctionMode):
    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self.compiler = compiler

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        if (request := current_request.get()) is not None:
            if func is functional.softmax and request.tokens is not None:
                return func(*args, **(kwargs or {}))  # after our draw it is not used, and so not worth a graph
            if func is torch.multinomial and request.tokens is not None:
                return request.take_tokens()
            if func is torch.multinomial or func is Tensor.multinomial:
                request.check_served()  # a loop that yields would hand out unseeded tokens long before its end
        if classify_function(func) is Kind.OURS and has_floats((args, kwargs)):
            return self.compiler.run(func, args, kwargs or {}, cuda_graphs=False)  # a loop keeps its results
        return func(*args, **(kwargs or {}))


def has_floats(args: Any) -> bool:
    return any(isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in tree_leaves(args))


@contextlib.contextmanager
def rerouting(compiler: Compiler, suspended: list[Any]) -> Iterator[None]:
    """For one step of a loop. `suspended` holds the loop's own modes, which it has left open, until the next."""
    with contextlib.nullcontext() if isinstance(eager.function_mode(), Rerouting) else Rerouting(compiler):
        ours = eager.function_mode()
        while suspended:
            eager.push_function_mode(suspended.pop())
        try:
            yield
        finally:
            while eager.function_mode() not in (ours, None):
                suspended.append(eager.pop_function_mode())


def not_rerouting() -> contextlib.AbstractContextManager[Any]:
    """Dynamo would trace the mode, and need other graphs with it than without."""
    return eager.without_function_mode() if isinstance(eager.function_mode(), Rerouting) else contextlib.nullcontext()

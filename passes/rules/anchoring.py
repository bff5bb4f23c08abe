"""Tells the products that are not anchored from the others, without a graph.

A linear layer or a convolution sums over features, which have no padding. Anchoring it would gain nothing, and the
zeros after a ReLU would make it several times slower. Its products still go through `aten.mm` and `aten.addmm`, which
tensor subclasses and `torch.func` know, so their rule has to learn from here on whose behalf it is called.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import current_autograd_node, is_being_traced, saved_tensors_hook

_MARK = "bi_compile_unanchored"
_exempt = contextvars.ContextVar(_MARK, default=False)


def unanchored(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls `function`, whose products are then plain."""
    token = _exempt.set(True)
    try:
        return function(*args)
    finally:
        _exempt.reset(token)


def with_like_gradients(product: Tensor) -> Tensor:
    """For the result of `aten.mm` or `aten.addmm`, above autograd. If it is plain, so are its backward products."""
    if _exempt.get() and (node := product.grad_fn) is not None:
        node.metadata[_MARK] = is_being_traced()  # type: ignore[index]
    return product


def is_anchored() -> bool:
    """Whether a product that is computed now is."""
    if _exempt.get():
        return False
    node = current_autograd_node()
    if node is None or _MARK not in node.metadata:
        return True
    if is_being_traced():  # a trace computes nothing again, but may itself begin inside an eager node
        return not node.metadata[_MARK]
    return _is_recomputing()


def _is_recomputing() -> bool:
    """A checkpoint runs its forward pass again inside the node that first asks for a saved tensor.

    Grad mode alone does not tell: it is on under `create_graph`, and off in the `forward` of an `autograd.Function`.
    """
    hook = saved_tensors_hook()
    is_pytorchs = getattr(hook, "__module__", None) == "torch.utils.checkpoint"
    return is_pytorchs or (hook is not None and torch.is_grad_enabled())

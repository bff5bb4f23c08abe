"""The grouped products of a mixture of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.matmul.routed_op import grouped_matmul, ragged_matmul
from bi_compile.passes.registry import intercepts, rewrites
from bi_compile.passes.rules.anchoring import unanchored
from bi_compile.passes.rules.precision import uses_tf32

aten = torch.ops.aten
_FALLBACK = "transformers::grouped_mm_fallback"


@rewrites(aten._grouped_mm.default, _FALLBACK)
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The offsets cut the rows of a matrix `a`, the columns of a matrix `b`, or the inner dimension of two."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return unanchored(aten.bmm.default, a, b)
    offs = offs.to(a.device)  # eager's loop over the groups takes them from any device
    if a.ndim == b.ndim == 2 and guard_or_false(a.shape[1] != b.shape[0]):  # only the offsets have to lie in both
        a, b = a[:, : b.shape[0]], b[: a.shape[1]]
    if a.ndim == 2:
        return (ragged_matmul if b.ndim == 2 else grouped_matmul)(a, b, offs, uses_tf32(a))
    return grouped_matmul(b.t(), a.mT, offs, uses_tf32(a)).t().contiguous()


@intercepts(_FALLBACK)
def grouped_mm_fallback(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """Its own backward pass reads the offsets on the host, and cannot be traced."""
    return _Grouped.apply(a, b, offs)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, offs)
        return grouped_mm(a, b, offs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, offs), (gradient,) = ctx.saved_tensors, gradients
        return grouped_mm(gradient, b.mT, offs), grouped_mm(a.t(), gradient, offs), None

"""The grouped products of a mixture of experts."""

import torch
from torch import Tensor

from bi_compile.kernels.routed_matmul import grouped_matmul
from bi_compile.passes.rules.products import uses_tf32
from bi_compile.passes.table import rewrites, rewrites_foreign

aten = torch.ops.aten


@rewrites(aten._grouped_mm.default)
@rewrites_foreign("transformers::grouped_mm_fallback")
def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The offsets cut the rows of a matrix `a`, or the columns of a matrix `b`."""
    if bias is not None or out_dtype not in (None, a.dtype) or a.ndim == b.ndim == 2:
        return NotImplemented
    if offs is None:
        return aten.bmm(a, b)
    if a.ndim == 2:
        return grouped_matmul(a, b, offs, uses_tf32(a))
    return grouped_matmul(b.t(), a.mT, offs, uses_tf32(a)).t().contiguous()

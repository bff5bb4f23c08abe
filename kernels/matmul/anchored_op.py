"""The matrix product that ignores the zeros before an output's first term, as left padding puts them there."""

import torch
from torch import Tensor

from bi_compile.kernels.matmul.op import PRODUCT, check_product, empty_product, multiply, on_cpu
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.runtime.library import define, on_gpu


@define(PRODUCT, empty_product, check_product)
def anchored_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool, *, portable: bool = False
) -> Tensor:
    """Each output is the `matmul` of its terms from its anchor on: the first k at which neither factor is 0.

    Order: segments, and the groups in which a tensor core adds, are counted from the anchor.
    Free:  as in `matmul`, and the terms before the anchor, unless one is 0 times inf or NaN, which gives NaN.
    """
    has_groups = on_gpu(a) and not portable and a.shape[-1] > 1  # a chain adds one term at a time
    if not (a.numel() and b.numel() and (has_groups or segment_of(a))):
        return multiply(a, b, bias, out_dtype, tf32, portable)
    if on_gpu(a):
        from bi_compile.kernels.matmul import anchored_gpu

        out = empty_product(a, b, bias, out_dtype, tf32)
        anchored_gpu.anchored_into(out, a, b, bias, dot_precision(a.dtype, tf32, portable))
    else:
        on_cpu("matmul/anchored_cpu", out := multiply(a, b, bias, out_dtype, tf32, portable), a, b, bias)
    return out

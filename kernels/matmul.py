"""The matrix product: one ascending chain over K for each output."""

import torch
from torch import Tensor

from bi_compile.kernels import cpu
from bi_compile.kernels.library import define


def _empty_product(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool) -> Tensor:
    """out[..., m, n] = bias[..., m, n] + sum over k of a[..., m, k] * b[..., k, n]

    `a` and `b` are both matrices or both batches of them, with any strides. `bias` broadcasts to the result.

    Order:    one accumulator per output (float32, or float64 for float64), k ascending, never split.
    Rounding: once, to `out_dtype`, after the bias. `tf32` lets a GPU shorten float32 operands.
    Free:     tiles, threads, and zeros appended to K.
    """
    out = _empty_product(a, b, bias, out_dtype, tf32)
    if out.numel() == 0:
        return out
    if bias is not None:
        bias = bias.expand(out.shape)
    if a.is_cuda:
        from bi_compile.kernels.gpu.matmul import matmul_into

        matmul_into(out, a, b, bias, tf32)
    else:
        cpu.matmul_into(out, a, b, bias)
    return out


matmul = define(
    "matmul(Tensor a, Tensor b, Tensor? bias, ScalarType out_dtype, bool tf32) -> Tensor", _matmul, _empty_product
)

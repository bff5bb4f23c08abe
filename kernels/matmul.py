"""The matrix product: one ascending chain over K for each output."""

import itertools

import torch
from torch import Tensor

from bi_compile.kernels import cpu
from bi_compile.kernels.library import define, gpu, on_gpu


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
    if on_gpu(a):
        gpu("matmul").matmul_into(out, a, b, bias, tf32)
    else:
        cpu.matmul_into(out, a, b, None if bias is None else bias.expand(out.shape))
    return out


def _empty_products(a: Tensor, matrices: list[Tensor], *_: object) -> list[Tensor]:
    return [a.new_empty((a.shape[0], b.shape[1])) for b in matrices]


def _matmuls(a: Tensor, matrices: list[Tensor], biases: list[Tensor], tf32: bool) -> list[Tensor]:
    """The `matmul` of a matrix with each of two or three, such as q, k and v. All have a vector as bias, or none."""
    outs = _empty_products(a, matrices)
    if on_gpu(a) and all(map(Tensor.numel, outs)):
        gpu("matmul").matmuls_into(outs, a, matrices, biases, tf32)
        return outs
    return [_matmul(a, b, bias, a.dtype, tf32) for b, bias in itertools.zip_longest(matrices, biases)]


matmul = define(
    "matmul(Tensor a, Tensor b, Tensor? bias, ScalarType out_dtype, bool tf32) -> Tensor", _matmul, _empty_product
)
matmuls = define(
    "matmuls(Tensor a, Tensor[] matrices, Tensor[] biases, bool tf32) -> Tensor[]", _matmuls, _empty_products
)

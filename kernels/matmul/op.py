"""The matrix product: each output adds its terms in the order of K."""

import ctypes
import itertools

import torch
from torch import Tensor

from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.matmul.segments import SEGMENT, segment_of
from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import Unmet, broadcasts, floats, require, same_device, typed
from bi_compile.kernels.runtime.library import define, on_gpu

FEW = 32  # rows, as in decode. Up to there, siblings share a launch
PRODUCT = "(Tensor a, Tensor b, Tensor? bias, ScalarType out_dtype, bool tf32) -> Tensor"


def check_product(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool) -> None:
    floats(a, b)
    dtype, left, right = a.dtype, [*a.shape], b.shape
    if out_dtype is not dtype and (out_dtype is not torch.float32 or dtype.itemsize != 2):
        raise Unmet("out_dtype to be the operands' dtype, or float32 for 16-bit ones")
    rank = len(left)
    if rank != len(right) or not (rank == 2 or (rank == 3 and left[0] == right[0])) or left[-1] != right[-2]:
        raise Unmet("the shapes [M, K] and [K, N], or [B, M, K] and [B, K, N]")
    if bias is not None and not (bias.shape == (right[-1],) and bias.dtype is dtype and bias.device == a.device):
        same_device(a, bias)
        typed("bias", bias, (dtype, out_dtype))
        left[-1] = right[-1]
        broadcasts("bias", bias.shape, left)


def check_products(a: Tensor, matrices: list[Tensor], biases: list[Tensor], *_: bool) -> None:
    floats(a, *matrices, *biases)
    require(1 <= len(matrices) <= 3, "one to three matrices")
    require(len(biases) in (0, len(matrices)), "all biases or none")
    depth = a.shape[1] if a.ndim == 2 else None
    for place, b in enumerate(matrices):
        shape = b.shape
        if len(shape) != 2 or shape[0] != depth or (biases and biases[place].shape != (shape[1],)):
            raise Unmet("the shapes [M, K] and [K, N], and [N] for a bias")


def empty_product(a: Tensor, b: Tensor, _: Tensor | None, out_dtype: torch.dtype, tf32: bool) -> Tensor:
    *rows, _depth = a.shape
    return a.new_empty(*rows, b.shape[-1], dtype=out_dtype)


@define(PRODUCT, empty_product, check_product)
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool, *, portable: bool = False
) -> Tensor:
    """out[..., m, n] = bias[..., m, n] + sum over k of a[..., m, k] * b[..., k, n]

    `a` and `b` are both matrices or both batches of them, with any strides. `bias` broadcasts to the result.

    Order:    in each segment of K, one accumulator per output (float32, or float64 for float64), k ascending. The
              segments' sums are added in order in float64, and their total is rounded to the accumulator's type.
    Rounding: once, to `out_dtype`, after the bias. `tf32` lets a GPU shorten float32 operands.
    Free:     tiles, threads, and zeros appended to K.
    """
    return multiply(a, b, bias, out_dtype, tf32, portable)


def multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype, tf32: bool, portable: bool = False
) -> Tensor:
    """The kernel of `matmul`, for operators that have checked their operands."""
    out = empty_product(a, b, bias, out_dtype, tf32)
    if out.numel() == 0:
        return out
    if on_gpu(a):
        from bi_compile.kernels.matmul import gpu

        gpu.matmul_into(out, a, b, bias, dot_precision(a.dtype, tf32, portable))
    else:
        on_cpu("matmul/cpu", out, a, b, bias)
    return out


def on_cpu(source: str, out: Tensor, a: Tensor, *rest: Tensor | None) -> None:
    """`rest` is `b` and the bias, and then all four operands of each sibling."""
    tensors = out, a, *rest
    cpp.call(source, tensors, ctypes.c_int64(SEGMENT[a.itemsize]), ctypes.c_int64(len(tensors) // 4))


def _empty_products(a: Tensor, matrices: list[Tensor], *_: object) -> list[Tensor]:
    return [a.new_empty((a.shape[0], b.shape[1])) for b in matrices]


_SIBLINGS = "(Tensor a, Tensor[] matrices, Tensor[] biases, bool tf32, bool settled) -> Tensor[]"


@define(_SIBLINGS, _empty_products, check_products)
def sibling_matmul(
    a: Tensor, matrices: list[Tensor], biases: list[Tensor], tf32: bool, settled: bool, *, portable: bool = False
) -> list[Tensor]:
    """The `matmul` of a matrix with each of up to three, such as q, k and v. All have a vector as bias, or none.

    `settled` promises that no kernel which may still be running writes to the matrices.
    """
    return multiply_siblings(a, matrices, biases, tf32, settled, portable)


def multiply_siblings(
    a: Tensor, matrices: list[Tensor], biases: list[Tensor], tf32: bool, settled: bool, portable: bool
) -> list[Tensor]:
    outs = _empty_products(a, matrices)
    if not all(map(Tensor.numel, outs)) or (on_gpu(a) and segment_of(a)):
        return [multiply(a, b, bias, a.dtype, tf32, portable) for b, bias in itertools.zip_longest(matrices, biases)]
    if on_gpu(a):
        from bi_compile.kernels.matmul import gpu

        gpu.siblings_into(outs, a, matrices, biases, dot_precision(a.dtype, tf32, portable), settled)
    else:
        products = itertools.zip_longest(outs, [a] * len(outs), matrices, biases)
        on_cpu("matmul/cpu", *itertools.chain.from_iterable(products))
    return outs

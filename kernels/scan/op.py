"""Running sums and products, and substitution: strictly left to right, so a prefix never depends on what follows."""

import math

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import WIDE_FLOATS, alike, floats, require, shaped, typed
from bi_compile.kernels.runtime.library import define


def _empty_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _check_scan(x: Tensor, dim: int, kind: str) -> None:
    floats(x)
    require(0 <= dim < x.ndim, "one of the dimensions of x, counted from 0")
    require(kind in ("cumsum", "cumprod", "logcumsumexp"), "the kind cumsum, cumprod or logcumsumexp")


@define("(Tensor x, int dim, str kind) -> Tensor", _empty_like, _check_scan)
def scan(x: Tensor, dim: int, kind: str) -> Tensor:
    """`kind` is "cumsum", "cumprod" or "logcumsumexp", along `dim`, which counts from 0.

    Order:    one float64 accumulator per line, one element at a time. Leading zeros of a sum change nothing.
    Rounding: each prefix, once, through float32 for a 16-bit type.
    """
    out = _empty_like(x)
    if x.is_cuda and x.numel():
        from bi_compile.kernels.scan import gpu

        gpu.launcher((out, x.reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)), kind)
        return out
    return out.copy_(getattr(torch, kind)(x.double(), dim))  # the CPU's kernels are this very loop


def _check_substitution(b: Tensor, lower: Tensor, unit: bool) -> None:
    alike(b, lower)
    typed("b", b, WIDE_FLOATS)
    require(b.ndim == 3, "b to have a shape of 3 dimensions")
    shaped("lower", lower, b.shape[0], b.shape[1], b.shape[1])


@define("(Tensor b, Tensor lower, bool unit) -> Tensor", _empty_like, _check_substitution)
def substitute(b: Tensor, lower: Tensor, unit: bool) -> Tensor:
    """Solves lower @ x = b, for `lower` [B, n, n] and `b` [B, n, columns] in float32 or float64.

    Order:    row i subtracts its products with x[0], x[1] and so on in turn, and is then divided unless `unit`.
    Rounding: after each operation.
    """
    if b.is_cuda and b.numel():
        from bi_compile.kernels.scan import gpu

        gpu.plan_substitution(x := _empty_like(b), b, lower, unit).run(x.device)
        return x
    x = b.clone(memory_format=torch.contiguous_format)
    for j in range(b.shape[1]):
        if not unit:
            x[:, j] /= lower[:, j, j, None]
        x[:, j + 1 :] -= lower[:, j + 1 :, j, None] * x[:, j, None]
    return x.add_(0.0)

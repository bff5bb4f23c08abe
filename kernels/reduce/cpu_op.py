"""Two uses of `exact_sum` for which a CPU has kernels of its own. They have the bits of their formulas in ATen."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import alike, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define

NARROW_FLOATS = torch.float32, torch.bfloat16, torch.float16


def _check_distances(a: Tensor, b: Tensor) -> None:
    alike(a, b)
    typed("a", a, [torch.float32])
    require(a.ndim == b.ndim == 3, "a and b to have shapes of 3 dimensions")
    shaped("b", b, a.shape[0], b.shape[1], a.shape[2])


def _empty_distances(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], a.shape[1], b.shape[1])


@define("(Tensor a, Tensor b) -> Tensor", _empty_distances, _check_distances)
def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Of each row of `a` [B, M, K] from each of `b` [B, N, K]. The differences are never stored."""
    out = _empty_distances(a, b)
    cpp.call("reduce/distances", (out, a, b) if a.shape[1] <= b.shape[1] else (out.mT, b, a))  # the lanes run along b
    return out


def _check_rows(x: Tensor, rows: Tensor, terms: Tensor) -> None:
    same_device(x, rows, terms)
    typed("x", x, NARROW_FLOATS)
    typed("rows", rows, [torch.int64])
    typed("terms", terms, [torch.float32])
    require(x.ndim == 2 and rows.ndim == 1, "x to have a shape of 2 dimensions, and rows one of 1")
    shaped("terms", terms, rows.shape[0], x.shape[1])


def _empty_rows(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@define("(Tensor x, Tensor rows, Tensor terms) -> Tensor", _empty_rows, _check_rows)
def add_rows(x: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """The matrix `x`, with each row of `terms` added to the row that `rows` names. Each element is one exact sum."""
    out, (ascending, order) = _empty_rows(x), rows.sort()
    if len(rows) and not 0 <= ascending[0] <= ascending[-1] < len(x):
        raise IndexError(f"rows from {int(ascending[0])} to {int(ascending[-1])} are out of range for {len(x)} rows")
    cpp.call("reduce/rows", (out, x, terms, ascending.contiguous(), order.contiguous()))
    return out

"""Distances, for which a CPU has a kernel of its own. It has the bits of their formula with `exact_sum`."""

import torch
from torch import Tensor

from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import alike, require, shaped, typed
from bi_compile.kernels.runtime.library import define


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

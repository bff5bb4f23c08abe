"""The largest elements of a long row, without sorting it."""

import math

import torch
from torch import Tensor

from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.checks import floats, require
from bi_compile.kernels.runtime.library import define

LONG_ROW = 1024  # elements


def _check(x: Tensor, k: int) -> None:
    floats(x)
    require(x.ndim > 0 and 0 <= k <= x.shape[-1], "k from 0 to the size of the last dimension")


def _empty_top(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], k), x.new_empty(*x.shape[:-1], k, dtype=torch.long)


@define("(Tensor x, SymInt k) -> (Tensor, Tensor)", _empty_top, _check)
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k values and indices of a stable, descending sort of the last dimension.

    Order: the two zeros are equal, and of equal values the lowest index comes first. NaN is where the device's sort
           puts it in a long row. That is first on a CPU. A GPU goes by the bits, so there a negative NaN comes last.
    """
    values, indices = _empty_top(x, k)
    if not values.numel():
        return values, indices
    rows = values.view(-1, k), indices.view(-1, k), x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if x.is_cpu:
        cpp.call("selection/cpu", rows)
        return values, indices
    from bi_compile.kernels.selection import gpu

    if not gpu.fits(x, k):
        ordered, order = x.sort(stable=True, dim=-1, descending=True)
        return values.copy_(ordered[..., :k]), indices.copy_(order[..., :k])
    gpu.select(rows)
    return values, indices

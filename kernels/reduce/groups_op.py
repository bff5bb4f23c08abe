"""The three exact sums of a group norm in one call, since a group's channels and positions lie apart in memory."""

import torch
from torch import Tensor

from bi_compile.kernels.reduce.op import TERMS_IN_INT64, exact_sum
from bi_compile.kernels.reduce.rows_op import NARROW_FLOATS
from bi_compile.kernels.runtime.checks import require, typed
from bi_compile.kernels.runtime.library import define, on_gpu


def _check(x: Tensor, groups: int) -> None:
    typed("x", x, NARROW_FLOATS)
    require(x.ndim > 2 and groups > 0 and x.shape[1] % groups == 0, "the shape [batch, channels, ...] in whole groups")


def _empty_means(x: Tensor, groups: int) -> Tensor:
    return x.new_empty(3, x.shape[0], groups, 1, 1, dtype=torch.float32)


@define("(Tensor x, int groups) -> Tensor", _empty_means, _check)
def group_means(x: Tensor, groups: int) -> Tensor:
    """For each sample and group of channels, the means of x, of (x - mean)² and of x - mean, as by `exact_sum`."""
    if on_gpu(x) and x.numel() and x.numel() // (len(x) * groups) <= TERMS_IN_INT64:
        from bi_compile.kernels.reduce import groups_gpu

        groups_gpu.launcher((out := _empty_means(x, groups), x.flatten(2)))
        return out
    wide = x.flatten(2).unflatten(1, (groups, x.shape[1] // groups)).float()
    center = exact_sum(wide, [2, 3], True, "any")
    deviation = wide - center
    return torch.stack([center, *(exact_sum(each, [2, 3], True, "any") for each in (deviation * deviation, deviation))])

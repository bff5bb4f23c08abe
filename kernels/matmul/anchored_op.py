"""The matrix product that ignores zeros on the left of its rows, as left padding puts them there."""

import torch
from torch import Tensor

from bi_compile.kernels.matmul.op import check_product, empty_product, matmul
from bi_compile.kernels.runtime.checks import INDICES, broadcasts, same_device, typed
from bi_compile.kernels.runtime.library import define, define_in_aten, on_gpu


def _check(a: Tensor, b: Tensor, starts: Tensor, out_dtype: torch.dtype, tf32: bool) -> None:
    check_product(a, b, None, out_dtype, tf32)
    same_device(a, starts)
    typed("starts", starts, INDICES)
    broadcasts("starts", starts.shape, a.shape[:-1])


@define("(Tensor a, Tensor b, Tensor starts, ScalarType out_dtype, bool tf32) -> Tensor", empty_product, _check)
def anchored_matmul(a: Tensor, b: Tensor, starts: Tensor, out_dtype: torch.dtype, tf32: bool) -> Tensor:
    """The `matmul` of `a` and `b`, where the terms of a row before its entry of `starts` [..., M or 1] are 0.

    A tensor core adds K in groups. Here they are counted from the row's start. The CPU adds one term at a time.
    """
    if not on_gpu(a):
        return matmul(a, b, None, out_dtype, tf32)
    out = empty_product(a, b, starts, out_dtype, tf32)
    if out.numel():
        from bi_compile.kernels.matmul import anchored_gpu, gpu

        gpu.matmul_into(out, a, b, None, tf32)
        anchored_gpu.realign(out, a, b, starts.expand(a.shape[:-1]), tf32)
    return out


@define_in_aten("(Tensor a) -> Tensor")
def first_nonzero(a: Tensor) -> Tensor:
    return torch.where(a != 0, torch.arange(a.shape[-1], device=a.device), a.shape[-1]).amin(-1)

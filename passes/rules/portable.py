"""PyTorch has other formulas for these operators on a GPU. For portable results, they get those of the CPU."""

from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import require
from bi_compile.kernels.runtime.private.dispatcher import composite_kernel
from bi_compile.passes.registry import intercepts, rewrites
from bi_compile.passes.rules.precision import imitates_a_cpu, widened

aten = torch.ops.aten


@rewrites(aten.native_layer_norm_backward.default)
def layer_norm_backward(gradient: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
    """A CPU saves the statistics in the type of the input."""
    if not imitates_a_cpu(x) or mean.dtype == x.dtype:
        return NotImplemented
    return aten.native_layer_norm_backward(gradient, x, shape, mean.to(x.dtype), rstd.to(x.dtype), *rest)


@rewrites(aten.native_batch_norm_backward.default)
def batch_norm_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    *weights, mean, rstd, training, eps, wanted = rest
    if not imitates_a_cpu(x) or not training or mean.dtype == x.dtype:
        return NotImplemented
    statistics = mean.to(x.dtype), rstd.to(x.dtype)
    return aten.native_batch_norm_backward(gradient, x, *weights, *statistics, training, eps, wanted)


@rewrites(aten.native_group_norm.default)
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Any:
    """A CPU folds the statistics into a factor and a shift for each channel."""
    if not imitates_a_cpu(x) or weight is None:
        return NotImplemented
    batch, channels, positions, groups, _eps = settings
    _, mean, rstd = aten.native_group_norm(wide := widened(x), None, None, *settings)
    factor = rstd[..., None] * weight.reshape(groups, -1)
    shift = -mean[..., None] * factor
    shift = shift if bias is None else shift + bias.reshape(groups, -1)
    factor, shift = (each.reshape(batch, channels, 1) for each in (factor, shift))
    out = (wide.reshape(batch, channels, positions) * factor + shift).reshape(x.shape).contiguous()
    return out.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


@intercepts(aten.rms_norm.default)
def rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """A CPU has no fused operator, and so its gradient is that of each step."""
    if imitates_a_cpu(x):
        return composite_kernel(aten._fused_rms_norm.default)(None, x, shape, weight, eps)[0]
    return composite_kernel(aten.rms_norm.default)(None, x, shape, weight, eps)


@rewrites(aten._addmm_activation.default)
def addmm_activation(bias: Tensor, a: Tensor, b: Tensor, *, use_gelu: bool = False, **factors: Any) -> Any:
    return aten.gelu(aten.addmm(bias, a, b, **factors)) if imitates_a_cpu(a) and use_gelu else NotImplemented


@rewrites(aten.renorm.default)
def renorm(x: Tensor, *_: Any) -> Any:
    require(not imitates_a_cpu(x), "a tensor on the CPU, since its gradient on a GPU has no portable form")
    return NotImplemented

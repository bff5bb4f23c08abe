"""Antialiased resizing, as one product for each direction."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.op import realize
from bi_compile.kernels.runtime.checks import floats, require
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.pools import in_form_of
from bi_compile.passes.rules.precision import imitates_a_cpu, widened
from bi_compile.passes.rules.products import linear

aten = torch.ops.aten
Sizes = Sequence[int]
Filter = Callable[[Tensor], Tensor]


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(t: Tensor) -> Tensor:
    return torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, torch.where(t < 2, (((t - 5) * t + 8) * t - 4) * -0.5, 0))


def _weights(weigh: Filter, size: int, count: int, align_corners: bool, factor: float | None, wide: Tensor) -> Tensor:
    """[count, size], in the type of `wide`."""
    if (wide.is_cpu or imitates_a_cpu(wide)) and size == count:  # the CPU leaves such a direction as it is
        factor = None
    scale = (size - 1) / max(count - 1, 1) * (count > 1) if align_corners else 1 / factor if factor else size / count
    sources, targets = (torch.arange(n, device=wide.device, dtype=torch.float64) + 0.5 for n in (size, count))
    distances = ((sources - targets[:, None] * scale) / max(scale, 1)).abs()
    weights = realize(weigh(distances))  # Inductor would take half a minute to copy the formula into a short sum
    return (weights / weights.sum(1, keepdim=True)).to(wide.dtype)


def _antialiased(
    weigh: Filter,
    x: Tensor,
    output_size: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    require(x.ndim == 4, "a shape of 4 dimensions")
    result = widened(x)
    for count, factor in ((output_size[1], scales_w), (output_size[0], scales_h)):
        result = linear(result, _weights(weigh, result.shape[-1], count, align_corners, factor, result)).mT
    return in_form_of(x, result)


def _antialiased_backward(
    weigh: Filter,
    gradient: Tensor,
    output_size: Sizes,
    input_size: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    floats(gradient)
    result = widened(gradient)
    for size, factor in ((input_size[-1], scales_w), (input_size[-2], scales_h)):
        result = linear(result, _weights(weigh, size, result.shape[-1], align_corners, factor, result).t()).mT
    return in_form_of(gradient, result)


rewrites(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, _triangle))
rewrites(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, _cubic))
rewrites(aten._upsample_bilinear2d_aa_backward.default)(functools.partial(_antialiased_backward, _triangle))
rewrites(aten._upsample_bicubic2d_aa_backward.default)(functools.partial(_antialiased_backward, _cubic))

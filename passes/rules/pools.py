"""Average pools as exact sums over windows, and antialiased resizing as products."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from bi_compile.kernels.exact_sum import divide
from bi_compile.passes.rules.products import linear
from bi_compile.passes.rules.reductions import widened
from bi_compile.passes.table import rewrites

aten = torch.ops.aten
Sizes = Sequence[int]
Windows = tuple[Tensor, Tensor, int]  # along one dimension: each one's start and end, and the most that any spans


def _window_sums(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    """Over the last dimensions of `x`. A window's positions outside `x` add nothing."""
    gathered, first = widened(x), x.ndim - len(windows)
    for axis, (start, end, span) in enumerate(windows):
        dim, size = first + 2 * axis, x.shape[first + axis]
        places = start[:, None] + torch.arange(span, device=x.device)
        inside = (places >= 0) & (places < end[:, None].clamp(max=size))
        gathered = gathered[(slice(None),) * dim + (places.clamp(0, size - 1),)]
        gathered = torch.where(inside[(..., *[None] * (gathered.ndim - dim - 2))], gathered, 0)
    return gathered.sum([first + 2 * axis + 1 for axis in range(len(windows))])


def _volumes(lengths: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda outer, inner: outer[..., None] * inner, lengths)


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _average_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    windows, lengths = [], []
    settings = ([*each] * (rank // len(each)) for each in (kernel_size, stride or kernel_size, padding))
    for size, span, step, pad in zip(x.shape[-rank:], *settings, strict=True):
        count = (size + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:
            count -= 1
        start = torch.arange(count, device=x.device) * step - pad
        windows.append((start, start + span, span))
        margin = pad if count_include_pad else 0
        lengths.append((start + span).clamp(max=size + margin) - start.clamp(min=-margin))
    sums = _window_sums(x, windows)
    return _like(x, sums / _volumes(lengths) if divisor_override is None else divide(sums, divisor_override))


rewrites(aten.avg_pool2d.default)(functools.partial(_average_pool, 2))
rewrites(aten.avg_pool3d.default)(functools.partial(_average_pool, 3))


@rewrites(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(x: Tensor, output_size: Sizes) -> Tensor:
    if math.prod(output_size) == 0:
        return x.new_empty((*x.shape[: -len(output_size)], *output_size))
    windows = []
    for size, count in zip(x.shape[-len(output_size) :], output_size, strict=True):
        scaled = torch.arange(count, device=x.device) * size
        windows.append((scaled // count, (scaled + size + count - 1) // count, (size + count - 1) // count + 1))
    return _like(x, _window_sums(x, windows) / _volumes([end - start for start, end, _ in windows]))


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(t: Tensor) -> Tensor:
    return torch.where(t < 1, (1.5 * t - 2.5) * t * t + 1, torch.where(t < 2, (((t - 5) * t + 8) * t - 4) * -0.5, 0))


def _antialiased(
    weigh: Callable[[Tensor], Tensor],
    x: Tensor,
    output_size: Sizes,
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    result = widened(x)
    for count, factor in ((output_size[1], scales_w), (output_size[0], scales_h)):
        size = result.shape[-1]
        scale = (
            (size - 1) / max(count - 1, 1) * (count > 1) if align_corners else 1 / factor if factor else size / count
        )
        sources, targets = (torch.arange(n, device=x.device, dtype=torch.float64) + 0.5 for n in (size, count))
        weights = weigh(((sources - targets[:, None] * scale) / max(scale, 1)).abs())
        result = linear(result, (weights / weights.sum(1, keepdim=True)).to(result.dtype)).mT
    return _like(x, result)


rewrites(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialiased, _triangle))
rewrites(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialiased, _cubic))

"""Average pools as exact sums over windows, and the gradients of all pools."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import alike, floats, require
from bi_compile.kernels.runtime.private.core import suggest_memory_format
from bi_compile.passes.registry import Rule, rewrites
from bi_compile.passes.rules.precision import widened

aten = torch.ops.aten
Sizes = Sequence[int]


class Windows(NamedTuple):
    """Along one dimension."""

    start: Tensor
    end: Tensor
    span: int  # none is longer
    overlap: int  # no position lies in more


def _window_sums(x: Tensor, windows: Sequence[Windows]) -> Tensor:
    """Over the last dimensions of `x`. A window's positions outside `x` add nothing."""
    gathered, first = widened(x), x.ndim - len(windows)
    for axis, (start, end, span, _) in enumerate(windows):
        dim, size = first + 2 * axis, x.shape[first + axis]
        places = start[:, None] + torch.arange(span, device=x.device)
        inside = (places >= 0) & (places < end[:, None].clamp(max=size))
        gathered = gathered[(slice(None),) * dim + (places.clamp(0, size - 1),)]
        gathered = torch.where(inside[(..., *[None] * (gathered.ndim - dim - 2))], gathered, 0)
    return gathered.sum([first + 2 * axis + 1 for axis in range(len(windows))])


def _volumes(lengths: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda outer, inner: outer[..., None] * inner, lengths)


def in_form_of(x: Tensor, result: Tensor) -> Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _pooling_windows(
    sizes: Sizes,
    device: torch.device,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> tuple[list[Windows], Tensor]:
    """The windows, and what each one's sum is divided by."""
    windows, lengths = [], []
    settings = ([*each] * (len(sizes) // len(each)) for each in (kernel_size, stride or kernel_size, padding))
    for size, span, step, pad in zip(sizes, *settings, strict=True):
        require(
            span > 0 and step > 0 and 0 <= pad <= span // 2, "a window, a stride, and padding up to half the window"
        )
        count = (size + 2 * pad - span + (step - 1 if ceil_mode else 0)) // step + 1
        if ceil_mode and (count - 1) * step >= size + pad:
            count -= 1
        start = torch.arange(count, device=device) * step - pad
        windows.append(Windows(start, start + span, span, (span + step - 1) // step))
        margin = pad if count_include_pad else 0
        lengths.append((start + span).clamp(max=size + margin) - start.clamp(min=-margin))
    require(divisor_override != 0, "a divisor other than 0")
    volumes = _volumes(lengths)
    return windows, volumes if divisor_override is None else torch.full_like(volumes, divisor_override)


def _adaptive_windows(sizes: Sizes, device: torch.device, counts: Sizes) -> tuple[list[Windows], Tensor]:
    windows = []
    for size, count in zip(sizes, counts, strict=True):
        scaled = torch.arange(count, device=device) * size
        bounds = (size + count - 1) // count + 1, (count + size - 1) // size + 1
        windows.append(Windows(scaled // count, (scaled + size + count - 1) // count, *bounds))
    return windows, _volumes([each.end - each.start for each in windows])


def _averages(x: Tensor, windows: Sequence[Windows], volumes: Tensor) -> Tensor:
    floats(x)
    require(x.ndim - len(windows) in (1, 2), "channels, and at most a batch, before the pooled dimensions")
    return in_form_of(x, _window_sums(x, windows) / volumes)


def _gradient_of_averages(gradient: Tensor, x: Tensor, windows: Sequence[Windows], volumes: Tensor) -> Tensor:
    """The windows that hold a position are neighbours, and so a window themselves."""
    alike(gradient, x)
    holders = []
    for size, each in zip(x.shape[-len(windows) :], windows, strict=True):
        positions = torch.arange(size, device=x.device)
        first, end = (torch.searchsorted(edges, positions, right=True) for edges in (each.end, each.start))
        holders.append(Windows(first, end, each.overlap, each.span))
    return in_form_of(x, _window_sums(widened(gradient) / volumes, holders))


def _average_pool(rank: int, x: Tensor, *settings: Any, **more: Any) -> Tensor:
    if not x.is_floating_point():
        return NotImplemented
    return _averages(x, *_pooling_windows(x.shape[-rank:], x.device, *settings, **more))


def _average_pool_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    return _gradient_of_averages(gradient, x, *_pooling_windows(x.shape[-rank:], x.device, *settings))


@rewrites(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average_pool(x: Tensor, output_size: Sizes) -> Tensor:
    if math.prod(output_size) == 0:
        return x.new_empty((*x.shape[: -len(output_size)], *output_size))
    return _averages(x, *_adaptive_windows(x.shape[-len(output_size) :], x.device, output_size))


def _adaptive_average_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    if gradient.numel() == 0:
        return torch.zeros_like(x)
    return _gradient_of_averages(gradient, x, *_adaptive_windows(x.shape[-rank:], x.device, gradient.shape[-rank:]))


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """Each kind of max pool has the places of its maxima as its last argument."""
    alike(gradient, x)
    total = torch.zeros_like(x).flatten(-rank).scatter_add(-1, settings[-1].flatten(-rank), gradient.flatten(-rank))
    return in_form_of(x, total.view(x.shape))


_BY_RANK: dict[str, Rule] = {
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "fractional_max_pool{}d_backward": _max_pool_backward,
}
for _rank, _name in itertools.product((2, 3), _BY_RANK):
    rewrites(getattr(aten, _name.format(_rank)).default)(functools.partial(_BY_RANK[_name], _rank))

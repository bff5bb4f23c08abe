"""Convolution: a matrix product whose K runs over (tap, channel)."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.matmul.op import multiply
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.matmul.segments import segment_of
from bi_compile.kernels.runtime.checks import floats, require, shaped
from bi_compile.kernels.runtime.library import accumulator_type, define, on_gpu

Sizes = Sequence[int]
PATCH_ELEMENTS = 2**24  # how many the CPU gathers at a time
_SETTINGS = "SymInt[] size, int[] stride, int[] padding, int[] dilation, int[] spacing, bool tf32"
_DENSE = torch.Tag.needs_contiguous_strides


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, size: Sizes, *settings: Any) -> None:
    stride, padding, dilation, spacing, _tf32 = settings
    floats(x, weight, bias)
    require(x.ndim == weight.ndim == 5 and min(weight.shape[1:]) > 0, "shapes of 5 dimensions, and a filter with taps")
    groups, rest = divmod(x.shape[4], weight.shape[4])
    require(rest == 0 and groups > 0 and weight.shape[0] % groups == 0, "shapes whose channels form whole groups")
    require(all(len(each) == 3 for each in (size, stride, padding, dilation, spacing)), "three of each setting")
    require(min(*stride, *dilation, *spacing) > 0 and min(size) >= 0, "positive steps, and no negative size")
    if bias is not None:
        shaped("bias", bias, weight.shape[0])


def _empty_result(x: Tensor, weight: Tensor, bias: Tensor | None, size: Sizes, *_: object) -> Tensor:
    return x.new_empty(x.shape[0], *size, weight.shape[0])


# A GPU reads a position's channels in one piece, so the operands are dense.
@define(f"(Tensor x, Tensor weight, Tensor? bias, {_SETTINGS}) -> Tensor", _empty_result, _check, (_DENSE,))
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, size: Sizes, *settings: Any, portable: bool = False
) -> Tensor:
    """`x` is [B, D, H, W, C] and `weight` [O, d, h, w, C / groups]. The result is [B, *size, O].

    Output position p reads, for tap t, input position (p * stride + t * dilation - padding) / spacing, and 0 where
    there is none. A transposed convolution is one with a spacing.

    Order:    one accumulator per output; taps ascending, and channels within each.
    Rounding: once, after the bias. With one channel in each group, each product is rounded too.
    Free:     tiles, threads, the batch and the other positions.
    """
    (stride, padding, dilation, spacing, tf32), out = settings, _empty_result(x, weight, bias, size)
    if out.numel() == 0:
        return out
    if on_gpu(x) and not (portable and segment_of(weight.flatten(1))):  # only a CPU's way has segments
        from bi_compile.kernels.conv import gpu

        gpu.convolution_into(
            out, x, weight, bias, (*stride, *padding, *dilation, *spacing), dot_precision(x.dtype, tf32, portable)
        )
        return out
    windows = patches(x, size, weight.shape[1:4], stride, padding, dilation, spacing)
    convolve = _depthwise if is_depthwise(x, weight) else _grouped
    step = max(1, PATCH_ELEMENTS // max(1, windows[0].numel()))
    for part, source in zip(out.split(step), windows.split(step), strict=True):
        part.copy_(convolve(source, weight, bias).reshape(part.shape))
    return out


def is_depthwise(x: Tensor, weight: Tensor) -> bool:
    return weight.shape[-1] == 1 and x.shape[-1] > 1


def patches(
    x: Tensor, size: Sizes, taps: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, spacing: Sizes
) -> Tensor:
    """What each output position reads, as a view [B, *size, *taps, C] of a padded copy of `x`."""
    if any(gap > 1 for gap in spacing):
        spaced = x.new_zeros(x.shape[0], *(n * gap for n, gap in zip(x.shape[1:4], spacing, strict=True)), x.shape[4])
        spaced[:, :: spacing[0], :: spacing[1], :: spacing[2]] = x
        x = spaced
    spans = [(taps[axis] - 1) * dilation[axis] + 1 for axis in range(3)]
    ends = [(size[axis] - 1) * stride[axis] + spans[axis] - padding[axis] - x.shape[1 + axis] for axis in range(3)]
    x = torch.nn.functional.pad(x, (0, 0, padding[2], ends[2], padding[1], ends[1], padding[0], ends[0]))
    for axis in range(3):
        x = x.unfold(1 + axis, spans[axis], stride[axis])[..., :: dilation[axis]]
    return x.movedim(4, -1)


def _grouped(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    groups = windows.shape[-1] // weight.shape[-1]
    rows = windows.unflatten(-1, (groups, -1)).movedim(-2, 0).reshape(groups, -1, weight[0].numel())
    columns, bias = weight.reshape(groups, -1, rows.shape[2]).mT, None if bias is None else bias.reshape(groups, 1, -1)
    return multiply(rows, columns, bias, rows.dtype, False, portable=True).transpose(0, 1)


def _depthwise(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A product and a sum are exact operations, so eager kernels have one formula for them."""
    factors = weight[..., 0].to(accumulator_type(weight.dtype)).movedim(0, -1).contiguous()
    factors = factors.unflatten(-1, (windows.shape[-1], -1))
    acc = factors.new_zeros(*windows.shape[:4], *factors.shape[-2:])
    term = torch.empty_like(acc)
    for tap in itertools.product(*map(range, factors.shape[:3])):
        acc += torch.mul(windows[(..., *tap, slice(None), None)], factors[tap], out=term)
    return acc if bias is None else acc.add_(bias.reshape(factors.shape[-2:]))

"""Convolutions of one to three dimensions. The kernel has three, with channels last; Inductor fuses the reordering."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bi_compile.kernels.conv.op import convolution as convolve
from bi_compile.kernels.conv.op import patches
from bi_compile.kernels.runtime.checks import alike, floats, require
from bi_compile.kernels.runtime.private.core import make_contiguous_strides_for, suggest_memory_format
from bi_compile.passes.registry import rewrites
from bi_compile.passes.rules.anchoring import unanchored
from bi_compile.passes.rules.contractions import einsum
from bi_compile.passes.rules.precision import uses_tf32

aten = torch.ops.aten
Sizes = Sequence[int]


@rewrites(aten.convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    """A transposed convolution is a plain one, with a flipped filter, over an input spaced out with zeros."""
    alike(x, weight, bias)
    if not x.is_floating_point():
        return NotImplemented
    require(x.ndim == weight.ndim and groups > 0 and min(padding) >= 0, "one rank, groups, and no negative padding")
    require(x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups), "the weight's input channels")
    rank, memory_format = x.ndim - 2, memory_format_of(x, weight)
    stride, dilation = _three(stride, rank, 1), _three(dilation, rank, 1)
    padding, output_padding = _three(padding, rank, 0), _three(output_padding, rank, 0)
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.ndim)))
    x, weight = _channels_last(stored_channels_last(x)), _channels_last(weight).contiguous()
    reach = [(taps - 1) * gap for taps, gap in zip(weight.shape[1:4], dilation, strict=True)]
    if transposed:
        size = [(x.shape[1 + i] - 1) * stride[i] - 2 * padding[i] + reach[i] + output_padding[i] + 1 for i in range(3)]
        geometry = [1, 1, 1], [reach[i] - padding[i] for i in range(3)], dilation, stride
    else:
        size = [(x.shape[1 + i] + 2 * padding[i] - reach[i] - 1) // stride[i] + 1 for i in range(3)]
        geometry = stride, padding, dilation, [1, 1, 1]
    out = convolve(x, weight, bias, size, *geometry, uses_tf32(x))
    return out.movedim(-1, 1).squeeze(list(range(2, 5 - rank))).contiguous(memory_format=memory_format)


@rewrites(aten.convolution_backward.default)
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    floats(gradient, x, weight)
    rank = x.ndim - 2
    steps, pads, gaps = _three(stride, rank, 1), _three(padding, rank, 0), _three(dilation, rank, 1)
    of_x = of_weight = None
    if wanted[0]:
        spare = (
            [0] if transposed else [step - 1 for step in steps[-rank:]]
        )  # enough for any input of this output's size
        of_x = convolution(gradient, weight, None, stride, padding, dilation, not transposed, spare, groups)
        of_x = of_x[tuple(slice(size) for size in x.shape)]
    if wanted[1]:
        small, large = map(_channels_last, (x, gradient) if transposed else (gradient, x))
        windows = patches(large, small.shape[1:4], _channels_last(weight).shape[1:4], steps, pads, gaps, [1, 1, 1])
        operands = [each.unflatten(-1, (groups, -1)) for each in (small, windows)]
        of_weight = unanchored(einsum, "bdhwgo,bdhwxyzgc->gocxyz", operands).reshape(weight.shape)
    return of_x, of_weight, gradient.sum([0, *range(2, x.ndim)]) if wanted[2] else None


def _three(values: Sizes, rank: int, filler: int) -> list[int]:
    return [filler] * (3 - rank) + [int(value) for value in values] * (rank // len(values))


def _channels_last(x: Tensor) -> Tensor:
    return x[(slice(None),) * 2 + (None,) * (5 - x.ndim)].movedim(1, -1)


def stored_channels_last(x: Tensor) -> Tensor:
    """Where `contiguous` would make a copy, this lets Inductor write `x` in that order in the first place."""
    first, *positions, channels = make_contiguous_strides_for(x.movedim(1, -1).shape)
    return torch.ops.prims.inductor_force_stride_order(x, [first, channels, *positions])


def memory_format_of(x: Tensor, weight: Tensor) -> torch.memory_format:
    """That of eager's result, on which the program may rely."""
    formats = [each for each in map(suggest_memory_format, (x, weight)) if each != torch.contiguous_format]
    return formats[0] if formats else torch.contiguous_format

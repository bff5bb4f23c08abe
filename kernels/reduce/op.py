"""A sum that has no order, written in ATen. passes/inductor/sums.py gives Inductor the same steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from bi_compile.kernels.runtime.checks import INDICES, alike, require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define, define_in_aten

GRID = 2.0**35  # grid points in the power of two just below the largest term
TERMS_IN_INT64 = 2**26
TERMS_IN_FLOAT64 = 2**16
LIMB_BITS = 18


class Format(NamedTuple):
    """How a floating-point type is laid out."""

    integer: torch.dtype
    fraction_bits: int
    bias: int


FORMATS = {torch.float32: Format(torch.int32, 23, 127), torch.float64: Format(torch.int64, 52, 1023)}


def _check_sum(x: Tensor, dims: Sequence[int], mean: bool, terms: str) -> None:
    typed("x", x, FORMATS)
    require(len(dims) > 0 and all(0 <= dim < x.ndim for dim in dims), "dimensions of x, counted from 0")
    require(terms in ("any", "squares", "weights"), "the terms any, squares or weights")


def _check_scatter_sum(x: Tensor, places: Tensor, like: Tensor) -> None:
    alike(x, like)
    same_device(x, places)
    typed("x", x, FORMATS)
    typed("places", places, INDICES)
    require(x.ndim == like.ndim == 1, "x and like to have shapes of 1 dimension")
    shaped("places", places, *x.shape)


def _empty_sum(x: Tensor, dims: Sequence[int], *_: object) -> Tensor:
    return x.new_empty([1 if dim in dims else size for dim, size in enumerate(x.shape)])


@define("(Tensor x, int[] dims, bool mean, str terms) -> Tensor", _empty_sum, _check_sum)
def exact_sum(x: Tensor, dims: Sequence[int], mean: bool, terms: str) -> Tensor:
    """The sum or mean of float32 or float64 `x` over `dims`, which are kept. They count from 0 and are not empty.

    Order:    none. Terms are rounded to a grid of 2^-35 of the largest one's power of two, and added as integers.
              float64 adds a second such sum of what the first one rounded away.
    Rounding: the integer total, once; a mean is then divided. The grid never follows the number of terms.
    Free:     tiling, splits, threads, layout, and any number of zeros.

    `terms` is "any", or a promise that saves work: "squares" are not negative, and the largest "weights" are exactly 1.
    """
    dims = list(dims)
    count = math.prod(x.shape[dim] for dim in dims)
    if guard_or_false(count == 0):
        return _empty_sum(x, dims).fill_(math.nan if mean else 0)

    def add(integers: Tensor) -> Tensor:
        return integers.sum(dims, keepdim=True)

    def top(integers: Tensor) -> Tensor:
        if not guard_or_false(count > 0):  # a count that follows the data may turn out to be 0
            ends = [amount for dim in reversed(range(x.ndim)) for amount in (0, int(dim in dims))]
            integers = torch.constant_pad_nd(integers, ends)
        return integers.amax(dims, keepdim=True)

    if terms == "weights":
        total = _grid_total(x, add, count)
        return (divide(total, count) if mean else total).contiguous()

    # The bits of a magnitude are in its order, NaN last, and a maximum of integers is quicker than one of floats.
    integer, fraction_bits, bias = FORMATS[x.dtype]
    bits, largest, infinite = x.view(integer), torch.iinfo(integer).max, (2 * bias + 1) << fraction_bits
    if terms == "squares":
        max_bits = top(bits & largest)
        special = torch.where(max_bits > infinite, math.nan, math.inf)
    else:
        positive, negative = top(bits), top(bits ^ ~largest)
        max_bits = torch.maximum(positive, negative)
        undefined = (max_bits > infinite) | (positive == negative)
        special = torch.where(undefined, math.nan, torch.where(positive > negative, math.inf, -math.inf))
    scale, inverse = _scales(max_bits, x.dtype)
    total = _grid_total(x * inverse, add, count)
    total = (divide(total, count) if mean else total) * scale
    return torch.where(max_bits < infinite, total, special.to(x.dtype)).contiguous()


@define_in_aten("(Tensor x, Tensor places, Tensor like) -> Tensor", check=_check_scatter_sum)
def exact_scatter_sum(x: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """For each element of the vector `like`, the sum of the terms of the vector `x` whose place it is.

    Each place has its own grid, and the bits that `exact_sum` gives for its terms.
    """

    def add(integers: Tensor) -> Tensor:
        return integers.new_zeros(like.shape).scatter_add(0, places, integers)

    integer, fraction_bits, bias = FORMATS[x.dtype]
    magnitudes = x.view(integer) & torch.iinfo(integer).max
    max_bits = magnitudes.new_zeros(like.shape).scatter_reduce(0, places, magnitudes, "amax")
    scale, inverse = _scales(max_bits, x.dtype)
    total = _grid_total(x * inverse[places], add, x.shape[0]) * scale

    unbounded = add((~(x < math.inf)).long() + ((~(x > -math.inf)).long() << 32))  # a NaN counts for both ends
    special = torch.where(unbounded % 2**32 > 0, math.inf, 0.0) - torch.where(unbounded >= 2**32, math.inf, 0.0)
    return torch.where(max_bits >> fraction_bits <= 2 * bias, total, special.to(x.dtype))


def _scales(max_bits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The power of two just below a magnitude, and its inverse. Both are normal numbers."""
    _, fraction_bits, bias = FORMATS[dtype]
    exponent = (max_bits >> fraction_bits).clamp(1, 2 * bias - 1)
    return (exponent << fraction_bits).view(dtype), ((2 * bias - exponent) << fraction_bits).view(dtype)


def _grid_total(x: Tensor, add: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """The sum of at most `count` terms below 4 in magnitude."""
    scaled = x * GRID
    points = scaled.round()
    total = _integer_total(points, add, count)
    if x.dtype == torch.float64:
        total = total + _integer_total(((scaled - points) * GRID).round(), add, count) * (1 / GRID)
    return total.to(x.dtype) * (1 / GRID) + 0.0


def _integer_total(points: Tensor, add: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """The float64 nearest to the sum of whole numbers below 2^37. All three ways give that same value."""
    integers = points.to(integer_type(points.device, count))
    if integers.is_floating_point() or not needs_limbs(count):
        return add(integers).double()
    return add(integers >> LIMB_BITS).double() * 2.0**LIMB_BITS + add(integers & (2**LIMB_BITS - 1)).double()


def integer_type(device: torch.device, count: int) -> torch.dtype:
    """The type in which `count` whole numbers below 2^37 are added."""
    return torch.float64 if device.type == "cpu" and statically_known_true(count <= TERMS_IN_FLOAT64) else torch.int64


def needs_limbs(count: int) -> bool:
    """Whether their sum could overflow int64."""
    return not guard_or_false(count <= TERMS_IN_INT64)


def divide(x: Tensor, count: Any) -> Tensor:
    """A true division. Eager PyTorch on a GPU multiplies by the reciprocal of a Python number instead."""
    return x / torch.full((), count, dtype=x.dtype, device=x.device)

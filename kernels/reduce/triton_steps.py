"""The steps of `exact_sum` for float32, over the rows of a tile, for the kernels of the eager executor."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INFINITE = tl.constexpr(0x7F800000)


@triton.jit
def max_or_nan(a, b):  # type: ignore[no-untyped-def]
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def larger(max_bits, x):  # type: ignore[no-untyped-def]
    return tl.maximum(max_bits, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def special_terms(x):  # type: ignore[no-untyped-def]
    """Infinities and NaNs, whose sum has no order."""
    return tl.where(tl.abs(x) < float("inf"), 0.0, x)


@triton.jit
def _exponent(max_bits):  # type: ignore[no-untyped-def]
    return tl.minimum(tl.maximum(max_bits >> 23, 1), 253)


@triton.jit
def on_grid(x, max_bits):  # type: ignore[no-untyped-def]
    inverse = ((254 - _exponent(max_bits)) << 23).to(tl.float32, bitcast=True)
    return libdevice.float2ll_rn(x * inverse * 2.0**35)


@triton.jit
def sum_from_grid(points, max_bits, specials, count):  # type: ignore[no-untyped-def]
    """With a count, the mean. Triton would make one rounding of two conversions in a row."""
    total = (tl.sum(points, 1, keep_dims=True).to(tl.float64) * 2.0**-35).to(tl.float32) + 0.0
    if count is not None:
        total = tl.div_rn(total, count.to(tl.float32))
    total *= (_exponent(max_bits) << 23).to(tl.float32, bitcast=True)
    if tl.max(max_bits) >= INFINITE:
        total = tl.where(max_bits < INFINITE, total, tl.sum(specials, 1, keep_dims=True))
    return total

"""Triton's bf16x6 product of float32 tiles, with the same bits and quicker conversions."""

import triton
import triton.language as tl


@triton.constexpr_function
def _conversion(use):  # type: ignore[no-untyped-def]
    """Of a pair. Single values would go through a unit that is four times slower."""
    return "cvt.rn.bf16x2.f32 $0, $2, $1;" + " " * use


@triton.jit
def widened(x):  # type: ignore[no-untyped-def]
    """To float32. Triton takes three instructions for a pair of bfloat16."""
    if x.dtype == tl.bfloat16:
        PAIR: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(PAIR, "=&r,=r,r", [x], tl.float32, True, 2)
    else:
        return x.to(tl.float32)


@triton.jit
def third(x, PLACE: tl.constexpr, USE: tl.constexpr, IS_TALL: tl.constexpr):  # type: ignore[no-untyped-def]
    """Places 0, 1 and 2 are the high, the middle and the low one. Triton takes those of each USE for other values."""
    part = tl.inline_asm_elementwise(_conversion(USE), "=r,f,f", [x], tl.bfloat16, True, 2)
    for _ in tl.static_range(PLACE):
        x -= part.to(tl.float32) if IS_TALL else widened(part)  # with which Triton 3.8 slows a tall tile down
        part = tl.inline_asm_elementwise(_conversion(USE), "=r,f,f", [x], tl.bfloat16, True, 2)
    return part


@triton.jit
def _product(a, b, acc, A: tl.constexpr, B: tl.constexpr):  # type: ignore[no-untyped-def]
    """Triton 3.8 sends an operand that has two uses through shared memory, where a tall tile's `b` must lie anyway."""
    USE: tl.constexpr = 3 * A + B
    IS_TALL: tl.constexpr = len(a.shape) == 2 and a.shape[0] >= 64
    return tl.dot(third(a, A, USE, IS_TALL), third(b, B, 0 if IS_TALL else USE, IS_TALL), acc)


@triton.jit
def six_products(a, b):  # type: ignore[no-untyped-def]
    """The smaller thirds of an infinity are NaN, and their products are dropped."""
    small = _product(a, b, _product(a, b, _product(a, b, None, 1, 1), 2, 0), 0, 2)
    small = _product(a, b, _product(a, b, small, 1, 0), 0, 1)
    return _product(a, b, tl.where(small == small, small, 0.0), 0, 0)

"""Our own elementary functions of float32, which have the same bits in both executors and on every device.

The error is at most 2 units in the last place, or 4 for `sigmoid` and `pow`. `python -m benchmarks.polynomials` derives
the coefficients.
"""

import math
from collections.abc import Callable

from bi_compile.kernels.pointwise.formula import (
    Term,
    at_least,
    at_most,
    copysign,
    fma,
    from_bits,
    horner,
    rarely,
    sqrt,
    to_bits,
    to_double,
    to_float,
    where,
)

_EXP = 0.49999994, 0.16666521, 0.041668262, 0.00836867, 0.0013820912
_EXPM1 = 0.50000006, 0.16666669, 0.041664954, 0.008332852, 0.001401103, 0.00020086452
_EXP2 = 0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326463
_ROUGH_EXP2 = 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269407
_LOG = -0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317
_TANH = -0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296
_ERF = 0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05
_ERFC = -1.6280526, -0.9173108, -0.15165076, 0.032891396, -0.0045978534, 0.0003039027
_SIN = -0.16666654, 0.008332095, -0.0001950554
_COS = -0.5, 0.04166664, -0.001388713, 2.441208e-05

# Each as a sum of float32 parts.
_LN2 = 0.6931471824645996, -1.9046542121259336e-09
_LOG2_E = 1.4426950216293335, 1.925963033500011e-08
_HALF_PI = 1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15
_TURNS_IN_A_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EA  # 2^224 / (2 pi)

_WHOLE = 1.5 * 2**23  # adding this rounds a float to a whole number, which is then in the sum's low bits
_WHOLE_DOUBLE = 1.5 * 2**52
_ONE, _ROOT_OF_HALF = 0x3F800000, 0x3F3504F3


def _power_of_two(shifted: Term) -> Term:
    """2^n, from the sum of n and _WHOLE + 127."""
    return from_bits(to_bits(shifted) << 23)


def _scaled(x: Term, shifted: Term) -> Term:
    """x * 2^n, from the sum of n and _WHOLE + 254. Two factors reach the subnormals and inf with one rounding."""
    first = to_bits(shifted) >> 1 << 23
    return x * from_bits(first) * from_bits((to_bits(shifted) << 23) - first)


def _less_multiple_of_ln2(x: Term, n: Term) -> Term:
    return fma(n, -_LN2[1], fma(n, -_LN2[0], x))


def _exp_in_parts(x: Term, bias: int) -> tuple[Term, Term]:
    shifted = fma(x, _LOG2_E[0], _WHOLE + bias)
    return horner(_less_multiple_of_ln2(x, shifted - (_WHOLE + bias)), (1, 1, *_EXP)), shifted


def exp(x: Term) -> Term:
    return _scaled(*_exp_in_parts(at_most(at_least(x, -105), 89), 254))


def exp2(x: Term) -> Term:
    x = at_most(at_least(x, -152), 129)
    shifted = x + (_WHOLE + 254)
    return _scaled(horner(x - (shifted - (_WHOLE + 254)), (1, *_EXP2)), shifted)


def expm1(x: Term) -> Term:
    """2^n (e^r - 1) + 2^n - 1, at half its size until the end, since n may be 128."""
    bounded, is_small = at_most(at_least(x, -20), 89), abs(x) < 0.5
    shifted = fma(bounded, _LOG2_E[0], _WHOLE + 126)
    r = where(is_small, x, _less_multiple_of_ln2(bounded, shifted - (_WHOLE + 126)))
    near, half = fma(r * r, horner(r, _EXPM1), r), _power_of_two(shifted)
    return where(is_small, copysign(near, x), fma(half, near, half - 0.5) * 2)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


def tanh(x: Term) -> Term:
    size, square = abs(x), x * x
    fraction, shifted = _exp_in_parts(at_most(size + size, 20), 127)
    far = fma(1 / fma(fraction, _power_of_two(shifted), 1), -2, 1)
    return copysign(where(size < 0.625, fma(horner(square, _TANH) * square, size, size), far), x)


def erf(x: Term) -> Term:
    """From 1 on, 1 - 2^p for a polynomial p."""
    size = at_most(abs(x), 4)
    slope = horner(size, _ERFC)
    shifted = fma(slope, size, _WHOLE + 127)
    fraction = horner(fma(slope, size, (_WHOLE + 127) - shifted), (1, *_ROUGH_EXP2))
    far = copysign(fma(-fraction, _power_of_two(shifted), 1), x)
    return where(size < 1, fma(horner(x * x, _ERF), x, x), far)


def _exponent_field(x: Term) -> Term:
    """e + 127, where x / 2^e lies between the roots of 1/2 and 2."""
    return (to_bits(x) + (_ONE - _ROOT_OF_HALF)) >> 23


def _exponent(field: Term) -> Term:
    return from_bits(field | 0x4B000000) - (2**23 + 127)


def _split(x: Term) -> tuple[Term, Term]:
    """e and f, where a positive x is 2^e (1 + f)."""
    is_subnormal = x < 2.0**-126
    x = where(is_subnormal, x * 2.0**23, x)
    field = _exponent_field(x)
    return _exponent(field) - where(is_subnormal, 23, 0), from_bits(to_bits(x) - (field << 23) + _ONE) - 1


def _log_of_parts(e: Term, f: Term) -> Term:
    return fma(e, _LN2[0], fma(horner(f, _LOG) * f, f, f))


def _in_domain(x: Term, logarithm: Term) -> Term:
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), -math.inf, math.nan))


def log(x: Term) -> Term:
    return _in_domain(x, _log_of_parts(*_split(x)))


def log2(x: Term) -> Term:
    e, f = _split(x)
    return _in_domain(x, fma(f, _LOG2_E[0], fma(horner(f, _LOG) * f, _LOG2_E[0], _LOG2_E[1]) * f) + e)


def log1p(x: Term) -> Term:
    """f comes from x itself, and so keeps what 1 + x rounds away. 2^-e may be subnormal, so it is taken 4 times."""
    field = _exponent_field(total := x + 1)
    e, inverse = _exponent(field), from_bits((256 - field) << 23)
    f = where(e.equals(0), x, fma(x * 0.25, inverse, fma(inverse, 0.25, -1)))
    return _in_domain(total, copysign(_log_of_parts(e, f), x))


def _nearest_whole(x: Term) -> Term:
    """For a double below 2^51."""
    return x + _WHOLE_DOUBLE - _WHOLE_DOUBLE


def _quadrants_of_any(x: Term) -> tuple[Term, Term]:
    """A float times 26 bits is exact in a double, and so is the fraction of a turn that is left of that product."""
    wide, fractions = to_double(x), []
    for end in range(26, 224, 26):
        turns = wide * math.ldexp((_TURNS_IN_A_RADIAN >> (224 - end)) % 2**26, -end)
        fractions.append(where(abs(turns) < 2.0**51, turns - _nearest_whole(turns), turns - turns))
    quadrants = _nearest_whole(sum(fractions[1:], fractions[0]) * 4)
    return to_float(sum(fractions, quadrants * -0.25) * math.tau), to_float(quadrants) + _WHOLE


def _sine(x: Term, quadrants_ahead: int) -> Term:
    shifted = fma(x, 2 / math.pi, _WHOLE)
    r, n = x, shifted - _WHOLE
    for part in _HALF_PI:
        r = fma(n, -part, r)
    r, shifted = rarely(abs(x) > 2.0**17, _quadrants_of_any(x), (r, shifted))
    square, quadrant = r * r, to_bits(shifted) + quadrants_ahead
    value = where((quadrant & 1).equals(0), fma(horner(square, _SIN) * square, r, r), horner(square, (1, *_COS)))
    return from_bits(to_bits(value) ^ ((quadrant & 2) << 30))


def sin(x: Term) -> Term:
    return where(x.equals(0), x, _sine(x, 0))


def cos(x: Term) -> Term:
    return _sine(x, 1)


def rsqrt(x: Term) -> Term:
    return 1 / sqrt(x)


def power(x: Term, y: Term) -> Term:
    """2^(y log2 |x|) with the exponent in double precision, and the special cases of C's `pow`."""
    size = abs(x)
    e, f = _split(size)
    ratio = (wide := to_double(f)) / (wide + 2)
    series = horner(ratio * ratio, tuple(2 / math.log(2) / odd for odd in range(1, 15, 2)))
    is_plain = (size > 0) & (size < math.inf)
    exponent = (ratio * series + to_double(where(is_plain, e, _in_domain(size, e)))) * to_double(y)
    exponent = where(exponent < -152, -152, where(exponent > 129, 129, exponent))
    n = _nearest_whole(exponent)
    magnitude = _scaled(horner(to_float(exponent - n), (1, *_EXP2)), to_float(n) + (_WHOLE + 254))

    count = to_double(at_most(abs(y), 2.0**24))
    is_whole, is_even = _nearest_whole(count).equals(count), _nearest_whole(count * 0.5).equals(count * 0.5)
    result = where(size.equals(1), 1, magnitude)
    result = where(is_whole, where(is_even, result, copysign(result, x)), where((x < 0) & is_plain, math.nan, result))
    return where(y.equals(0), 1, result)


FUNCTIONS: dict[str, Callable[..., Term]] = {"pow": power} | {
    each.__name__: each for each in (exp, exp2, expm1, log, log2, log1p, tanh, sigmoid, erf, sin, cos, rsqrt)
}
# Both executors take these from the device's math library, and all the functions above too in float64.
FROM_LIBRARY = dict.fromkeys(("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "sinh", "tan"), 1)
FROM_LIBRARY |= {"erfc": 1, "lgamma": 1, "log10": 1, "atan2": 2, "hypot": 2, "fmod": 2, "copysign": 2}

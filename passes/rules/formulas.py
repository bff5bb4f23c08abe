"""Pointwise operators that are more than one rounded step. PyTorch's kernels and Inductor each have formulas of their
own for them, some with fused multiply-adds. Most round a 16-bit result once, at the end.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from bi_compile.kernels.runtime.checks import alike, floats, require
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.passes.registry import intercepts, rewrites

aten = torch.ops.aten
Operand = Any  # a tensor or a number
MULTIPLIED = 4  # a whole power up to this one is a few products


def _result_type(*operands: Operand) -> torch.dtype:
    first = min((x for x in operands if isinstance(x, Tensor)), key=lambda x: x.ndim == 0)
    return functools.reduce(torch.promote_types, (torch.result_type(first, x) for x in operands))


def _in_one_rounding(formula: Callable[..., Tensor], *operands: Operand) -> Tensor:
    """As in any pointwise operator, a tensor that has dimensions is first converted to the result's dtype."""
    if not (dtype := _result_type(*operands)).is_floating_point:
        return NotImplemented
    wide = accumulator_type(dtype)
    widened = ((x.to(dtype) if x.ndim else x).to(wide) if isinstance(x, Tensor) else x for x in operands)
    return formula(*widened).to(dtype)


def _promoted(*operands: Operand) -> list[Operand]:
    dtype = _result_type(*operands)
    return [x.to(dtype) if isinstance(x, Tensor) else x for x in operands]


def _is_one(number: Any) -> bool:
    return statically_known_true(number == 1)


# Dynamo splits some spellings of the next operators into steps before a backend sees them. So all spellings round
# after each step, and have the gradients of the steps.
def _with_alpha(combine: Callable[..., Tensor], a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    if _is_one(alpha) or not _result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _promoted(a, b)
    return combine(a, b * alpha)


def _with_value(combine: Callable[..., Tensor], x: Tensor, a: Tensor, b: Tensor, *, value: float = 1) -> Tensor:
    require(combine is torch.mul or any(t.is_floating_point() or t.is_complex() for t in (a, b)), "floats to divide")
    x, a, b = _promoted(x, a, b)
    require(x.dtype != torch.bool, "numbers, not booleans")
    term = combine(a, b)
    return x + (term if _is_one(value) else (term * value).to(term.dtype))


def _in_place(rule: Callable[..., Tensor], x: Tensor, *rest: Tensor, **kwargs: Any) -> Tensor:
    result = rule(x, *rest, **kwargs)
    require(result.shape == x.shape and torch.can_cast(result.dtype, x.dtype), "a result that fits its first operand")
    return x.copy_(result)


rewrites(aten.add.Tensor, aten.add.Scalar)(functools.partial(_with_alpha, torch.add))
rewrites(aten.sub.Tensor, aten.sub.Scalar)(functools.partial(_with_alpha, torch.sub))
for _name, _combine in (("addcmul", torch.mul), ("addcdiv", torch.div)):
    _rule = rewrites(getattr(aten, _name).default)(functools.partial(_with_value, _combine))
    intercepts(getattr(aten, _name).default)(_rule)
    intercepts(getattr(aten, f"{_name}_").default)(functools.partial(_in_place, _rule))


@rewrites("prims::fma")
def fma(a: Tensor, b: Operand, c: Tensor) -> Tensor:
    return a * b + c


@rewrites(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """From the nearer end, so that the weights 0 and 1 are exact."""

    def formula(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
        weight = weight if isinstance(weight, Tensor) else start.new_full((), weight)
        is_near = weight.abs() < 0.5
        return torch.where(is_near, start, end) + torch.where(is_near, weight, weight - 1) * (end - start)

    alike(start, end)
    require(start.is_floating_point() or start.is_complex(), "a floating-point or complex dtype")
    return _in_one_rounding(formula, start, end, weight)


@rewrites(aten.glu.default)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    floats(x)
    require(x.ndim > 0 and x.shape[dim] % 2 == 0, "an even size to halve")
    half = x.shape[dim] // 2
    return _in_one_rounding(lambda a, b: a * b.sigmoid(), x.narrow(dim, 0, half), x.narrow(dim, half, half))


@rewrites(aten.nextafter.default)
def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    """In the result's own type. Inductor would take the next float32, and round it back to 16 bits."""
    x, towards = _promoted(x, towards)
    floats(x)
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    bits = x.view(integer)
    moved = torch.where((towards > x) == (x > 0), bits + 1, bits - 1)
    moved = torch.where(x == 0, (towards.view(integer) & torch.iinfo(integer).min) | 1, moved).view(x.dtype)
    return torch.where(x.isnan() | towards.isnan(), math.nan, torch.where(x == towards, towards, moved))


def _floor_of_quotient(a: Operand, b: Operand) -> Tensor:
    """As in Python, from the exact remainder."""
    a, b = (x if isinstance(x, Tensor) else y.new_full((), x) for x, y in ((a, b), (b, a)))
    rest, plain = torch.fmod(a, b), a / b
    whole = ((a - rest) / b).round()
    whole = torch.where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), whole - 1, whole)
    return torch.where(b == 0, plain, torch.where(whole == 0, torch.copysign(whole, plain), whole))


@rewrites(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(a: Operand, b: Operand, *, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return a / b
    formulas: Any = {"floor": _floor_of_quotient, "trunc": lambda a, b: (a / b).trunc()}
    return _in_one_rounding(formulas[rounding_mode], a, b) if rounding_mode in formulas else NotImplemented


@rewrites(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Operand, b: Operand) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def _power_of(base: Operand, exponent: Operand) -> Tensor:
    if not isinstance(base, Tensor):
        return exponent.exp2() if statically_known_true(base == 2) else exponent.new_full((), base) ** exponent
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return base.sqrt() if exponent > 0 else base.rsqrt()
        if exponent in range(1, MULTIPLIED + 1):
            square = base * base
            return (base.clone(), square, square * base, square * square)[int(exponent) - 1]
        if exponent in (-1, -2):
            return (base if exponent == -1 else base * base).reciprocal()
    return base ** base.new_full((), exponent)


@rewrites(aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(base: Operand, exponent: Operand) -> Tensor:
    """The formula follows the number, so one that comes from a size is made static."""
    if any(map(_follows_a_size, (base, exponent))):
        base, exponent = (guard_scalar(x) if _follows_a_size(x) else x for x in (base, exponent))
        return torch.pow(base, exponent)
    return _in_one_rounding(_power_of, base, exponent)


def _follows_a_size(number: object) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat) and number.node.has_hint()


@rewrites(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """The power may be out of the result's range, and two halves of it are in float64's."""
    dtype = x.dtype if x.is_floating_point() and not exponent.is_floating_point() else torch.result_type(x, exponent)
    if dtype.is_complex:
        return NotImplemented
    half = (exponent.double() / 2).trunc().clamp(-1000, 1000)
    product = x.double() * half.exp2() * (exponent.double() - half).exp2()
    return product.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


@rewrites(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    """The normal distribution's quantile loses the digits of a small `x`, which a step of Newton's brings back."""
    size = x.double().abs()
    guess = torch.special.ndtri((1 - size) / 2) * -math.sqrt(0.5)
    closer = guess - (guess.erf() - size) * (guess * guess).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(size < 0.5, closer, guess).copysign(x.double()).to(torch.result_type(x, 1.0))

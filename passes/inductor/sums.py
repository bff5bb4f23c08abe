"""Lowers `exact_sum` to Inductor's loops, so that it is fused with its neighbours.

These are the steps of its definition in kernels/reduce/op.py. As nodes of a graph they would be about thirty for each
sum, which is half of a transformer's graph. Here each loop is one function.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.reduce.op import FORMATS, GRID, LIMB_BITS, exact_sum, integer_type, needs_limbs
from bi_compile.kernels.runtime.private.core import patched
from bi_compile.kernels.runtime.private.inductor import (
    FloorDiv,
    ModularIndexing,
    convert_shape_to_symint,
    ir,
    lowering,
    ops,
    partitioners,
)

aten = torch.ops.aten
NEAREST_INTEGER = "cvt.rni.s64.f32 $0, $1;"  # one slow instruction in the place of two


def lower_exact_sum(x: Any, dims: list[int], mean: bool, terms: str) -> Any:
    summed = _Sum(x, dims, mean)
    if guard_or_false(summed.count == 0):
        return summed.filled(math.nan if mean else 0)
    return summed.of_weights() if terms == "weights" else summed.of_any(signed=terms == "any")


def partitioning_as_for_sums() -> contextlib.AbstractContextManager[None]:
    """AOTAutograd takes our sum for a kernel call, and a question about a size too. It would save float32 logits."""
    stock = partitioners.get_default_op_list

    def get_default_op_list() -> Any:
        (kinds := stock()).fusible_ops.update((exact_sum.overloadpacket, aten.sym_size))
        return kinds

    return patched([(partitioners, "get_default_op_list", get_default_op_list)])


def splitting_without_remainders() -> contextlib.AbstractContextManager[None]:
    """A long sum is cut into pieces. Inductor would divide each term's place by the length, which it never reaches."""
    if (stock := vars(ir.Reduction).get(name := "_multilayer_wrap_loader")) is None:
        return contextlib.nullcontext()

    def in_pieces(kind: type, loader: Callable[..., Any], ranges: Any, length: Any, *args: Any, **kwargs: Any) -> Any:
        def plain(place: Any) -> Any:
            is_outermost = isinstance(place, ModularIndexing) and place.args[1] * place.args[2] == length
            return FloorDiv(*place.args[:2]) if is_outermost else place

        return stock.__func__(kind, lambda kept, at: loader(kept, [*map(plain, at)]), ranges, length, *args, **kwargs)

    return patched([(ir.Reduction, name, classmethod(in_pieces))])


class _Sum:
    """The public methods give Inductor's tensors. The private ones work on one element, inside a loop."""

    def __init__(self, x: Any, dims: list[int], mean: bool) -> None:
        self.x, self.dims, self.mean, self.dtype = x, dims, mean, x.get_dtype()
        self.count: Any = math.prod(convert_shape_to_symint(x.get_size()[dim] for dim in dims))
        self.shape = [1 if dim in dims else size for dim, size in enumerate(x.get_size())]
        self.integer, self.fraction_bits, self.bias = FORMATS[self.dtype]
        self.whole = integer_type(x.get_device(), self.count)
        self.limbs = self.whole == torch.int64 and needs_limbs(self.count)
        self.levels = 2 if self.dtype == torch.float64 else 1

    def filled(self, number: Any) -> Any:
        return lowering.lowerings[aten.full](self.shape, number, dtype=self.dtype, device=self.x.get_device())

    def of_weights(self) -> Any:
        return _map(self._total, self.dtype, *self.sums(lambda x: x, self.x))

    def of_any(self, signed: bool) -> Any:
        self.x.mark_reuse(2)
        bits, largest = lowering.to_dtype_bitcast(self.x, self.integer), torch.iinfo(self.integer).max
        if signed:
            tops = [self.top(bits), self.top(_map(lambda b: b ^ self._int(~largest), self.integer, bits))]
        else:
            tops = [self.top(_map(lambda b: b & self._int(largest), self.integer, bits))]

        def below_four(x: Any, *tops: Any) -> Any:
            return x * self._power(self._int(2 * self.bias) - self._exponent(_larger(*tops)))

        sums = self.sums(below_four, self.x, *(lowering.expand(each, self.x.get_size()) for each in tops))
        return _map(lambda *all_: self._result(all_[: len(tops)], all_[len(tops) :]), self.dtype, *tops, *sums)

    def top(self, integers: Any) -> Any:
        if not guard_or_false(self.count > 0):  # a count that follows the data may turn out to be 0
            ends = [amount for dim in reversed(range(len(self.shape))) for amount in (0, int(dim in self.dims))]
            integers = lowering.constant_pad_nd(integers, ends)
        top = lowering.lowerings[aten.amax.default](integers, self.dims, True)
        top.mark_reuse(2)  # a short one is unrolled, and has no buffer yet
        return top

    def sums(self, term: Callable[..., Any], *operands: Any) -> list[Any]:
        """The sum of each limb of each level of the terms, and then the divisor of a mean."""

        def add(level: int, limb: int) -> Any:
            points = _map(lambda *each: self._limb(self._points(term(*each), level), limb), self.whole, *operands)
            return lowering.sum_(points, self.dims, True)

        sums = [add(level, limb) for level in range(self.levels) for limb in range(1 + self.limbs)]
        return [*sums, self.filled(math.prod(self.x.get_size()[dim] for dim in self.dims))] if self.mean else sums

    def _points(self, term: Any, level: int) -> Any:
        scaled = term * self._float(GRID)
        if self.x.get_device().type == "cuda" and self.dtype == torch.float32:
            return ops.inline_asm_elementwise(scaled, asm=NEAREST_INTEGER, constraints="=l,f", dtype=torch.int64)
        points = ops.round(scaled)
        points = ops.round((scaled - points) * self._float(GRID)) if level else points
        return _converted(points, self.dtype, self.whole)

    def _limb(self, points: Any, limb: int) -> Any:
        if not self.limbs:
            return points
        if limb:
            return points & ops.constant(2**LIMB_BITS - 1, torch.int64)
        return ops.bitwise_right_shift(points, ops.constant(LIMB_BITS, torch.int64))

    def _total(self, *sums: Any) -> Any:
        """Of what `sums` gives."""
        parts = [_converted(each, self.whole, torch.float64) for each in (sums[:-1] if self.mean else sums)]
        if self.limbs:
            shift = ops.constant(2.0**LIMB_BITS, torch.float64)
            parts = [high * shift + low for high, low in zip(parts[::2], parts[1::2], strict=True)]
        total = parts[0] + parts[1] * self._float(1 / GRID) if self.levels == 2 else parts[0]
        total = _converted(total, torch.float64, self.dtype) * self._float(1 / GRID) + self._float(0.0)
        return ops.truediv(total, sums[-1]) if self.mean else total

    def _result(self, tops: tuple[Any, ...], sums: tuple[Any, ...]) -> Any:
        max_bits, infinite = _larger(*tops), self._int((2 * self.bias + 1) << self.fraction_bits)
        finite = ops.lt(max_bits, infinite)
        total = self._total(*sums) * self._power(self._exponent(max_bits))
        undefined, special = ops.gt(max_bits, infinite), self._float(math.inf)
        if len(tops) == 2:
            undefined = undefined | ops.eq(*tops)
            special = ops.where(ops.gt(*tops), special, self._float(-math.inf))
        return ops.where(finite, total, ops.where(undefined, self._float(math.nan), special))

    def _exponent(self, max_bits: Any) -> Any:
        exponent = ops.maximum(ops.bitwise_right_shift(max_bits, self._int(self.fraction_bits)), self._int(1))
        return ops.minimum(exponent, self._int(2 * self.bias - 1))

    def _power(self, exponent: Any) -> Any:
        return ops.to_dtype_bitcast(exponent << self._int(self.fraction_bits), self.dtype, self.integer)

    def _int(self, number: int) -> Any:
        return ops.constant(number, self.integer)

    def _float(self, number: float) -> Any:
        return ops.constant(number, self.dtype)


def _map(function: Callable[..., Any], dtype: torch.dtype, *operands: Any) -> Any:
    return lowering.make_pointwise(function, override_return_dtype=dtype)(*operands)


def _larger(first: Any, second: Any = None) -> Any:
    return first if second is None else ops.maximum(first, second)


def _converted(x: Any, source: torch.dtype, dtype: torch.dtype) -> Any:
    return x if source == dtype else ops.to_dtype(x, dtype, src_dtype=source)

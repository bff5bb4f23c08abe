"""Turns a call's decomposition into a program, by running it on tiny stand-ins and noting each primitive.

The roundings are those of passes/numerics/rounding.py. An operator converts its tensors to its own dtype, computes in
float32 or float64, and rounds once. Numbers, and wider tensors without dimensions, are not rounded to 16 bits first,
except in a comparison.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.printing import ARITIES
from bi_compile.kernels.pointwise.program import ROUNDINGS, STORED_TYPES, Program, Step, program_of
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.kernels.runtime.private import dispatcher
from bi_compile.kernels.runtime.private.core import OpOverload, schema, without_dispatch_modes
from bi_compile.passes.decompositions import decompositions
from bi_compile.passes.nodes import by_name
from bi_compile.passes.registry import REWRITES, Rule, rule_for

_SAME_NAME = {*ARITIES, "add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "round"}
_CLAMPS = {
    "maximum": "maximum",
    "minimum": "minimum",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "relu": "maximum",
}
_COMPARISONS = {"eq": "eq", "ne": "eq", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}
_LOGIC = {"logical_and": "mul", "bitwise_and": "mul", "logical_or": "maximum", "bitwise_or": "maximum"}
_SAME_VALUES = {"clone", "alias", "detach", "squeeze", "expand", "view", "_unsafe_view", "lift_fresh"}
_CONVERSIONS = {"_to_copy", "convert_element_type"}
_FILLED = {"full", "scalar_tensor", "full_like", "new_full", "zeros_like", "ones_like", "new_zeros", "new_ones"}
_table = functools.cache(decompositions)


class Unfusable(Exception):
    pass


class Trace(NamedTuple):
    program: Program
    constants: list[float]
    results: Any  # the stand-ins, as the call returned them
    primitives: list[OpOverload]


def decomposition_of(operator: OpOverload) -> Rule | None:
    return _table().get(operator) or rule_for(operator, REWRITES)


def trace(function: Callable[[], Any], stand_ins: Sequence[Tensor]) -> Trace:
    recorder = _Recorder(stand_ins)
    with dispatcher.excluding(dispatcher.OUR_KEYS), without_dispatch_modes(), recorder.seeing_all():
        results = function()
    listed = results if isinstance(results, tuple | list) else [results]
    steps = tuple(recorder.step_of(each) for each in listed)
    for each in listed:
        recorder.compute_in(each.dtype)
    if recorder.dtype is None:
        raise Unfusable
    program = program_of(tuple(recorder.steps), steps, recorder.dtype)
    return Trace(program, recorder.constants, results, recorder.primitives)


class _Recorder(dispatcher.RecordingMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: dict[Step, int] = {}
        self.constants: list[float] = []
        self.primitives: list[OpOverload] = []
        self.dtype: torch.dtype | None = None
        self.known = {id(x): (x, self.step("input", place)) for place, x in enumerate(inputs)}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = schema(operator).name.partition("::")[2], kwargs or {}
        if name not in _CONVERSIONS | _FILLED:
            with self:
                rule = decomposition_of(operator)
                if rule is not None and (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
                if dispatcher.is_composite(operator):
                    return operator.decompose(*args, **kwargs)
        if schema(operator).is_mutable:
            raise Unfusable
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype not in STORED_TYPES:
            raise Unfusable
        self.known[id(result)] = result, self.primitive(operator, name, args, kwargs, result.dtype)
        self.primitives.append(operator)
        return result

    def step(self, operation: str, *operands: int) -> int:
        return self.steps.setdefault(Step(operation, operands), len(self.steps))

    def step_of(self, x: Any) -> int:
        if isinstance(x, Tensor) and id(x) in self.known and not x.is_complex():
            return self.known[id(x)][1]
        if not isinstance(x, int | float):
            raise Unfusable
        self.constants.append(x)
        return self.step("constant", len(self.constants) - 1)

    def compute_in(self, dtype: torch.dtype) -> None:
        if dtype != torch.bool:
            if dtype not in STORED_TYPES or self.dtype not in (None, accumulator_type(dtype)):
                raise Unfusable
            self.dtype = accumulator_type(dtype)

    def rounded(self, step: int, dtype: torch.dtype) -> int:
        self.compute_in(dtype)
        return self.step(ROUNDINGS[dtype], step) if dtype in ROUNDINGS else step

    def converted(self, x: Any, dtype: torch.dtype) -> int:
        self.compute_in(dtype)
        if (own := getattr(x, "dtype", None)) in (dtype, torch.bool):
            return self.step_of(x)
        if dtype != torch.bool:
            return self.rounded(self.step_of(x), dtype)
        if own is None:
            return self.step_of(bool(x))
        self.compute_in(own)
        return self.negated(self.negated(self.step_of(x)))

    def negated(self, step: int) -> int:
        return self.step("eq", step, self.step_of(0))

    def operand(self, x: Any, dtype: torch.dtype) -> int:
        is_wide = not isinstance(x, Tensor) or (x.ndim == 0 and x.dtype in (torch.float32, torch.float64))
        return self.converted(x, accumulator_type(dtype) if is_wide else dtype)

    def primitive(self, operator: OpOverload, name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> int:
        given = by_name(operator, args, kwargs)
        if name in _SAME_VALUES:
            return self.step_of(args[0])
        if name in _CONVERSIONS:
            return self.converted(args[0], dtype)
        if name in _FILLED:
            return self.converted(vars(given).get("fill_value", vars(given).get("s", "ones" in name)), dtype)
        if name in _COMPARISONS:
            operands = [self.converted(x, torch.result_type(*args)) for x in args]
            step = self.step(_COMPARISONS[name], *(operands[::-1] if name in ("gt", "ge") else operands))
            return self.negated(step) if name == "ne" else step
        if name in ("isnan", "isinf"):
            x = self.converted(args[0], args[0].dtype)
            infinite = name == "isinf"
            return (
                self.step("eq", self.step("abs", x), self.step_of(math.inf))
                if infinite
                else self.negated(self.step("eq", x, x))
            )
        if dtype == torch.bool and name in (*_LOGIC, "logical_not", "bitwise_not"):
            operands = [self.converted(x, dtype) for x in args]
            return self.step(_LOGIC[name], *operands) if name in _LOGIC else self.negated(*operands)
        if dtype == torch.bool:
            raise Unfusable
        if name == "where":
            return self.step(name, self.step_of(args[0]), *(self.converted(x, dtype) for x in args[1:]))
        if name == "amax" or operator is exact_sum:
            if dtype != torch.float32:
                raise Unfusable
            step = self.step("amax" if name == "amax" else "mean" if args[2] else "sum", self.converted(args[0], dtype))
            return self.step("add", step, self.step_of(0)) if name == "amax" else step
        if name in _CLAMPS:
            step = self.step(_CLAMPS[name], *(self.operand(x, dtype) for x in (*args, 0)[:2]))
            return self.step("add", self.rounded(step, dtype), self.step_of(0))
        if name == "reciprocal":
            name, args = "div", (1, *args)
        elif name not in _SAME_NAME or getattr(given, "alpha", 1) != 1:
            raise Unfusable
        return self.rounded(self.step(name, *(self.operand(x, dtype) for x in args[:2])), dtype)

"""A program: pointwise steps and reductions over rows, which the eager executor runs as one kernel.

Its kernels take any shape, strides and constants. Values are held in float32 or float64, and booleans as 0 and 1.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch

from bi_compile.kernels.pointwise.printing import ARITIES

# Each is exact or correctly rounded. `maximum` and `minimum` hand on a NaN, and a zero of either sign.
OPERATIONS = (
    *("input", "constant", "add", "sub", "mul", "div", "maximum", "minimum", "eq", "lt", "le", "where"),
    *("neg", "abs", "sqrt", "floor", "ceil", "trunc", "round", "to_bfloat16", "to_float16"),
    *("amax", "sum", "mean"),
    *ARITIES,
)
REDUCTIONS = ("amax", "sum", "mean")  # over the last dimension, in float32. The sums are those of `exact_sum`
ROUNDINGS = {torch.bfloat16: "to_bfloat16", torch.float16: "to_float16"}
STORED_TYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.bool)


class Step(NamedTuple):
    operation: str
    operands: tuple[int, ...]  # earlier steps, or the place of an input or a constant


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    dtype: torch.dtype

    @property
    def arity(self) -> int:
        return len({step for step in self.steps if step.operation == "input"})

    @functools.cached_property
    def reduces(self) -> bool:
        return any(step.operation in REDUCTIONS for step in self.steps)

    @functools.cached_property
    def varies(self) -> list[bool]:
        """For each step, whether it has a value for each element, and not one for its whole row."""
        found: list[bool] = []
        for operation, operands in self.steps:
            is_uniform = operation in (*REDUCTIONS, "constant")
            found.append(operation == "input" or (not is_uniform and any(found[each] for each in operands)))
        return found


program_of = functools.cache(Program)  # equal programs are one object, which shares its kernels

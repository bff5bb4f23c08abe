"""A program of 16-bit tensors that have one shape, with its constants. As text, it is an argument of an operator."""

import ctypes
import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.pointwise import call
from bi_compile.kernels.pointwise.printing import ARITIES
from bi_compile.kernels.pointwise.program import Program, Step, program_of

_COSTLY = {*ARITIES, "div", "sqrt"}


class Activation(NamedTuple):
    program: Program
    constants: bytes

    @classmethod
    def of(cls, program: Program, constants: Sequence[float]) -> "Activation":
        return cls(program, bytes((ctypes.c_float * len(constants))(*constants)))

    @staticmethod
    @functools.cache
    def from_text(text: str) -> "Activation":
        steps, result, constants = json.loads(text)
        steps = tuple(Step(operation, tuple(operands)) for operation, operands in steps)
        return Activation(program_of(steps, (result,), torch.float32), bytes.fromhex(constants))

    def as_text(self) -> str:
        return json.dumps([self.program.steps, *self.program.results, self.constants.hex()], separators=(",", ":"))

    def for_a_table(self) -> "tuple[int, Activation, Activation] | None":
        """If its costly steps lead to one bfloat16 value that follows one operand, as `silu(gate)` does.

        That operand's place, the function of it, and the rest, which takes the function's value as one more operand.
        """
        steps, (result,), arity = self.program.steps, self.program.results, self.program.arity
        for place in reversed(range(len(steps))):
            rest = (*steps[:place], Step("input", (arity,)), *steps[place + 1 :])
            inputs = {step.operands[0] for step in _needed(steps, place) if step.operation == "input"}
            is_light = not any(step.operation in _COSTLY for step in _needed(rest, result))
            if steps[place].operation == "to_bfloat16" and len(inputs) == 1 and is_light:
                alone = tuple(Step("input", (0,)) if step.operation == "input" else step for step in steps)
                costly = self._replace(program=program_of(alone, (place,), torch.float32))
                return inputs.pop(), costly, self._replace(program=program_of(rest, (result,), torch.float32))
        return None

    def __call__(self, *tensors: Tensor) -> Tensor:
        """In a kernel of its own."""
        return call.run(call.Form(self.program, (tensors[0].dtype,)), tensors, self.constants)[0]


def _needed(steps: Sequence[Step], result: int) -> list[Step]:
    places = {result}
    for place in reversed(range(result + 1)):
        if place in places and steps[place].operation not in ("input", "constant"):
            places.update(steps[place].operands)
    return [steps[place] for place in places]

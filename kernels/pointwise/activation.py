"""A program of 16-bit tensors that have one shape, with its constants. As text, it is an argument of an operator."""

import ctypes
import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.pointwise import call
from bi_compile.kernels.pointwise.program import Program, Step, program_of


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

    def __call__(self, *tensors: Tensor) -> Tensor:
        """In a kernel of its own."""
        return call.run(call.Form(self.program, (tensors[0].dtype,)), tensors, self.constants)[0]

"""Hands a program to cpu.cpp, which runs them all and is built once for float32 and once for float64."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.layout import Layout
from bi_compile.kernels.pointwise.printing import ARITIES, cpp_definition
from bi_compile.kernels.pointwise.program import OPERATIONS, Program
from bi_compile.kernels.runtime.binding import Bind, Start
from bi_compile.kernels.runtime.cpp import DTYPES, checked, library


@functools.cache
def interpreter(dtype: torch.dtype) -> Any:
    cases = (f"EACH({name.upper()}, our_{name}({', '.join(['a[i]', 'b[i]'][:n])}))" for name, n in ARITIES.items())
    header = f"enum Operation {{ {', '.join(map(str.upper, OPERATIONS))} }};\n#define FUNCTIONS {' '.join(cases)}\n"
    definitions = "".join(map(cpp_definition, ARITIES))
    return checked(library("pointwise/cpu", dtype, header + definitions))


def prepare(program: Program, layout: Layout, tensors: Sequence[Tensor]) -> Bind:
    """For tensors that lie like these, the results first. It takes the program's constants before the queue."""
    words = [program.reduces, len(program.steps), len(program.results)]
    words += [len(tensors), len(layout.sizes)]
    for step, varies in zip(program.steps, program.varies, strict=True):
        words += [OPERATIONS.index(step.operation), varies, *(*step.operands, 0, 0)[:3]]
    words += [*program.results, *layout.sizes]
    for x, strides in zip(tensors, layout.strides, strict=True):
        words += [DTYPES[x.dtype], *strides]
    plan, pointers = struct.pack(f"{len(words)}q", *words), struct.Struct(f"{len(tensors)}Q").pack
    run = interpreter(program.dtype)

    def bind(constants: bytes, threads: int, *addresses: int) -> list[Start]:
        return [functools.partial(run, plan, pointers(*addresses), constants, threads)]

    return bind

"""Hands a program to cpu.cpp, which is built once and runs them all."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.layout import Layout
from bi_compile.kernels.pointwise.printing import ARITIES, cpp_definition
from bi_compile.kernels.pointwise.program import OPERATIONS, Program
from bi_compile.kernels.runtime import build
from bi_compile.kernels.runtime.cpp import DTYPES


@functools.cache
def _interpreter() -> Any:
    cases = (f"EACH({name.upper()}, our_{name}({', '.join(['a[i]', 'b[i]'][:n])}))" for name, n in ARITIES.items())
    header = f"enum Operation {{ {', '.join(map(str.upper, OPERATIONS))} }};\n#define FUNCTIONS {' '.join(cases)}\n"
    run = build.load("pointwise/cpu", generated=header + "".join(map(cpp_definition, ARITIES))).run
    run.restype = ctypes.c_bool
    return run


def prepare(program: Program, layout: Layout, tensors: Sequence[Tensor]) -> Callable[..., None]:
    """A function of tensors that lie like these, the results first, and of the program's constants."""
    words = [program.dtype == torch.float64, program.reduces, len(program.steps), len(program.results)]
    words += [len(tensors), len(layout.sizes)]
    for step, varies in zip(program.steps, program.varies, strict=True):
        words += [OPERATIONS.index(step.operation), varies, *(*step.operands, 0, 0)[:3]]
    words += [*program.results, *layout.sizes]
    for x, strides in zip(tensors, layout.strides, strict=True):
        words += [DTYPES[x.dtype], *strides]
    plan, pointers, run = struct.pack(f"{len(words)}q", *words), struct.Struct(f"{len(tensors)}Q").pack, _interpreter()

    def launch(tensors: Sequence[Tensor], constants: bytes) -> None:
        if not run(plan, pointers(*map(Tensor.data_ptr, tensors)), constants, torch.get_num_threads()):
            raise MemoryError("bi_compile's pointwise kernel could not allocate its working memory")

    return launch

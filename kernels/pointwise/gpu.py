"""Builds and launches the kernel of a program. A program has a few variants, and each takes any sizes."""

import functools
import hashlib
import linecache
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.layout import Layout
from bi_compile.kernels.pointwise.program import Program
from bi_compile.kernels.pointwise.triton_source import UNIT, Variant, function_source, source
from bi_compile.kernels.runtime.binding import Bind, Start
from bi_compile.kernels.runtime.chip import Chip, chip_of
from bi_compile.kernels.runtime.launch import ROUNDING, Launch, ceil_div, starting
from bi_compile.kernels.runtime.private.triton_launch import start_of

RUN = (1, 1024)
ROW_TILES = ((16, 32), (8, 128), (2, 512), (1, 1024), (1, 2048), (1, 4096), (1, 8192))  # the last one loops
ACROSS_ROWS = (32, 32)  # for rows whose elements lie apart, as in a sum over the first dimension


@functools.cache
def _kernel(program: Program, variant: Variant) -> Any:
    return _defined(source(program, variant))


@functools.cache
def function(program: Program, constants: bytes) -> Any:
    """For another kernel to call, which must have the options `ROUNDING`."""
    return _defined(function_source(program, constants))


def _defined(text: str) -> Any:
    name = f"<bi_compile program {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # where Triton reads the source
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec"), namespace)
    return namespace["kernel"]


def plan(program: Program, layout: Layout, tensors: Sequence[Tensor], chip: Chip) -> Launch:
    """Its constants are left as zeros."""
    (sizes, strides), length = layout, layout.sizes[-1]
    paces: Any = tuple(each[-1] if each[-1] in (0, 1) else None for each in strides)
    dense = [(x, each) for x, each, pace in zip(tensors, strides, paces, strict=True) if pace == 1]
    aligned = length % UNIT == 0 and not any(x.data_ptr() % 16 or any(s % UNIT for s in each[:-1]) for x, each in dense)
    reach = max(sum(size * stride for size, stride in zip(sizes, each, strict=True)) for each in strides)
    if not program.reduces:
        tile, loops, count = RUN, False, math.prod(sizes)
    else:
        is_across, count = paces[len(program.results)] is None, math.prod(sizes[:-1])
        tile = ACROSS_ROWS if is_across else next((each for each in ROW_TILES if each[1] >= length), ROW_TILES[-1])
        loops = tile in (ACROSS_ROWS, ROW_TILES[-1])
    booleans, wide = tuple(x.dtype == torch.bool for x in tensors), max(reach, math.prod(sizes)) >= 2**30
    kernel = _kernel(program, Variant(len(sizes), paces, booleans, aligned, wide, tile, loops))

    unit = UNIT if aligned else 1
    numbers = [count if program.reduces else count // unit, *sizes[:-1], length // unit]
    numbers += [s // (unit if pace == 1 else 1) for each, pace in zip(strides, paces, strict=True) for s in each]
    constants = [0 for step in program.steps if step.operation == "constant"]
    options = {"num_warps": max(4, tile[1] // 512)} | ROUNDING
    grid = ceil_div(count, tile[0] if program.reduces else tile[1])
    return Launch(kernel, (grid,), (*tensors, *numbers, *constants), options | starting(chip.overlaps_launches))


def prepare(program: Program, layout: Layout, tensors: Sequence[Tensor]) -> Bind:
    """For tensors that lie like these, the results first. It takes the program's constants before the queue."""
    launch = plan(program, layout, tensors, chip_of(tensors[0].device))
    kernel, grid, early = launch.compile(), (*launch.grid, 1, 1), launch.options["EARLY"]
    count = sum(step.operation == "constant" for step in program.steps)
    numbers = launch.arguments[len(tensors) : len(launch.arguments) - count]
    unpack = struct.Struct("q" * count if program.dtype == torch.float64 else "i" * count).unpack

    def bind(constants: bytes, stream: int, *addresses: int) -> list[Start]:
        return [start_of(kernel, grid, stream, (*addresses, *numbers, *unpack(constants), early))]

    return bind

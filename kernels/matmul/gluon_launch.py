"""Launches gluon_kernel.py. Gluon changes from release to release, so only a proven chip imports this."""

from typing import Any, NamedTuple

from torch import Tensor

from bi_compile.kernels.matmul.first_use import Product
from bi_compile.kernels.matmul.gluon_kernel import PART, UNIT, stream_siblings
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from


class Stream(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int


def suits(a: Tensor, products: list[Product]) -> bool:
    """For operands that are aligned. These are the layouts of a linear layer."""
    has_dense_terms = a.stride(1) == 1 and all(b.stride(0) == 1 for _, b, _ in products)
    has_rows_as_biases = all(x is None or (x.shape[-1:] == (x.numel(),) == b.shape[1:] and x.is_contiguous()) for _, b, x in products)
    return a.itemsize == 2 and a.shape[1] % PART.value == 0 and has_dense_terms and has_rows_as_biases


def choose_stream(chip: Chip, M: int, widths: list[int], K: int) -> Stream:
    """Two programs on one processor would share its tensor cores. So while each can have its own, it takes over half."""
    rows = power_of_two_from(max(M, UNIT.value))
    programs = {columns: sum(ceil_div(N, columns) for N in widths) for columns in (32, 64)}
    columns = 32 if programs[32] <= chip.processors else 64
    room = (chip.shared_memory if programs[columns] <= chip.processors else chip.shared_memory // 2) - 2048
    depth = min(power_of_two_from(room // (3 * 2 * (rows + columns)) + 1) // 2, 512)
    return Stream(rows, columns, depth, min(room // (2 * depth * (rows + columns)), 4 if depth == 512 else 6))


def plan(a: Tensor, products: list[Product], settled: bool, stream: Stream) -> Launch:
    def parts(x: Tensor, count: int, pitch: int, lines: int) -> Any:
        shape, strides = [K // PART.value, count, PART.value], [PART.value, pitch if count > 1 else K, 1]
        return descriptor(x, shape, strides, [stream.depth // PART.value, lines, PART.value])

    M, K = a.shape
    each = [(out, parts(b, b.shape[1], b.stride(1), stream.columns), bias, b.shape[1]) for out, b, bias in products]
    three = [x for operands in (*each, *each[-1:] * 2)[:3] for x in operands]
    arguments = (*three, parts(a, M, a.stride(0), stream.rows), M, ceil_div(K, stream.depth), int(settled))
    programs = sum(ceil_div(N, stream.columns) for *_, N in each)
    return Launch(stream_siblings, (programs,), arguments, {"STAGES": stream.stages, "launch_pdl": True})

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


# Two programs on one processor share its tensor cores. So the first two of a ladder, which serve while each program can
# have a processor, take over half of its memory. The last leaves room for another program.
STREAMS = {
    8: [Stream(8, 32, 512, 4), Stream(8, 64, 256, 5), Stream(8, 64, 256, 3)],
    16: [Stream(16, 32, 512, 4), Stream(16, 64, 256, 5), Stream(16, 64, 128, 4)],
    32: [Stream(32, 32, 256, 5), Stream(32, 64, 256, 4), Stream(32, 64, 128, 4)],
}


def suits(a: Tensor, products: list[Product]) -> bool:
    """For operands that are aligned. These are the layouts of a linear layer."""
    has_dense_terms = a.stride(1) == 1 and all(b.stride(0) == 1 for _, b, _ in products)
    biases = [(bias, b.shape[1]) for _, b, bias in products if bias is not None]
    has_rows_as_biases = all(x.shape in ((N,), (1, N)) and x.is_contiguous() for x, N in biases)
    return a.itemsize == 2 and a.shape[1] % PART.value == 0 and has_dense_terms and has_rows_as_biases


def choose_stream(chip: Chip, M: int, widths: list[int]) -> Stream:
    ladder = STREAMS[power_of_two_from(max(M, UNIT.value))]
    return next((each for each in ladder if _programs(each, widths) <= chip.processors), ladder[-1])


def _programs(stream: Stream, widths: list[int]) -> int:
    return sum(ceil_div(N, stream.columns) for N in widths)


def plan(chip: Chip, a: Tensor, products: list[Product], settled: bool) -> Launch:
    def parts(x: Tensor, count: int, pitch: int, lines: int) -> Any:
        shape, strides = [K // PART.value, count, PART.value], [PART.value, pitch if count > 1 else K, 1]
        return descriptor(x, shape, strides, [stream.depth // PART.value, lines, PART.value])

    (M, K), widths = a.shape, [b.shape[1] for _, b, _ in products]
    stream = choose_stream(chip, M, widths)
    each = [(out, parts(b, b.shape[1], b.stride(1), stream.columns), bias, b.shape[1]) for out, b, bias in products]
    three = [x for operands in (*each, *each[-1:] * 2)[:3] for x in operands]
    arguments = (*three, parts(a, M, a.stride(0), stream.rows), M, ceil_div(K, stream.depth), int(settled))
    grid = (_programs(stream, widths),)
    return Launch(stream_siblings, grid, arguments, {"STAGES": stream.stages, "launch_pdl": True})

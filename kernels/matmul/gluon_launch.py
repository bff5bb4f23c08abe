"""Launches gluon_kernel.py. Gluon changes from release to release, so a check is the first to import this."""

from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul.first_use import Product
from bi_compile.kernels.matmul.gluon_kernel import PART, stream_siblings
from bi_compile.kernels.matmul.schedule import Stream
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div


def plan(stream: Stream, a: Tensor, products: list[Product], settled: bool) -> Launch:
    def parts(x: Tensor, count: int, pitch: int, lines: int) -> Any:
        shape, strides = [K // PART.value, count, PART.value], [PART.value, pitch if count > 1 else K, 1]
        return descriptor(x, shape, strides, [stream.depth // PART.value, lines, PART.value])

    (M, K), widths = a.shape, [b.shape[1] for _, b, _ in products]
    each = [(out, parts(b, b.shape[1], b.stride(1), stream.columns), bias, b.shape[1]) for out, b, bias in products]
    three = [x for operands in (*each, *each[-1:] * 2)[:3] for x in operands]
    arguments = (*three, parts(a, M, a.stride(0), stream.rows), M, ceil_div(K, stream.depth), int(settled))
    grid = (stream.programs(widths),)
    return Launch(stream_siblings, grid, arguments, {"STAGES": stream.stages, "launch_pdl": True})

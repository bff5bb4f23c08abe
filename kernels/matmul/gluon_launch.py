"""Launches the Gluon kernels. Gluon changes from release to release, so a check is the first to import this."""

import math
from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul.first_use import Product
from bi_compile.kernels.matmul.gluon_chains import chain_siblings
from bi_compile.kernels.matmul.gluon_kernel import PART, stream_siblings
from bi_compile.kernels.matmul.gluon_row import row_siblings
from bi_compile.kernels.matmul.schedule import ByHand, Row, Stream
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, starting


def plan(choice: ByHand, a: Tensor, products: list[Product], settled: bool, chip: Chip) -> Launch:
    if isinstance(choice, Stream):
        return _streaming(choice, a, products, settled)
    three = _three([(out, b, bias, b.shape[1], _pitch(b.T)) for out, b, bias in products])
    (M, K), widths, options = a.shape, [b.shape[1] for _, b, _ in products], starting(chip.overlaps_launches)
    options = options | {"COLUMNS": choice.columns, "PARTS": choice.parts, "STAGES": choice.stages}
    if isinstance(choice, Row):
        options |= {"ROUND": choice.steps, "num_warps": choice.warps}
        return Launch(row_siblings, (choice.programs(widths),), (*three, a, K, ceil_div(K, 32 * choice.parts)), options)
    options |= {"ROWS": choice.rows, "PIECES": choice.pieces, "LANES": choice.lanes}
    options |= {"WARPS": choice.warps[0], "num_warps": math.prod(choice.warps)}
    arguments = *three, a, _pitch(a), M, K, ceil_div(K * a.itemsize, 16 * choice.pieces * choice.parts)
    return Launch(chain_siblings, (choice.programs(M, widths),), arguments, options)


def _three(operands: list[Any]) -> list[Any]:
    return [x for each in (*operands, *operands[-1:] * 2)[:3] for x in each]


def _pitch(lines: Tensor) -> int:
    """In pieces of 16 bytes."""
    return lines.stride(0) * lines.itemsize // 16 if len(lines) > 1 else 0


def _streaming(stream: Stream, a: Tensor, products: list[Product], settled: bool) -> Launch:
    def parts(x: Tensor, count: int, pitch: int, lines: int) -> Any:
        shape, strides = [K // PART.value, count, PART.value], [PART.value, pitch if count > 1 else K, 1]
        return descriptor(x, shape, strides, [stream.depth // PART.value, lines, PART.value])

    (M, K), widths = a.shape, [b.shape[1] for _, b, _ in products]
    each = [(out, parts(b, b.shape[1], b.stride(1), stream.columns), bias, b.shape[1]) for out, b, bias in products]
    arguments = (*_three(each), parts(a, M, a.stride(0), stream.rows), M, ceil_div(K, stream.depth), int(settled))
    grid = (stream.programs(widths),)
    warps = 4 if stream.is_tall or stream.rows > 16 else 2
    options = {"STAGES": stream.stages, "IS_TALL": stream.is_tall, "num_warps": warps, "launch_pdl": True}
    return Launch(stream_siblings, grid, arguments, options)

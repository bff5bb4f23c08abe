"""Launches the Gluon kernels. Gluon changes from release to release, so a check is the first to import this."""

import math
from typing import Any

from torch import Tensor

from bi_compile.kernels.matmul.first_use import Product
from bi_compile.kernels.matmul.gluon_chains import chain_siblings
from bi_compile.kernels.matmul.gluon_kernel import PART, stream_siblings
from bi_compile.kernels.matmul.gluon_row import row_siblings
from bi_compile.kernels.matmul.schedule import ByHand, Chains, Row, Stream
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.gluon import descriptor
from bi_compile.kernels.runtime.launch import Launch, ceil_div, starting


def plan(choice: ByHand, a: Tensor, products: list[Product], settled: bool, chip: Chip) -> Launch:
    if isinstance(choice, Stream):
        return _streaming(choice, a, products, settled)
    three = _three([(out, b, bias, b.shape[1], _pitch(b.T)) for out, b, bias in products])
    widths = [b.shape[1] for _, b, _ in products]
    launch = _chains(choice, a, widths) if isinstance(choice, Chains) else _row(choice, a, widths)
    options = {"COLUMNS": choice.columns, "PARTS": choice.parts, "STAGES": choice.stages} | launch.options
    return launch._replace(arguments=(*three, a, *launch.arguments), options=options | starting(chip.overlaps_launches))


def _three(operands: list[Any]) -> list[Any]:
    return [x for each in (*operands, *operands[-1:] * 2)[:3] for x in each]


def _pitch(lines: Tensor) -> int:
    """In pieces of 16 bytes."""
    return lines.stride(0) * lines.itemsize // 16 if len(lines) > 1 else 0


def _row(tile: Row, a: Tensor, widths: list[int]) -> Launch:
    K, options = a.shape[1], {"ROUND": tile.steps, "num_warps": tile.warps}
    return Launch(row_siblings, (tile.programs(widths),), (K, ceil_div(K, 32 * tile.parts)), options)


def _chains(tile: Chains, a: Tensor, widths: list[int]) -> Launch:
    (M, K), options = a.shape, {"ROWS": tile.rows, "PIECES": tile.pieces, "LANES": tile.lanes}
    options |= {"WARPS": tile.warps[0], "num_warps": math.prod(tile.warps)}
    arguments = _pitch(a), M, K, ceil_div(K * a.itemsize, 16 * tile.pieces * tile.parts)
    return Launch(chain_siblings, (tile.programs(M, widths),), arguments, options)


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

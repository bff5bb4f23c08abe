"""Launches the scans of op.py, and holds the kernel of its substitution."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div
from bi_compile.kernels.runtime.launcher import Launcher, scratch
from bi_compile.kernels.scan.triton_long_sums import BLOCK, MOST_PARTS, sum_long_lines
from bi_compile.kernels.scan.triton_walk import LINES, scan_lines

MOST_LINES, LONG_LINE = 1024, 1024  # for sums that are guessed
LEAST_PARTS = 8  # that pay for two more launches
SOLVED = 8, 64  # the rows and columns of a block in a substitution


@Launcher
def launcher(chip: Chip, out: Tensor, x: Tensor, kind: str) -> list[Launch]:
    return first_to_fit([plan_scan(out, x, kind, chip)], chip)


def plan_scan(out: Tensor, x: Tensor, kind: str, chip: Chip) -> list[Launch]:
    """`x` is [outer, length, inner]."""
    outer, length, inner = x.shape
    lines, options = outer * inner, {"num_warps": 1, "enable_fp_fusion": False}
    if kind != "cumsum" or x.itemsize == 8 or lines > MOST_LINES or length < LONG_LINE:
        arguments = (out, x, lines, length, inner, *x.stride())
        return [Launch(scan_lines, (ceil_div(lines, LINES.value),), arguments, options | {"KIND": kind})]
    span = ceil_div(length, min(ceil_div(4 * chip.processors, lines), MOST_PARTS.value) * BLOCK.value) * BLOCK.value
    parts = ceil_div(length, span)
    notes = scratch(x, (lines, parts, 3), torch.float64) if parts >= LEAST_PARTS else None
    arguments = out, x, notes, length, span, parts, inner, *x.stride()
    return [
        Launch(sum_long_lines, (lines, programs), arguments, options | {"STAGE": stage, "num_warps": 8})
        for stage, programs in enumerate([1] if notes is None else [parts, parts, 1])
    ]


@triton.jit
def substitute_blocks(  # type: ignore[no-untyped-def]
    x, b, lower, n, width, b_batch, b_row, b_column, lower_batch, lower_row, lower_column,
    UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A block of rows first takes the solved ones from memory, and then its own. Adding 0 leaves no zero a sign."""
    batch = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64)
    columns = (tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :].to(tl.int64)
    x += batch * n * width + columns
    b += batch * b_batch + columns * b_column
    lower += batch * lower_batch
    for top in range(0, n, ROWS):
        rows = top + tl.arange(0, ROWS).to(tl.int64)[:, None]
        values, factors = tl.load(b + rows * b_row, (rows < n) & (columns < width), 0.0), lower + rows * lower_row
        for j in tl.range(top, loop_unroll_factor=4):
            solved = tl.load(x + tl.cast(j, tl.int64) * width, columns < width, 0.0)
            values -= tl.load(factors + tl.cast(j, tl.int64) * lower_column, rows < n, 0.0) * solved
        for place in tl.static_range(ROWS):
            own = tl.cast(top, tl.int64) + place
            solved = tl.sum(tl.where(rows == own, values, 0.0), 0)[None, :]
            if not UNIT:
                diagonal = tl.load(lower + own * lower_row + own * lower_column, own < n, 1.0)
                solved = solved / diagonal if values.dtype == tl.float64 else tl.div_rn(solved, diagonal)
            products = tl.load(factors + own * lower_column, (rows > own) & (rows < n), 0.0) * solved
            values = tl.where(rows > own, values - products, tl.where(rows == own, solved, values))
        tl.store(x + rows * width, values + 0.0, (rows < n) & (columns < width))
        tl.debug_barrier()


def plan_substitution(x: Tensor, b: Tensor, lower: Tensor, unit: bool) -> Launch:
    (batches, n, width), (rows, columns) = x.shape, SOLVED
    options = {"UNIT": unit, "ROWS": rows, "COLUMNS": columns, "num_warps": 1, "enable_fp_fusion": False}
    arguments = x, b, lower, n, width, *b.stride(), *lower.stride()
    return Launch(substitute_blocks, (batches * ceil_div(width, columns),), arguments, options)

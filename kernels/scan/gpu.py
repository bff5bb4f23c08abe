"""Launches the scans of op.py, and holds the kernel of its substitution."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from
from bi_compile.kernels.runtime.launcher import Launcher, scratch
from bi_compile.kernels.scan.triton_long_sums import BLOCK, MOST_PARTS, sum_long_lines
from bi_compile.kernels.scan.triton_walk import LINES, scan_lines

MOST_LINES, LONG_LINE = 1024, 1024  # for sums that are guessed
LEAST_PARTS = 8  # that pay for two more launches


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
def substitute_in_place(  # type: ignore[no-untyped-def]
    x,
    lower,
    n,
    width,
    lower_batch,
    lower_row,
    lower_column,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    batch = (tl.program_id(0) // tl.cdiv(width, COLUMNS)).to(tl.int64)
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    x += (batch * n + rows) * width + columns
    lower += batch * lower_batch
    values = tl.load(x, (rows < n) & (columns < width), 0.0)
    for j in range(n):
        solved = tl.sum(tl.where(rows == j, values, 0.0), 0)[None, :]
        column = lower + tl.cast(j, tl.int64) * lower_column
        if not UNIT:
            diagonal = tl.load(column + tl.cast(j, tl.int64) * lower_row)
            solved = solved / diagonal if values.dtype == tl.float64 else tl.div_rn(solved, diagonal)
        factors = tl.load(column + rows * lower_row, (rows > j) & (rows < n), 0.0)
        values = tl.where(rows > j, values - factors * solved, tl.where(rows == j, solved, values))
    tl.store(x, values, (rows < n) & (columns < width))


def plan_substitution(x: Tensor, lower: Tensor, unit: bool) -> Launch:
    batches, n, width = x.shape
    options = {"UNIT": unit, "ROWS": power_of_two_from(n), "COLUMNS": 32, "num_warps": 4, "enable_fp_fusion": False}
    return Launch(substitute_in_place, (batches * ceil_div(width, 32),), (x, lower, n, width, *lower.stride()), options)

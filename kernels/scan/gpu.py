"""The kernels of kernels/scan/op.py. A thread walks along one line, so only the number of lines fills the GPU."""

import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from

LINES = tl.constexpr(32)
AHEAD = tl.constexpr(8)  # loads in flight
INF = tl.constexpr(float("inf"))


@triton.jit
def _log_add_exp(a, b):  # type: ignore[no-untyped-def]
    high = tl.where((a > b) | (a != a), a, b)
    rest = tl.exp(-tl.abs(a - b))
    above_one = 1 + rest
    log1p = tl.where(above_one == 1, rest, tl.log(above_one) * rest / (above_one - 1))
    return tl.where((a == b) & (tl.abs(a) == INF), a, high + log1p)


@triton.jit(do_not_specialize=["lines", "length"])
def scan_lines(out, x, lines, length, inner, x_outer, x_step, x_inner, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    x += line // inner * x_outer + line % inner * x_inner
    out += line // inner * length * inner + line % inner
    ends = tl.where(line < lines, length, 0)
    acc = tl.full((LINES,), 0.0 if KIND == "cumsum" else 1.0 if KIND == "cumprod" else -INF, tl.float64)
    for start in range(0, length, AHEAD):
        terms = ()
        for step in tl.static_range(AHEAD):
            place = tl.cast(start + step, tl.int64)
            terms += (tl.load(x + place * x_step, place < ends, 0.0),)  # type: ignore[assignment]
        for step in tl.static_range(AHEAD):
            place, term = tl.cast(start + step, tl.int64), terms[step].to(tl.float64)  # type: ignore[misc, var-annotated]
            if KIND == "cumsum":
                acc += term
            elif KIND == "cumprod":
                acc *= term
            else:
                acc = _log_add_exp(acc, term)
            result = acc if out.dtype.element_ty == tl.float64 else acc.to(tl.float32)
            tl.store(out + place * inner, result, place < ends)


def plan_scan(out: Tensor, x: Tensor, kind: str) -> Launch:
    """`x` is [outer, length, inner]."""
    outer, length, inner = x.shape
    arguments = (out, x, outer * inner, length, inner, *x.stride())
    options = {"KIND": kind, "num_warps": 1, "enable_fp_fusion": False}
    return Launch(scan_lines, (ceil_div(outer * inner, LINES.value),), arguments, options)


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

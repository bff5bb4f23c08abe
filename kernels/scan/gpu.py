"""The kernels of kernels/scan/op.py. A thread walks along one line, except in the sums of a few long lines."""

import triton
import triton.language as tl
from torch import Tensor

from bi_compile.kernels.runtime.launch import Launch, ceil_div, power_of_two_from

LINES = tl.constexpr(32)
AHEAD = tl.constexpr(8)  # loads in flight
WALKED = tl.constexpr(128)  # after a wrong guess
MOST_LINES, LONG_LINE = 1024, 1024  # for sums that are guessed
INF = tl.constexpr(float("inf"))


@triton.jit
def _log_add_exp(a, b):  # type: ignore[no-untyped-def]
    high = tl.where((a > b) | (a != a), a, b)
    rest = tl.exp(-tl.abs(a - b))
    above_one = 1 + rest
    log1p = tl.where(above_one == 1, rest, tl.log(above_one) * rest / (above_one - 1))
    return tl.where((a == b) & (tl.abs(a) == INF), a, high + log1p)


@triton.jit
def _walk(out, x, acc, first, last, ends, inner, x_step, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """One element at a time. The result is the accumulator, which only a sum keeps past `ends`."""
    for start in range(first, last, AHEAD):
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
    return acc


@triton.jit(do_not_specialize=["lines", "length"])
def scan_lines(out, x, lines, length, inner, x_outer, x_step, x_inner, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    x += line // inner * x_outer + line % inner * x_inner
    out += line // inner * length * inner + line % inner
    acc = tl.full((LINES,), 0.0 if KIND == "cumsum" else 1.0 if KIND == "cumprod" else -INF, tl.float64)
    _walk(out, x, acc, 0, length, tl.where(line < lines, length, 0), inner, x_step, KIND)


@triton.jit
def _bits(x):  # type: ignore[no-untyped-def]
    return x.to(tl.int64, bitcast=True)


@triton.jit
def _one_after_the_other(from_even, from_odd, next_from_even, next_from_odd):  # type: ignore[no-untyped-def]
    from_even += tl.where((from_even & 1) == 0, next_from_even, next_from_odd)
    return from_even, from_odd + tl.where((from_odd & 1) == 0, next_from_odd, next_from_even)


@triton.jit
def _sums_with_one_exponent(acc, terms):  # type: ignore[no-untyped-def]
    """While a sum keeps its exponent, a term moves its bits by a number that follows only their last one."""
    even, odd = _bits(acc) & ~1, _bits(acc) | 1
    moves = (
        _bits(even.to(tl.float64, bitcast=True) + terms) - even,
        _bits(odd.to(tl.float64, bitcast=True) + terms) - odd,
    )
    from_even, from_odd = tl.associative_scan(moves, 0, _one_after_the_other)
    return (_bits(acc) + tl.where(_bits(acc) == even, from_even, from_odd)).to(tl.float64, bitcast=True)


@triton.jit
def _count_right(sums, acc, terms):  # type: ignore[no-untyped-def]
    """How many at the start are each the rounded sum of the one before and its term."""
    places = tl.arange(0, terms.shape[0])
    before = tl.where(places == 0, acc, tl.gather(sums, tl.maximum(places - 1, 0), 0))
    return tl.min(tl.where(_bits(before + terms) == _bits(sums), terms.shape[0], places))


@triton.jit(do_not_specialize=["length"])
def sum_long_lines(out, x, length, inner, x_outer, x_step, x_inner, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """A program guesses a block of one line's sums in parallel, and keeps those that it finds to be the walk's."""
    line, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += line // inner * x_outer + line % inner * x_inner
    out += line // inner * length * inner + line % inner
    acc, start = tl.zeros((), tl.float64), tl.zeros((), tl.int64)
    while start < length:
        places = start + lanes
        terms = tl.load(x + places * x_step, places < length, 0.0).to(tl.float64)
        sums = acc + tl.cumsum(terms, 0)  # which is right if nothing is rounded
        count = _count_right(sums, acc, terms)
        if count < BLOCK:
            others = _sums_with_one_exponent(acc, terms)
            other_count = _count_right(others, acc, terms)
            sums, count = tl.where(other_count > count, others, sums), tl.maximum(other_count, count)
        tl.store(out + places * inner, sums.to(tl.float32), (lanes < count) & (places < length))
        last = tl.sum(tl.where(lanes == count - 1, _bits(sums), 0)).to(tl.float64, bitcast=True)
        acc, start = tl.where(count > 0, last, acc), start + count
        if count < BLOCK:
            acc = _walk(out, x, acc, start, start + WALKED, length, inner, x_step, "cumsum")
            start += WALKED


def plan_scan(out: Tensor, x: Tensor, kind: str) -> Launch:
    """`x` is [outer, length, inner]."""
    outer, length, inner = x.shape
    lines, options = outer * inner, {"num_warps": 1, "enable_fp_fusion": False}
    if kind == "cumsum" and x.itemsize < 8 and lines <= MOST_LINES and length >= LONG_LINE:
        return Launch(
            sum_long_lines, (lines,), (out, x, length, inner, *x.stride()), options | {"BLOCK": 2048, "num_warps": 8}
        )
    arguments = (out, x, lines, length, inner, *x.stride())
    return Launch(scan_lines, (ceil_div(lines, LINES.value),), arguments, options | {"KIND": kind})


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

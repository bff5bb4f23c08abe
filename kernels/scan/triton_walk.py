"""Scans in which a thread walks along one line."""

import triton
import triton.language as tl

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


@triton.jit
def walk(out, x, acc, first, last, ends, inner, x_step, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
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
    walk(out, x, acc, 0, length, tl.where(line < lines, length, 0), inner, x_step, KIND)

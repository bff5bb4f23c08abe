"""The running sums of a few long lines. They are guessed in parallel, and kept as far as they are the walk's."""

import triton
import triton.language as tl

from bi_compile.kernels.scan.triton_walk import walk

BLOCK = tl.constexpr(2048)
WALKED = tl.constexpr(128)  # after a wrong guess
MOST_PARTS = tl.constexpr(512)  # of a line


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


@triton.jit
def _sums_from(out, x, acc, start, stop, inner, x_step):  # type: ignore[no-untyped-def]
    """Block by block. Returns the last."""
    lanes = tl.arange(0, BLOCK)
    while start < stop:
        places = start + lanes
        terms = tl.load(x + places * x_step, places < stop, 0.0).to(tl.float64)
        sums = acc + tl.cumsum(terms, 0)  # which is right if nothing is rounded
        count = _count_right(sums, acc, terms)
        if count < BLOCK:
            others = _sums_with_one_exponent(acc, terms)
            other_count = _count_right(others, acc, terms)
            sums, count = tl.where(other_count > count, others, sums), tl.maximum(other_count, count)
        tl.store(out + places * inner, sums.to(tl.float32), (lanes < count) & (places < stop))
        last = tl.sum(tl.where(lanes == count - 1, _bits(sums), 0)).to(tl.float64, bitcast=True)
        acc, start = tl.where(count > 0, last, acc), start + count
        if count < BLOCK:
            acc = walk(out, x, acc, start, start + WALKED, stop, inner, x_step, "cumsum")
            start += WALKED
    return acc


@triton.jit(do_not_specialize=["length", "span", "parts"])
def sum_long_lines(  # type: ignore[no-untyped-def]
    out, x, notes, length, span, parts, inner, x_outer, x_step, x_inner, STAGE: tl.constexpr
):
    """A line has `parts` of `span` terms, and each of those has three `notes`.

    Stage 0 notes a part's total. Stage 1 takes the totals before a part for its start, and notes that and its end.
    Stage 2 does the line again from the first part that did not start with the end of the one before.
    """
    line, part, others = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, MOST_PARTS)
    x += line // inner * x_outer + line % inner * x_inner
    out += line // inner * length * inner + line % inner
    start = part.to(tl.int64) * span
    if notes is None:
        _sums_from(out, x, tl.zeros((), tl.float64), start, length, inner, x_step)
    else:
        notes, stop = notes + line * parts * 3, tl.minimum(start + span, length)
        if STAGE == 0:
            totals = tl.zeros((BLOCK,), tl.float64)
            for first in range(start, stop, BLOCK):
                places = first + tl.arange(0, BLOCK)
                totals += tl.load(x + places * x_step, places < stop, 0.0).to(tl.float64)
            tl.store(notes + 3 * part, tl.sum(totals))
        elif STAGE == 1:
            guess = tl.sum(tl.load(notes + 3 * others, others < part, 0.0))
            tl.store(notes + 3 * part + 1, guess)
            tl.store(notes + 3 * part + 2, _sums_from(out, x, guess, start, stop, inner, x_step))
        else:
            follows = (others > 0) & (others < parts)
            guesses, ends = tl.load(notes + 3 * others + 1, follows, 0.0), tl.load(notes + 3 * others - 1, follows, 0.0)
            wrong = tl.min(tl.where(_bits(guesses) == _bits(ends), parts, others))
            _sums_from(out, x, tl.load(notes + 3 * wrong - 1), wrong.to(tl.int64) * span, length, inner, x_step)

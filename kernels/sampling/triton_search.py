"""Finds where a count or a weight is reached among ranks that are in no order."""

import triton
import triton.language as tl

from bi_compile.kernels.sampling import triton_steps as steps


@triton.jit
def ranks_from(ranks, start, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    places = start + tl.arange(0, BLOCK)
    return tl.load(ranks + places, places < count, steps.ABSENT)


@triton.jit
def pack(target, values, chosen):  # type: ignore[no-untyped-def]
    """Stores the chosen values side by side, and returns their number."""
    tl.store(target + (tl.cumsum(chosen.to(tl.int32)) - 1), values, chosen)
    return tl.sum(chosen.to(tl.int32))


@triton.jit
def _sides(ranks, best, cut, WEIGHED: tl.constexpr):  # type: ignore[no-untyped-def]
    """What `tally` sums, what it takes the minimum of, and what it takes the maximum of."""
    above = ranks >= cut
    amounts = tl.where(above, steps.weights_of(ranks, best), 0) if WEIGHED else above.to(tl.int32)
    return amounts, tl.where(above, ranks, -steps.ABSENT), tl.where(above, steps.ABSENT, ranks)


@triton.jit
def tally(first, rest, best, cut, WEIGHED: tl.constexpr, MORE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weight or the number of the ranks from `cut` up, the lowest of them, and the highest below it.

    `first` is held in registers. `rest` is None, or the address and the number of the ranks that follow it.
    """
    amounts, above, below = _sides(first, best, cut, WEIGHED)
    amount, lowest, highest = tl.sum(amounts), tl.min(above), tl.max(below)
    if rest is not None and rest[1] > 0:
        sums, least, most = _sides(tl.full((MORE,), steps.ABSENT, tl.int64), best, cut, WEIGHED)
        for start in range(0, rest[1], MORE):
            part = _sides(ranks_from(rest[0], start, rest[1], MORE), best, cut, WEIGHED)
            sums, least, most = sums + part[0], tl.minimum(least, part[1]), tl.maximum(most, part[2])
        amount += tl.sum(sums)
        lowest, highest = tl.minimum(lowest, tl.min(least)), tl.maximum(highest, tl.max(most))
    return amount, lowest, highest


@triton.jit
def bisect(first, rest, best, low, high, needed, spare, WEIGHED: tl.constexpr, MORE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The highest rank in a range from which the tally is at least `needed`. A count may stop `spare` beyond."""
    while low < high:
        amount, lowest, highest = tally(first, rest, best, (low + high + 1) >> 1, WEIGHED, MORE)
        low, high = tl.where(amount >= needed, lowest, low), tl.where(amount >= needed, high, highest)
        if not WEIGHED:
            high = tl.where((amount >= needed) & (amount <= needed + spare), low, high)
    return high


@triton.jit
def _bin_shift(low, high, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The bin of a rank in this range is (high - rank) >> shift."""
    exponent = ((high - low) // BINS).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return tl.maximum(exponent - 126, 0)


@triton.jit
def add_to_bins(bins, ranks, best, low, high, BINS: tl.constexpr):  # type: ignore[no-untyped-def]
    places = high - ranks >> _bin_shift(low, high, BINS)
    tl.atomic_add(bins + places, steps.weights_of(ranks, best), ranks != steps.ABSENT, sem="relaxed")


@triton.jit
def bin_that_reaches(sums, low, high, needed):  # type: ignore[no-untyped-def]
    """Its lowest and highest rank, and what is still needed from it."""
    before, shift = tl.cumsum(sums) < needed, _bin_shift(low, high, sums.shape[0])
    place = tl.sum(before.to(tl.int32)).to(tl.int64)
    lowest = tl.maximum(high + 1 - (place + 1 << shift), low)
    return lowest, high - (place << shift), needed - tl.sum(tl.where(before, sums, 0))


@triton.jit
def rank_that_reaches(ranks, best, needed):  # type: ignore[no-untyped-def]
    """The highest of a few ranks from which the weight is at least `needed`. Each is compared with all the others."""
    amounts = tl.sum(tl.where(ranks[None, :] >= ranks[:, None], steps.weights_of(ranks, best)[None, :], 0), 1)
    return tl.max(tl.where(amounts >= needed, ranks, steps.ABSENT))

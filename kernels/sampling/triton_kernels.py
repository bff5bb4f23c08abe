"""The draw of kernels/sampling/op.py, without a sort. All sums are of integers, so every block size is free.

The vocabulary is cut into groups of WIDTH tokens. The groups' top ranks and weights give a rank above which lies all
that top-k or top-p keeps. The few tokens above it are gathered, and the cut is found among them by bisection.
The token is then found in two steps: its group by the groups' kept weights, and its place in that group.
"""

import triton
import triton.language as tl

from bi_compile.kernels.sampling import triton_steps as steps

NO_CUT = tl.constexpr(-(2**63))
WEIGHTLESS = tl.constexpr(27.0)  # a token this far below the maximum has no weight


@triton.jit
def _maxima(maxima, size, WIDTH: tl.constexpr, GROUPS: tl.constexpr):  # type: ignore[no-untyped-def]
    groups = tl.arange(0, GROUPS)
    return tl.load(maxima + tl.program_id(0).to(tl.int64) * GROUPS + groups, groups * WIDTH < size, steps.ABSENT)


@triton.jit
def find_maxima(  # type: ignore[no-untyped-def]
    maxima, logits, row_stride, stride, size, settings, WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr
):
    groups = tl.program_id(1) * PART + tl.arange(0, PART)
    indices = groups[:, None] * WIDTH + tl.arange(0, WIDTH)
    ranks = steps.ranks_at(steps.row_of(logits, row_stride, stride, size, settings), indices)
    tl.store(maxima + tl.program_id(0).to(tl.int64) * GROUPS + groups, tl.max(ranks, 1))


@triton.jit
def weigh_groups(  # type: ignore[no-untyped-def]
    masses, maxima, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """top-p takes its share of the weight before min-p acts."""
    given = tl.load(settings[steps.TOP_K] + tl.program_id(0))
    if (given > 0) & (given < size):
        return
    best = tl.max(_maxima(maxima, size, WIDTH, GROUPS))
    _, top_p, least = steps.filters_of(settings, size, best)
    groups = tl.program_id(1) * PART + tl.arange(0, PART)
    indices = groups[:, None] * WIDTH + tl.arange(0, WIDTH)
    ranks = steps.ranks_at(steps.row_of(logits, row_stride, stride, size, settings), indices)
    weights = steps.weights_of(ranks, best)
    weights = tl.where(weights >= tl.where(top_p < 1, 0, least), weights, 0)
    tl.store(masses + tl.program_id(0).to(tl.int64) * GROUPS + groups, tl.sum(weights, 1))


@triton.jit
def _sides(ranks, best, cut, WEIGHED: tl.constexpr):  # type: ignore[no-untyped-def]
    """What `_tally` sums, what it takes the minimum of, and what it takes the maximum of."""
    above = ranks >= cut
    amounts = tl.where(above, steps.weights_of(ranks, best), 0) if WEIGHED else above.to(tl.int32)
    return amounts, tl.where(above, ranks, -steps.ABSENT), tl.where(above, steps.ABSENT, ranks)


@triton.jit
def _tally(first, rest, best, cut, WEIGHED: tl.constexpr, MORE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The weight or the number of the ranks from `cut` up, the lowest of them, and the highest below it.

    `first` is held in registers. `rest` is None, or the address and the number of the ranks that follow it.
    """
    amounts, above, below = _sides(first, best, cut, WEIGHED)
    amount, lowest, highest = tl.sum(amounts), tl.min(above), tl.max(below)
    if rest is not None and rest[1] > 0:
        sums, least, most = _sides(tl.full((MORE,), steps.ABSENT, tl.int64), best, cut, WEIGHED)
        for start in range(0, rest[1], MORE):
            places = start + tl.arange(0, MORE)
            part = _sides(tl.load(rest[0] + places, places < rest[1], steps.ABSENT), best, cut, WEIGHED)
            sums, least, most = sums + part[0], tl.minimum(least, part[1]), tl.maximum(most, part[2])
        amount += tl.sum(sums)
        lowest, highest = tl.minimum(lowest, tl.min(least)), tl.maximum(highest, tl.max(most))
    return amount, lowest, highest


@triton.jit
def _cut(first, rest, best, low, needed, spare, WEIGHED: tl.constexpr, MORE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The highest rank from `low` up from which the tally is at least `needed`. A count may stop `spare` beyond."""
    high = best
    while low < high:
        amount, lowest, highest = _tally(first, rest, best, (low + high + 1) >> 1, WEIGHED, MORE)
        low, high = tl.where(amount >= needed, lowest, low), tl.where(amount >= needed, high, highest)
        if not WEIGHED:
            high = tl.where((amount >= needed) & (amount <= needed + spare), low, high)
    return high


@triton.jit
def _bound_by_weight(maxima, masses, best, needed, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """A rank from which the tokens surely weigh `needed`. A token below a rank weighs hardly more than one at it."""
    near, far, heaviest = tl.zeros((), tl.float32), tl.full((), WEIGHTLESS, tl.float32), steps.weights_of(maxima, best)
    for _ in range(8):
        bound = steps.lowest_rank(steps.score_of(best) - (near + far) * 0.5)
        light = steps.weights_of(bound, best)
        surely = tl.maximum(heaviest, masses - WIDTH * (light + (light >> 10) + 1))
        enough = tl.sum(tl.where(maxima >= bound, surely, 0)) >= needed
        near, far = tl.where(enough, near, (near + far) * 0.5), tl.where(enough, (near + far) * 0.5, far)
    return steps.lowest_rank(steps.score_of(best) - far)


@triton.jit
def list_groups(  # type: ignore[no-untyped-def]
    listed, counts, bounds, masses, maxima, size, settings, WIDTH: tl.constexpr, GROUPS: tl.constexpr
):
    """A row's `counts` are of its listed groups and of its candidates."""
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    maxima = _maxima(maxima, size, WIDTH, GROUPS)
    best = tl.max(maxima)
    top_k, top_p, _ = steps.filters_of(settings, size, best)
    bound = tl.full((), steps.ABSENT + 1, tl.int64)
    if top_k > 0:
        if top_k < tl.cdiv(size, WIDTH):
            bound = _cut(maxima, None, best, bound, top_k, top_k, False, 1)
    elif top_p < 1:
        sums = tl.load(masses + row * GROUPS + groups, maxima != steps.ABSENT, 0)
        bound = _bound_by_weight(maxima, sums, best, steps.share_of(tl.sum(sums), top_p), WIDTH)
    else:
        bound = best + 1
    chosen = (maxima >= bound).to(tl.int32)
    tl.store(listed + row * GROUPS + tl.cumsum(chosen) - 1, groups, chosen > 0)
    tl.store(counts + 2 * row, tl.sum(chosen))
    tl.store(counts + 2 * row + 1, 0)
    tl.store(bounds + row, bound)


@triton.jit
def gather(  # type: ignore[no-untyped-def]
    candidates, listed, counts, bounds, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """The ranks from the bound up, in any order."""
    row = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + 2 * row)
    if tl.program_id(1) * PART >= count:
        return
    places = tl.program_id(1) * PART + tl.arange(0, PART * WIDTH) // WIDTH
    groups = tl.load(listed + row * GROUPS + places, places < count, GROUPS).to(tl.int32)
    indices = groups * WIDTH + tl.arange(0, PART * WIDTH) % WIDTH
    ranks = steps.ranks_at(steps.row_of(logits, row_stride, stride, size, settings), indices)
    chosen = (ranks >= tl.load(bounds + row)).to(tl.int32)
    start = tl.atomic_add(counts + 2 * row + 1, tl.sum(chosen).to(tl.int64), sem="relaxed")
    tl.store(candidates + row * size + start + tl.cumsum(chosen) - 1, ranks, chosen > 0)


@triton.jit
def _add_to_groups(masses, ranks, best, cut, least, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    weights = steps.weights_of(ranks, best)
    groups = (steps.LAST_INDEX - (ranks & steps.LAST_INDEX).to(tl.int32)) // WIDTH
    tl.atomic_add(masses + groups, weights, (ranks >= cut) & (weights >= least), sem="relaxed")


@triton.jit
def pick(  # type: ignore[no-untyped-def]
    tokens, cuts, candidates, counts, masses, maxima, logits, row_stride, stride, size, settings,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, FIRST: tl.constexpr, MORE: tl.constexpr,
):  # fmt: skip
    """`cuts` holds the bounds until it is written."""
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    masses += row * GROUPS
    best = tl.max(_maxima(maxima, size, WIDTH, GROUPS))
    top_k, top_p, least = steps.filters_of(settings, size, best)
    cut = tl.full((), NO_CUT, tl.int64)
    if (top_k > 0) | (top_p < 1):
        cut, count = tl.load(cuts + row), tl.load(counts + 2 * row + 1).to(tl.int32)
        first = tl.load(candidates + row * size + tl.arange(0, FIRST), tl.arange(0, FIRST) < count, steps.ABSENT)
        rest = candidates + row * size + FIRST, count - FIRST
        if top_k > 0:
            cut = _cut(first, rest, best, cut, top_k, 0, False, MORE)
            total = _tally(first, rest, best, cut, True, MORE)[0]
        else:
            total = tl.sum(tl.load(masses + groups, groups * WIDTH < size, 0))
        if top_p < 1:
            cut = _cut(first, rest, best, cut, steps.share_of(total, top_p), 0, True, MORE)
        tl.debug_barrier()
        tl.store(masses + groups, 0)
        tl.debug_barrier()
        _add_to_groups(masses, first, best, cut, least, WIDTH)
        for start in range(0, rest[1], MORE):
            places = start + tl.arange(0, MORE)
            _add_to_groups(masses, tl.load(rest[0] + places, places < rest[1], steps.ABSENT), best, cut, least, WIDTH)
        tl.debug_barrier()

    sums = tl.load(masses + groups, groups * WIDTH < size, 0, volatile=True)
    target = steps.target_in(settings, tl.sum(sums))
    before = tl.cumsum(sums) <= target
    start = tl.sum(before.to(tl.int32)) * WIDTH
    ranks = steps.ranks_at(steps.row_of(logits, row_stride, stride, size, settings), start + tl.arange(0, WIDTH))
    weights = steps.weights_of(ranks, best)
    running = tl.cumsum(tl.where((ranks >= cut) & (weights >= least), weights, 0)) + tl.sum(tl.where(before, sums, 0))
    tl.store(tokens + row, start + tl.sum((running <= target).to(tl.int32)))
    tl.store(cuts + row, cut)
